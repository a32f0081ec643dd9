"""A target split over ranks, with its drafter split too or whole on each."""

import pytest
from vllm import SamplingParams

from tests.e2e import counting, drafting, oracle, scripted, trained_heads
from tests.e2e.engines import (
    ON_CPU,
    acceptance,
    defaults,
    details,
    generate,
    greedy,
    tiny_engine,
    tiny_prompts,
    tokens_of,
    volley,
)
from tests.models import make_tiny

pytestmark = pytest.mark.timeout(300)

EIGHT_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4}
PROMPTS = tiny_prompts()


def seeded(**settings):
    return [SamplingParams(seed=i, max_tokens=16, **settings) for i in range(len(PROMPTS))]


def expected_tokens(model, count=16):
    return [oracle.greedy_tokens(model, prompt, count) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    target = make_tiny(tmp_path_factory.mktemp("target"), **EIGHT_HEADS)
    return target, make_tiny(tmp_path_factory.mktemp("drafter"), noise=0.005, **EIGHT_HEADS)


def on_four_ranks(pair, spec):
    return tiny_engine(
        pair[0],
        tensor_parallel_size=4,
        max_num_seqs=64,
        max_num_batched_tokens=128,
        seed=42,
        enable_chunked_prefill=True,
        enable_prefix_caching=False,
        speculative_config=spec | {"draft_tensor_parallel_size": 4},
    )


def test_typical_acceptance_runs_with_both_models_on_four_ranks(pair):
    with on_four_ranks(pair, volley(pair[1], 5, acceptance="typical")) as llm:
        assert llm.collective_rpc("draft_shards") == [4] * 4
        sampled = tokens_of(generate(llm, PROMPTS * 8, SamplingParams(max_tokens=16)))
        assert [len(tokens) for tokens in sampled] == [16] * 72
        assert acceptance(llm) > 0.5
        assert tokens_of(generate(llm, PROMPTS, greedy(16))) == expected_tokens(pair[0])


def test_the_default_options_on_four_ranks_give_the_text_of_one(pair, monkeypatch, tmp_path):
    script = scripted.use(monkeypatch, tmp_path)
    with tiny_engine(pair[0]) as llm:
        expected = tokens_of(generate(llm, PROMPTS, seeded()))
    with on_four_ranks(pair, defaults(pair[1], 5)) as llm:
        script(*scripted.VARIED)
        together = generate(llm, PROMPTS, seeded(logprobs=2))
        assert tokens_of(together) == expected
        assert acceptance(llm) > 0.5
        script(scripted.CLOCK)
        assert tokens_of(generate(llm, PROMPTS, seeded())) == expected
        if ON_CPU:  # Sums over ranks keep each token's bits its own.
            plain = seeded(logprobs=2, extra_args={"volley": "off"})
            assert details(generate(llm, PROMPTS[-1:], plain[-1])) == details(together[-1:])


@pytest.mark.parametrize(
    ("kind", "settings", "size", "shards"),
    [
        ("sequential", {"num_attention_heads": 9, "num_key_value_heads": 3}, None, 1),
        ("pard", {}, None, 2),
        ("pard-2", {}, None, 2),
        ("p-eagle", {}, 2, 2),
        ("p-eagle", {"own_head": False}, 1, 1),  # It borrows the target's, which is split.
        ("mlp", {}, None, 1),
    ],
    ids=str,
)
def test_each_drafter_gives_its_own_drafts_on_two_ranks(
    kind, settings, size, shards, tmp_path, monkeypatch
):
    scripted.use(monkeypatch, tmp_path)(*scripted.VARIED)
    target = make_tiny(tmp_path / "target")
    drafter = drafting.KINDS[kind](tmp_path / "drafter", target, **settings)
    spec = volley(drafter.path, adaptive=True, draft_weights="original")
    spec |= {"draft_tensor_parallel_size": size}
    with tiny_engine(target, tensor_parallel_size=2, speculative_config=spec) as llm:
        assert llm.collective_rpc("draft_shards") == [shards] * 2
        expected = expected_tokens(target)
        results, steps = drafting.watch(llm, PROMPTS, greedy(16), expected)
    assert tokens_of(results) == expected
    assert not drafting.wrong_drafts(drafter, steps)


@pytest.mark.parametrize("kind", trained_heads.KINDS)
def test_a_good_head_keeps_the_text_on_two_ranks_while_k_changes(kind, tmp_path, monkeypatch):
    scripted.use(monkeypatch, tmp_path)(*scripted.VARIED)
    target, spec = counting.make(kind, tmp_path)
    with tiny_engine(target, tensor_parallel_size=2, speculative_config=spec) as llm:
        trained_heads.check_text_and_acceptance(llm, count=6, length=20)


def test_copies_of_a_drafter_that_disagree_do_not_change_the_text(pair):
    spec = volley(pair[1], acceptance="rejection") | {"draft_tensor_parallel_size": 1}
    settings = {"tensor_parallel_size": 2, "enable_prefix_caching": False}
    with tiny_engine(pair[0], speculative_config=spec, **settings) as llm:
        before = tokens_of(generate(llm, PROMPTS, seeded()))
        llm.collective_rpc("spoil_the_second_ranks_drafter")
        assert tokens_of(generate(llm, PROMPTS, seeded())) == before
