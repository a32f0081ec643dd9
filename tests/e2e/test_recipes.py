"""The manual's recipes as they are written, with a small model as both target and drafter."""

import json
import re
import shlex

from vllm.entrypoints.cli.main import main

from tests.e2e.engines import cpu_only
from tests.e2e.server import server
from tests.forks import Forked
from tests.kernels.builds import ROOT
from tests.models import SMOLLM, fetch
from tests.serving import metric

pytestmark = cpu_only
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/serving/recipes.md").read_text(), re.S)
# Unpacking fails if a block is added, so that none goes untested.
SERVE, AGENT, JSON_OUTPUT, REQUESTS, RUN_BATCH = (text for _, text in BLOCKS)
SMALL_CACHE = "--max-model-len=512", "--kv-cache-memory-bytes=64M"


def words_of(command):
    return shlex.split(re.sub("TARGET|DRAFTER", fetch(SMOLLM), command.replace("\\\n", "")))


def test_an_agent_calls_its_tool_and_json_fits_its_schema_as_without_speculation(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    program, command, target, *flags = words_of(SERVE)
    assert (program, command) == ("vllm", "serve")
    with server(target, None, *flags, *SMALL_CACHE) as url:
        code = (AGENT + JSON_OUTPUT).replace("http://localhost:8000", url)

        def run(extra_body):
            names = {}
            exec(code.replace('"cache_salt": salt', extra_body), names)
            return names["messages"][-1]["content"], names["place"]

        weather, place = plain = run('"vllm_xargs": {"volley": "off"}')
        assert re.fullmatch("Sunny in (Paris|Oslo)", weather)
        assert place in ({"city": "Paris"}, {"city": "Oslo"})
        assert metric(url, "spec_decode_num_accepted_tokens_total") == 0

        # The second run can copy the first one's answers.
        assert [run('"cache_salt": "one user"') for _ in range(2)] == [plain, plain]
        assert metric(url, "spec_decode_num_accepted_tokens_total") > 0


def test_a_batch_file_gets_an_answer_for_each_request(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "requests.jsonl").write_text(REQUESTS)
    log = tmp_path / "log"
    assert Forked(main, [*words_of(RUN_BATCH), *SMALL_CACHE], output=log).wait() == 0
    assert "sequential drafter" in log.read_text()
    answers = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    assert [answer["custom_id"] for answer in answers] == ["1", "2"]
    assert all(it["response"]["body"]["choices"][0]["message"]["content"] for it in answers)
