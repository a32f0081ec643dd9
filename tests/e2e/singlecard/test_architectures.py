"""Models that take other paths through the backend, each against transformers."""

import pytest

from tests.e2e import oracle
from tests.e2e.engines import (
    cpu_only,
    details,
    generate,
    greedy,
    tiny_engine,
    tiny_prompts,
    tokens_of,
)
from tests.families import DECODERS
from tests.models import make_tiny


@pytest.fixture(scope="module", params=DECODERS)
def running(request, tmp_path_factory):
    model_type, config = DECODERS[request.param]
    model = make_tiny(tmp_path_factory.mktemp(model_type), **config | {"model_type": model_type})
    with tiny_engine(model, enable_prefix_caching=False) as llm:
        yield llm, model


def test_greedy_output_equals_transformers(running):
    (llm, model), prompts = running, tiny_prompts()
    actual = tokens_of(generate(llm, prompts, greedy(24)))
    assert actual == [oracle.greedy_tokens(model, prompt, 24) for prompt in prompts]


@cpu_only
def test_a_request_gets_the_same_bits_alone_and_in_a_batch(running):
    (llm, _), prompts, params = running, tiny_prompts(), greedy(12, logprobs=3, prompt_logprobs=1)
    alone = [generate(llm, [prompt], params)[0] for prompt in prompts]
    assert details(generate(llm, prompts, params)) == details(alone)


@cpu_only
def test_decoding_is_replayed_with_the_bits_of_a_prompt_that_python_runs(running):
    (llm, _), prompts = running, tiny_prompts([3, 17, 40])
    decoded = generate(llm, prompts, greedy(12, logprobs=0))
    (count,) = llm.collective_rpc("replays")[0]
    assert isinstance(count, int), count
    assert count > 0
    texts = [prompt + answer for prompt, answer in zip(prompts, tokens_of(decoded), strict=True)]
    for first, again in zip(
        decoded, generate(llm, texts, greedy(1, prompt_logprobs=0)), strict=True
    ):
        assert first.outputs[0].logprobs == again.prompt_logprobs[-12:]
