"""Mixtures of experts in each layout, and data-parallel ranks that have different work."""

import pytest
from transformers import AutoTokenizer
from vllm import SamplingParams
from vllm.v1.metrics.reader import get_metrics_snapshot

from tests.e2e import oracle, scripted
from tests.e2e.engines import SMALL, defaults, greedy, tiny_prompts
from tests.e2e.multicard.cluster import cluster
from tests.models import DEEPSEEK, GRANITE, fetch, make_tiny

pytestmark = pytest.mark.timeout(300)

LAYOUTS = [(1, 1, False), (1, 2, False), (2, 1, False), (2, 2, False), (2, 1, True), (2, 2, True)]
PROMPTS = tiny_prompts()
LONG = tiny_prompts([250])[0]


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
    layout, speculates, target, greedy_answers, sampled_answers, tmp_path, monkeypatch
):
    # It applies where there is one data-parallel rank. With more, experts need a fixed K.
    scripted.use(monkeypatch, tmp_path)(*scripted.VARIED)
    drafter = make_tiny(tmp_path, **{"pard_token": 3} if layout[2] else {})
    with cluster(
        target, layout, speculative_config=defaults(drafter) if speculates else None
    ) as run:
        assert run(*((it, greedy(12), i) for i, it in enumerate(PROMPTS))) == greedy_answers
        assert sample(run) == sampled_answers
        assert bool(drafts_made()) == speculates

        prompt, answer = PROMPTS[4], greedy_answers[4]
        assert run((prompt, greedy(12), 1)) == [answer], "with the other rank idle"
        no_drafts = greedy(12, extra_args={"volley": "off"})
        assert run((prompt, greedy(12), 0), (prompt, no_drafts, 1)) == [answer] * 2
        at_the_limit = oracle.greedy_tokens(target, LONG, SMALL["max_model_len"] - len(LONG))
        assert run((LONG, greedy(None), 0), (prompt, greedy(12), 1)) == [at_the_limit, answer]


def test_a_dense_model_speculates_on_each_of_its_replicas(tmp_path):
    model = make_tiny(tmp_path)
    with cluster(model, (2, 1, False), speculative_config=defaults(model)) as run:
        actual = run(*((it, greedy(12), rank) for rank, it in enumerate(PROMPTS)))
    assert actual == [oracle.greedy_tokens(model, prompt, 12) for prompt in PROMPTS]


@pytest.mark.timeout(900)
def test_granite_with_its_experts_on_two_ranks_equals_transformers():
    texts = "The capital of France is", "def fibonacci(n):"
    prompts = [AutoTokenizer.from_pretrained(GRANITE).encode(text) for text in texts]
    with cluster(fetch(GRANITE), (2, 1, True), speculative_config=defaults(None, 2)) as run:
        actual = run(*((prompt, greedy(8), rank) for rank, prompt in enumerate(prompts)))
    assert actual == [oracle.greedy_tokens(GRANITE, prompt, 8) for prompt in prompts]
    oracle.load.cache_clear()
