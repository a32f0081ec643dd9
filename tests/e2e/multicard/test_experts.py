"""Mixtures of experts in each layout, and data-parallel ranks that have different work."""

import pytest
from transformers import AutoTokenizer
from vllm import SamplingParams
from vllm.v1.metrics.reader import get_metrics_snapshot

from tests import families
from tests.e2e import counting, oracle, scripted
from tests.e2e.engines import SMALL, defaults, greedy, tiny_prompts
from tests.e2e.multicard.cluster import cluster
from tests.e2e.singlecard.spec_decode.test_heads import DEEPSEEK_V3, HEADS
from tests.models import DEEPSEEK, GRANITE, fetch, make_tiny

pytestmark = pytest.mark.timeout(300)

LAYOUTS = [(1, 1, False), (1, 2, False), (2, 1, False), (2, 2, False), (2, 1, True), (2, 2, True)]
PROMPTS = tiny_prompts()
LONG = tiny_prompts([250])[0]


def drafts_made(kind="draft"):
    name = f"vllm:spec_decode_num_{kind}_tokens"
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


def glm(folder):
    return counting.make("mtp", folder)[0], {}


def qwen(folder):
    model, _, arguments = families.make(folder, "Qwen3.5 with experts")
    families.add_mtp(model)
    return model, arguments


@pytest.mark.parametrize("make", [glm, qwen])
def test_an_mtp_head_with_experts_drafts_in_lockstep_on_data_parallel_ranks(make, tmp_path):
    model, arguments = make(tmp_path)
    (short, *_), _ = counting.prompts_and_answers()
    seeded, off = SamplingParams(seed=3, max_tokens=12), greedy(12, extra_args={"volley": "off"})
    traffic = [
        [(short, greedy(12), 1)],  # The other rank is idle.
        [(PROMPTS[-1], greedy(12), 0), (short, seeded, 1)],  # The first takes three steps to read.
        [(short, off, 0), (short, greedy(20), 1)],
        [(short, off, 0), (short, off, 1)],
        [(it, greedy(1 + rank), rank) for rank, it in enumerate(PROMPTS)],
    ]
    with cluster(model, LAYOUTS[0], **arguments) as run:
        expected = [run(*requests) for requests in traffic]
    for whole_experts, method in (
        (False, {"method": "volley", "model": "mtp"}),
        (True, {"method": "mtp"}),
    ):
        spec = method | {"num_speculative_tokens": 3}
        with cluster(model, (2, 1, whole_experts), speculative_config=spec, **arguments) as run:
            assert [run(*requests) for requests in traffic] == expected
            assert (before := drafts_made("verified"))
            run(*traffic[3])
            assert drafts_made("verified") == before, "a request that is off has none verified"
            assert make is qwen or drafts_made("accepted"), "only GLM's head is trained"


@pytest.mark.parametrize("kind", ["mtp", "eagle", "dflash"])
def test_heads_of_a_latent_model_draft_while_ranks_have_unequal_batches(kind, tmp_path):
    target = make_tiny(tmp_path / "target", **DEEPSEEK_V3)
    spec = defaults(HEADS[kind][0](tmp_path / "head", target).path, 3)
    with cluster(target, (2, 1, True), speculative_config=spec) as run:
        actual = run(*((it, greedy(12), int(i == 0)) for i, it in enumerate(PROMPTS[:4])))
        assert drafts_made("verified")
    assert actual == [oracle.greedy_tokens(target, prompt, 12) for prompt in PROMPTS[:4]]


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
    assert actual == oracle.published_answers(GRANITE, prompts, 8)
    oracle.load.cache_clear()
