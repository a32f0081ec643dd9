"""The README's commands as they are written, but for a small target.

`make test` is what runs this, and test_demo.py and test_install.py cover the other two.
"""

import json
import re
import shlex
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.e2e.server import launched
from tests.kernels.builds import ROOT
from tests.models import make_speaking
from tests.serving import fetch, local_address, metric, wait_for

BIN = Path(sys.executable).parent
BLOCKS = re.findall(r"```bash\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
COMMANDS = "".join(BLOCKS).replace("\\\n", "").splitlines()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    model = make_speaking(tmp_path_factory.mktemp("model"))

    def written(start):
        (command,) = (line for line in COMMANDS if line.startswith(start))
        return shlex.split(re.sub(r"HuggingFaceTB/[\w.-]+", model, command), comments=True)

    return written


def test_no_command_goes_untested(written):
    starts = [" ".join(command.split()[:2]) for command in COMMANDS]
    assert starts == [
        *("make demo", "make test", "pip install"),
        *("volley doctor", "vllm serve", "volley bench"),
    ]
    assert written("pip install") == ["pip", "install", "."]
    plan = subprocess.check_output([*written("make demo"), "--dry-run"], cwd=ROOT, text=True)
    assert "examples/demo.py --parallel-drafter" in plan


def test_doctor(written):
    name, *arguments = written("volley doctor")
    assert "Every check passed" in subprocess.check_output([BIN / name, *arguments], text=True)


def test_serve_speculates_and_reports_its_k(written, tmp_path):
    _, _, target, flag, config = written("vllm serve")
    assert flag == "--speculative-config"
    (url, address), template = local_address(), "--chat-template={{ messages[0].content }}"
    with launched(target, json.loads(config), *address, template, is_forked=False) as process:
        wait_for(url, process)
        body = json.dumps({"prompt": "Hello", "max_tokens": 40, "ignore_eos": True}).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/v1/completions", body, headers)
        assert json.loads(fetch(request))["usage"]["completion_tokens"] == 40
        assert metric(url, "spec_decode_num_accepted_tokens_total") > 0
        # The clock decides whether drafting pays. If it does, a trimmed K is the default ceiling.
        k, gain = (metric(url, f"volley_{name}") for name in ("num_drafts", "estimated_gain"))
        assert (k, gain) == (0, 1) or (k == 15 and 1 <= gain <= 1 + k)

        race = [sys.executable, ROOT / "benchmarks/race.py", f"One={url}", f"Two={url}/v1"]
        (prompts := tmp_path / "prompts.jsonl").write_text('{"prompt": "Hello"}')
        table = subprocess.check_output([*race, "--prompts", prompts], text=True)
        assert re.search(r"One +[\d.]+ \(1.00x\).*\n *Two .* 100%", table)


def test_bench_gives_a_table_a_report_and_a_plot(written, tmp_path):
    name, *arguments = written("volley bench")
    (tmp_path / "prompts.txt").write_text("Hello World\nHe cries\nWhere\n")
    arguments += ["--prompts=prompts.txt", "--max-tokens=24", "--json=a.json", "--plot=a.png"]
    table = subprocess.check_output([BIN / name, *arguments], cwd=tmp_path, text=True)
    report = json.loads((tmp_path / "a.json").read_text())
    assert (report["format"], report["num_prompts"]) == (1, 3)
    assert [load["concurrency"] for load in report["loads"]] == [1, 4, 16]
    for load in report["loads"]:
        assert (load["same_text"], load["off"]["tokens_per_step"]) == (1, 1)
        assert sum(load["step_split"].values()) == pytest.approx(1)
        assert f"{min(load['gain'], load['gain_in_steps']):.2f}x" in table
    assert any(load["on"]["tokens_per_step"] > 1 for load in report["loads"])
    assert ("--speculative-config" in table) == (report["recommended"] is not None)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
