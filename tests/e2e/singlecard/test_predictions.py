"""OpenAI's `prediction`, through a server and a batch file."""

import json

import openai
import pytest
from vllm.entrypoints.cli.main import main

from tests.e2e.engines import cpu_only
from tests.e2e.server import server
from tests.forks import Forked
from tests.models import END, make_speaking
from tests.serving import fetch

pytestmark = cpu_only
SPEC, TEMPLATE = {"method": "volley"}, "--chat-template={{ messages[0].content }}"
MESSAGES = [{"role": "user", "content": "Hello"}]
HOT = {"temperature": 2, "seed": 3, "max_tokens": 60, "logit_bias": {END: -100}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_speaking(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def client(model):
    with (
        server(model, SPEC, TEMPLATE) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def chat(client, model):
    return lambda **more: client.chat.completions.create(
        model=model, messages=MESSAGES, **HOT | more
    )


@pytest.fixture(scope="module")
def text(chat):
    reply = chat()
    assert reply.usage.completion_tokens_details is None
    return reply.choices[0].message.content


def content(value):
    return {"type": "content", "content": value}


def counts(usage):
    details = (usage if isinstance(usage, dict) else usage.model_dump())[
        "completion_tokens_details"
    ]
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


def test_a_reply_is_the_same_and_counts_the_predictions_tokens(chat, text, client):
    parts = [{"type": "text", "text": it} for it in (text[:30], "HHHH", text[30:])]
    for prediction, expected in (text, (60, 0)), (parts, (60, 4)), ("", (0, 0)):
        reply = chat(prediction=content(prediction))
        assert (reply.choices[0].message.content, counts(reply.usage)) == (text, expected)
    metrics = fetch(str(client.base_url.join("/metrics"))).decode().splitlines()
    (line,) = (it for it in metrics if "accepted_tokens_total" in it and '"prediction"' in it)
    assert float(line.split()[-1]) > 40


def test_a_stream_ends_with_the_counts_of_all_its_answers(chat, text):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = chat(prediction=content(text), n=2, **options)
    first = (it.delta.content for chunk in chunks for it in chunk.choices if it.index == 0)
    assert "".join(filter(None, first)) == text
    accepted, rejected = counts(last.usage)
    assert (accepted + rejected, accepted // 10) == (120, 6)


def test_each_conversation_of_a_batch_has_the_prediction(client, model, text):
    body = HOT | {"model": model, "messages": [MESSAGES] * 2, "prediction": content(text)}
    reply = client.post("/chat/completions/batch", cast_to=object, body=body)
    assert counts(reply["usage"]) == (120, 0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("given", [{"type": "file"}, content(7), content("a" * 2**19)])
def test_a_bad_prediction_fails_its_own_request(given, stream, chat, text):
    with pytest.raises(openai.APIError, match="prediction"):
        list(chat(prediction=given, stream=stream))
    assert chat().choices[0].message.content == text


def test_a_batch_file_takes_predictions(model, text, tmp_path):
    body = HOT | {"model": model, "messages": MESSAGES, "prediction": content(text)}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in").write_text(json.dumps(line))
    command = ["vllm", "run-batch", "--model", model, "-i", tmp_path / "in", "-o", tmp_path / "out"]
    command += [TEMPLATE, "--max-num-seqs", "2", "--speculative-config", json.dumps(SPEC)]
    assert Forked(main, command).wait() == 0
    assert counts(json.loads((tmp_path / "out").read_text())["response"]["body"]["usage"]) == (
        60,
        0,
    )
