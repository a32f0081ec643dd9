"""A server that strangers share: none reads another's text, stalls it, or acts without the key."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.e2e.engines import cpu_only, engine, volley
from tests.e2e.server import launched, server
from tests.models import CHARACTERS, ON_CPU, make_speaking
from tests.serving import local_address, metric, wait_for

KEY = "correct-horse"
HOT = {"temperature": 2, "seed": 9, "max_tokens": 41, "ignore_eos": True}
# The time to compile it grows with the square of its size.
SLOW_SCHEMA = {"type": "object", "properties": {f"a{i}": {"type": "string"} for i in range(8000)}}
AMBIGUOUS = 'root ::= x\nx ::= x x | "a" | "b"'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_speaking(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


@pytest.fixture(scope="module")
def url(model):
    flags = "--api-key", KEY, "--enable-scale-out", "--chat-template={{ messages[0].content }}"
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VOLLEY_MAX_GRAMMAR_SECONDS": "2"}
    with server(model, volley("suffix"), *flags, **variables) as url:
        yield url


def post(url, path, key=KEY, **body):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.post(url + path, json=body, headers=headers, timeout=120, trust_env=False)


def complete(url, prompt="Hello", **settings):
    return post(url, "/v1/completions", prompt=prompt, **{"max_tokens": 8} | settings)


def refusal(reply):
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


def accepted(url, prompt, **settings):
    """How many drafts a request had right, which its client can tell from how its tokens arrive."""
    before = metric(url, "spec_decode_num_accepted_tokens_total")
    assert complete(url, prompt, **HOT | settings).status_code == 200
    return metric(url, "spec_decode_num_accepted_tokens_total") - before


def test_answers_are_shared_only_under_one_salt(url):
    alone = accepted(url, "Hello World")
    assert alone < 5
    assert [accepted(url, "Hello World", cache_salt=it) for it in (None, "a", "b")] == [alone] * 3
    assert accepted(url, "Hello World", cache_salt="a") > 25
    assert accepted(url, "Hello World") == alone


def test_an_operator_can_declare_that_all_clients_are_one(model):
    with server(model, volley("suffix", single_tenant=True)) as url:
        assert accepted(url, "Hello World") < 5 < 25 < accepted(url, "Hello World")


def test_a_request_that_is_switched_off_leaves_nothing_behind(url):
    accepted(url, "Where", cache_salt="off", vllm_xargs={"volley": "off"})
    assert accepted(url, "Where", cache_salt="off") < 5


def test_a_prompt_is_never_stored(url):
    (choice,) = complete(url, "He cries", **HOT, return_token_ids=True).json()["choices"]
    complete(url, choice["token_ids"][:16], max_tokens=1, cache_salt="prompt")
    assert accepted(url, "He cries", cache_salt="prompt") == accepted(url, "He cries")


def test_an_answer_that_ends_on_a_stop_string_is_remembered(url):
    text = complete(url, "Whose", **HOT).json()["choices"][0]["text"]
    settings = {"cache_salt": "stop", "stop": text[-4:], "max_tokens": 1500}
    assert accepted(url, "Whose", **settings) < 5 < 25 < accepted(url, "Whose", **settings)


def test_every_route_that_is_not_known_to_only_read_needs_the_key(url):
    routes = httpx.get(f"{url}/openapi.json", trust_env=False).json()["paths"]
    posts = {path for path, methods in routes.items() if "post" in methods}
    assert posts >= {"/invocations", "/generative_scoring", "/scale_elastic_ep", "/collective_rpc"}
    still_open = {path for path in posts if post(url, path, key=None).status_code != 401}
    assert still_open == {"/ping", "/tokenize", "/detokenize", "/is_scaling_elastic_ep"}
    assert post(url, "/invocations", key="wrong", prompt="Hello").status_code == 401
    assert post(url, "/invocations", prompt="Hello", max_tokens=1).status_code == 200
    statuses = {
        path: httpx.get(url + path, trust_env=False).status_code
        for path in ("/health", "/metrics", "/version", "/health_generate")
    }
    assert list(statuses.values()) == [200, 200, 200, 401]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ["Hello"] * 64, "n": 16384}),
        ("/v1/completions", {"prompt": [[1, 2]] * 65, "n": 64}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "n": 4097}),
        ("/invocations", {"prompt": ["Hello"] * 64, "n": 16384}),
        ("/inference/v1/generate", {"token_ids": [1], "sampling_params": {"n": 4097}}),
        ("/generative_scoring", {"query": "a", "items": ["b"] * 4097, "label_token_ids": [1]}),
    ],
)
def test_too_many_answers_are_refused_with_the_limit(url, path, body):
    assert "the limit is 4096" in refusal(post(url, path, **body))


def test_a_long_prompt_or_conversation_counts_once(url):
    assert len(complete(url, [1] * 100, n=50, max_tokens=1).json()["choices"]) == 50
    messages = [{"role": "user", "content": "Hello"}] * 100
    assert post(url, "/v1/chat/completions", messages=messages, n=50, max_tokens=1).is_success


def test_an_engine_that_is_not_elastic_refuses_to_scale_and_keeps_its_metrics(url):
    before = metric(url, "generation_tokens_total")
    reply = post(url, "/scale_elastic_ep", new_data_parallel_size=3000)
    assert "--enable-elastic-ep" in refusal(reply)
    assert metric(url, "generation_tokens_total") == before


@cpu_only
@pytest.mark.parametrize(
    "path", ["/sleep", "/sleep?level=2", "/release_kv_cache_memory", "/start_weight_update"]
)
def test_a_call_that_the_backend_cannot_serve_leaves_requests_running(url, path):
    with ThreadPoolExecutor() as threads:
        running = threads.submit(complete, url, max_tokens=200, ignore_eos=True)
        assert "CPU backend does not support" in refusal(post(url, path))
        assert running.result().json()["usage"]["completion_tokens"] == 200
    assert complete(url).status_code == 200


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"structured_outputs": {"json": SLOW_SCHEMA}}, "more than 2 s of processor time"),
        ({"structured_outputs": {"grammar": AMBIGUOUS}, "min_tokens": 2000}, "5 ms a token"),
        ({"structured_outputs": {"regex": "a" * 3_000_000}}, "the limit is 2097152"),
        ({"structured_outputs": {"json": {"$ref": "#"}}}, "grammar"),
        (
            {"structured_outputs": {"grammar": 'root ::= "a" root'}, "allowed_token_ids": [0]},
            "allows none",
        ),
        (
            {
                "structured_outputs": {"choice": ["ab"]},
                "allowed_token_ids": [CHARACTERS.index("a")],
            },
            "Loosen allowed_token_ids",
        ),
    ],
    ids=["compiling", "following", "size", "only itself", "unmet at once", "unmet later"],
)
def test_a_bad_grammar_fails_alone_with_the_cause(url, settings, message):
    good = {"structured_outputs": {"choice": [f"go{len(message)}", "wait"]}, "temperature": 0}
    with ThreadPoolExecutor() as threads:
        bad = threads.submit(complete, url, max_tokens=2000, **settings)
        beside = complete(url, **good).json()["choices"]
        assert message in refusal(bad.result())
    assert beside == complete(url, **good).json()["choices"]
    assert beside[0]["text"] in good["structured_outputs"]["choice"]


def test_a_stream_ends_with_the_reason_that_its_grammar_failed(url):
    settings = {
        "structured_outputs": {"choice": ["ab"]},
        "allowed_token_ids": [CHARACTERS.index("a")],
    }
    *_, last, done = complete(url, stream=True, **settings).text.strip().split("\n\n")
    assert (json.loads(last[5:])["error"]["code"], done) == (400, "data: [DONE]")


def test_an_offline_engine_without_speculation_has_the_same_limits(model, monkeypatch):
    def params(allowed=None, **grammar):
        structured = StructuredOutputsParams(**grammar)
        return SamplingParams(structured_outputs=structured, allowed_token_ids=allowed)

    monkeypatch.setenv("VOLLEY_MAX_GRAMMAR_SECONDS", "1")
    with engine(model) as llm:
        with pytest.raises(ValueError, match="more than 1 s of processor time"):
            llm.generate("Hello", params(json=SLOW_SCHEMA))
        both = [params([CHARACTERS.index("a")], choice=["ab"]), params(choice=["ab"])]
        failed, beside = (it.outputs[0] for it in llm.generate(["Hello"] * 2, both))
        assert (failed.finish_reason, failed.text, beside.text) == ("error", "a", "ab")
        assert "Loosen allowed_token_ids" in failed.stop_reason
        if ON_CPU:
            with pytest.raises(ValueError, match="Use level 0"):
                llm.sleep()
            assert llm.generate("Hello", params(choice=["ab"]))[0].outputs[0].text == "ab"


@pytest.mark.parametrize("is_killed", [True, False])
def test_a_server_exits_with_a_failure_only_if_its_engine_died(model, is_killed):
    url, address = local_address()
    with launched(model, None, *address) as process:
        wait_for(url, process)
        if is_killed:
            children = psutil.Process(process.pid).children()
            next(it for it in children if "EngineCore" in it.cmdline()[0]).kill()
            time.sleep(0.5)
            assert complete(url).status_code >= 500
        else:
            process.terminate()
        assert process.wait(60) == int(is_killed)
