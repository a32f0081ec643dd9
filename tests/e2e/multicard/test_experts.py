"""Mixtures of experts in each layout, and data-parallel ranks that have different work."""

import asyncio
import contextlib
import gc
import uuid

import pytest
from transformers import AutoTokenizer
from vllm import AsyncEngineArgs, AsyncLLMEngine, SamplingParams, TokensPrompt
from vllm.v1.metrics.reader import get_metrics_snapshot

from tests.e2e import oracle
from tests.e2e.engines import SMALL, greedy, require_devices, tiny_prompts, tokens_of, volley
from tests.models import DEEPSEEK, GRANITE, make_tiny

pytestmark = pytest.mark.timeout(300)

# Data-parallel size, tensor-parallel size, and whether each rank holds whole experts.
LAYOUTS = [(1, 1, False), (1, 2, False), (2, 1, False), (2, 2, False), (2, 1, True), (2, 2, True)]
PROMPTS = tiny_prompts()
LONG = tiny_prompts([250])[0]


@contextlib.contextmanager
def cluster(model, layout, **arguments):
    """Yields a function that runs (prompt, params, rank) requests together."""
    names = "data_parallel_size", "tensor_parallel_size", "enable_expert_parallel"
    arguments = SMALL | dict(zip(names, layout, strict=True)) | arguments
    require_devices(arguments)
    gc.freeze()
    llm = AsyncLLMEngine.from_engine_args(
        AsyncEngineArgs(model, skip_tokenizer_init=True, **arguments)
    )

    async def one(prompt, params, rank):
        prompt, name = TokensPrompt(prompt_token_ids=prompt), uuid.uuid4().hex
        stream = llm.generate(prompt, params, name, data_parallel_rank=rank % layout[0])
        return [result async for result in stream][-1]

    async def together(requests):
        return tokens_of(await asyncio.gather(*(one(*request) for request in requests)))

    with asyncio.Runner() as runner:
        try:
            yield lambda *requests: runner.run(together(requests))
        finally:
            llm.shutdown()


def drafts_made():
    name = "vllm:spec_decode_num_draft_tokens"
    return sum(metric.value for metric in get_metrics_snapshot() if metric.name == name)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("deepseek"), **DEEPSEEK)


@pytest.fixture(scope="module")
def greedy_answers(target):
    return [oracle.greedy_tokens(target, prompt, 12) for prompt in PROMPTS]


def sample(run):
    return run(*((it, SamplingParams(seed=i, max_tokens=12), i) for i, it in enumerate(PROMPTS)))


@pytest.fixture(scope="module")
def sampled_answers(target):
    with cluster(target, LAYOUTS[0]) as run:
        return sample(run)


@pytest.mark.parametrize("speculates", [False, True], ids=["plain", "speculating"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_each_layout_gives_the_same_answers_whatever_each_rank_is_doing(
    layout, speculates, target, greedy_answers, sampled_answers, tmp_path
):
    drafter = make_tiny(tmp_path, **{"pard_token": 3} if layout[2] else {})
    with cluster(target, layout, speculative_config=volley(drafter) if speculates else None) as run:
        assert run(*((it, greedy(12), i) for i, it in enumerate(PROMPTS))) == greedy_answers
        assert sample(run) == sampled_answers
        assert bool(drafts_made()) == speculates

        prompt, answer = PROMPTS[4], greedy_answers[4]
        assert run((prompt, greedy(12), 1)) == [answer], "with the other rank idle"
        no_drafts = greedy(12, extra_args={"volley": "off"})
        assert run((prompt, greedy(12), 0), (prompt, no_drafts, 1)) == [answer] * 2
        at_the_limit = oracle.greedy_tokens(target, LONG, SMALL["max_model_len"] - len(LONG))
        assert run((LONG, greedy(None), 0), (prompt, greedy(12), 1)) == [at_the_limit, answer]


@pytest.mark.timeout(900)
def test_granite_with_its_experts_on_two_ranks_equals_transformers():
    texts = "The capital of France is", "def fibonacci(n):"
    prompts = [AutoTokenizer.from_pretrained(GRANITE).encode(text) for text in texts]
    with cluster(GRANITE, (2, 1, True), speculative_config=volley(None, 2)) as run:
        actual = run(*((prompt, greedy(8), rank) for rank, prompt in enumerate(prompts)))
    assert actual == [oracle.greedy_tokens(GRANITE, prompt, 8) for prompt in prompts]
    oracle.load.cache_clear()
