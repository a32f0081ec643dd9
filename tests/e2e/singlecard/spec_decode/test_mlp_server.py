"""An echoed prompt with log-probabilities used to crash a server that had an MLP speculator."""

import openai
import pytest

from tests import heads
from tests.e2e.engines import ON_CPU, greedy
from tests.e2e.server import server
from tests.serving import metric


@pytest.fixture(scope="module")
def url(target, tmp_path_factory):
    drafter = heads.save(tmp_path_factory.mktemp("mlp"), *heads.Mlp().checkpoint())
    with server(target, {"method": "mlp_speculator", "model": drafter}, "--dtype=float32") as url:
        yield url


@pytest.mark.parametrize("max_tokens", [16, 0])
@pytest.mark.parametrize("num_running", [0, 2])
def test_echo_gives_plain_decodings_log_probabilities(max_tokens, num_running, url, target, plain):
    (result,) = plain.generate("Hello World", greedy(16, logprobs=1, prompt_logprobs=1))
    (output,) = result.outputs
    tokens = [*result.prompt_token_ids, *output.token_ids[:max_tokens]]
    scores = [*result.prompt_logprobs, *output.logprobs]
    expected = [
        score and score[token].logprob for token, score in zip(tokens, scores, strict=False)
    ]

    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:

        def complete(prompt, **settings):
            endless = {"temperature": 0, "extra_body": {"ignore_eos": True}}
            return client.completions.create(model=target, prompt=prompt, **endless | settings)

        streams = [complete("a cat", max_tokens=250, stream=True) for _ in range(num_running)]
        for stream in streams:
            next(stream)
        (choice,) = complete("Hello World", echo=1, logprobs=1, max_tokens=max_tokens).choices
        ends = [list(stream)[-1].choices[0].finish_reason for stream in streams]
        assert complete("a dog", max_tokens=9).usage.completion_tokens == 9

    assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=0 if ON_CPU else 1e-3)
    assert choice.text == "Hello World" + (output.text if max_tokens else "")
    assert ends == ["length"] * num_running
    assert metric(url, "spec_decode_num_drafts_total") > 0
