"""A real `vllm serve`, through the OpenAI client."""

import itertools
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.e2e.drafting import KINDS
from tests.e2e.engines import cpu_only, tiny_engine, volley
from tests.e2e.server import launched
from tests.models import SMOLLM, fetch, make_tiny
from tests.serving import VLLM, local_address, metric, wait_for

QUESTION = [{"role": "user", "content": "What is the capital of France? Describe it."}]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log"


@pytest.fixture(scope="module")
def url(log):
    url, address = local_address()
    logged = ("bash", "-c", 'exec "$@" > >(tee "$0") 2>&1', log)
    with launched(fetch(SMOLLM), volley(SMOLLM, 5), *address, prefix=logged) as process:
        wait_for(url, process)
        yield url


@pytest.fixture
def chat(url):
    def chat(messages=QUESTION, **settings):
        settings = {"temperature": 0, "max_tokens": 40} | settings
        return client.chat.completions.create(model=SMOLLM, messages=messages, **settings)

    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield chat


def text_of(reply):
    return reply.choices[0].message.content


def warnings_in(log):
    lines = re.findall(r".*(?:WARNING|ERROR|Warning|\bW\d{4} |No CUDA runtime).*", log)
    # These two depend on the machine, and give their fix.
    return [line for line in lines if not re.search("ulimit -n|HF_TOKEN", line)]


def test_a_client_streams_an_answer_made_with_speculation(chat, url):
    pieces = [piece for chunk in chat(stream=True) if (piece := chunk.choices[0].delta.content)]
    assert len(pieces) > 1
    assert "Paris" in "".join(pieces)
    assert "".join(pieces) == text_of(chat())
    assert metric(url, "spec_decode_num_accepted_tokens_total") > 0
    assert metric(url, "volley_num_drafts") == 5


@cpu_only
def test_the_start_up_log_warns_only_of_what_the_user_can_change(url, log):
    start_up, ready, _ = log.read_text().partition("Application startup complete")
    assert ready
    assert warnings_in(start_up) == []
    assert "Drafter: Using max model len" in start_up


@cpu_only
@pytest.mark.parametrize("kind", [None, "pard", "p-eagle", "mlp", "n-gram"])
def test_no_drafter_and_no_float32_checkpoint_adds_a_warning(kind, tmp_path, capfd):
    target = make_tiny(tmp_path / "target")
    spec = kind and {"method": "volley", "model": KINDS[kind](tmp_path / "drafter", target).path}
    with tiny_engine(target, dtype="auto", speculative_config=spec):
        start_up = "".join(capfd.readouterr())
    assert "Volley: CPU backend" in start_up
    assert warnings_in(start_up) == []


def test_a_request_can_turn_drafting_off_for_itself(chat, url):
    assert "Paris" in text_of(chat())
    steps = metric(url, "spec_decode_num_drafts_total")
    assert "Paris" in text_of(chat(extra_body={"vllm_xargs": {"volley": "off"}}))
    assert metric(url, "spec_decode_num_drafts_total") == steps > 0


def test_a_client_that_disconnects_leaves_no_blocks_behind(chat, url):
    with chat(stream=True, max_tokens=7000, extra_body={"ignore_eos": True}) as stream:
        assert len(list(itertools.islice(stream, 4))) == 4
        assert metric(url, "kv_cache_usage_perc") > 0
    assert "Paris" in text_of(chat())
    assert metric(url, "kv_cache_usage_perc") == 0


@cpu_only
def test_concurrent_clients_get_what_they_would_get_alone(chat):
    def ask(seed):
        return text_of(chat(temperature=0.9, top_p=0.9, seed=seed, extra_body={"top_k": 20}))

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(ask, range(6)))
    assert len(set(together)) > 1
    assert together == [ask(seed) for seed in range(6)]


def test_structured_output_is_valid(chat):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}, "large": {"type": "boolean"}},
        "required": ["city", "large"],
        "additionalProperties": False,
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
    assert json.loads(text_of(chat(response_format=response_format))).keys() == {"city", "large"}


def test_a_bad_word_is_kept_out_of_drafts_too(chat):
    assert "Paris" not in text_of(chat(extra_body={"bad_words": ["Paris"]}))


@pytest.mark.parametrize(
    "settings",
    [
        {"messages": [{"role": "user", "content": "word " * 9000}]},
        {"logit_bias": {"99999": 1}},
        {"extra_body": {"allowed_token_ids": [99999]}},
        {"extra_body": {"vllm_xargs": {"volley": "of"}}},
    ],
    ids=["too long", "bias out of range", "allowed token out of range", "misspelt switch"],
)
def test_a_bad_request_is_refused_and_the_server_carries_on(settings, chat):
    with pytest.raises(openai.BadRequestError):
        chat(**settings)
    assert "Paris" in text_of(chat())


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "limit is 1024"),
        ({"allowed_token_ids": list(range(1025))}, "limit is 1024"),
        ({"stop_token_ids": list(range(100, 228)), "min_tokens": 1}, "at most 128"),
        ({"n": 2, "temperature": 1, "seed": 2**63 - 1}, f"to {2**63 - 2} with n=2"),
        ({"vllm_xargs": {"kv_transfer_params": "a"}}, "must be an object"),
    ],
    ids=["logit_bias", "allowed_token_ids", "stop_token_ids", "seed", "kv_transfer_params"],
)
def test_a_request_past_a_limit_of_the_worker_gets_a_400_and_the_one_beside_it_completes(
    settings, limit, chat
):
    with chat(stream=True, max_tokens=12, extra_body={"ignore_eos": True}) as beside:
        with pytest.raises(openai.BadRequestError, match=limit):
            chat(extra_body=settings)
        assert list(beside)[-1].choices[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("gpu", "VOLLEY_BACKEND='gpu' is not a known.*auto, vllm-ascend, ascend, cuda, cpu, off"),
        ("ascend", "VOLLEY_BACKEND=ascend cannot start.*cpu, off|ascend backend is tested on"),
    ],
)
def test_a_wrong_backend_stops_start_up_with_one_message(backend, message):
    result = subprocess.run(
        [VLLM, "serve", SMOLLM, "--host", "127.0.0.1"],
        env=os.environ | {"VOLLEY_BACKEND": backend},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode != 0
    assert len(re.findall(message, result.stdout + result.stderr)) == 1
    assert re.search(message, result.stderr.splitlines()[-1])
