"""Drafters whose tokenizer is not the target's."""

import pytest
from vllm import SamplingParams

from tests import respelled
from tests.e2e import drafting, oracle, scripted
from tests.e2e.engines import (
    acceptance,
    cpu_only,
    defaults,
    engine,
    generate,
    greedy,
    tiny_prompts,
    tokens_of,
    volley,
)
from tests.models import DISTILGPT2, GPT2, SMOLLM, fetch, make_tiny

PROMPTS = tiny_prompts([3, 17, 70])
SEEDED = [SamplingParams(seed=it, max_tokens=24, ignore_eos=True) for it in range(len(PROMPTS))]
TEXTS = ["Привет! 世界 😀😀 1234567", "def add(a, b):\n    return", "<|endoftext|>Once upon a time"]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("pard", {}),
        ("sequential", {}),
        ("hybrid pard", {}),
        ("sequential", {"tensor_parallel_size": 2}),
    ],
)
def test_the_drafts_are_those_of_the_same_model_with_the_targets_tokenizer(
    kind, settings, plain, tmp_path
):
    target, drafter, other = respelled.pair(tmp_path, drafting.EVERY_KIND[kind])
    spec = volley(other, draft_weights="original")
    answers = tokens_of(generate(plain, PROMPTS, greedy(20)))
    with engine(target, speculative_config=spec, **settings) as llm:
        for _ in "from an empty cache", "from a cached prefix":
            results, steps = drafting.watch(llm, PROMPTS, greedy(20), answers)
            assert tokens_of(results) == answers
            assert not drafting.wrong_drafts(drafter, steps)
        assert results[-1].num_cached_tokens


@cpu_only
def test_a_drafter_at_its_own_positions_says_what_it_would_from_scratch(monkeypatch, tmp_path):
    """Through chunks, skipped steps, catching up, preemption and cached prefixes."""
    scripted.use(monkeypatch, tmp_path)(0, 0, 4, 4, 0, 0, 0, scripted.COSTED, scripted.MIXED, 4, 4)
    target = respelled.add_tokenizer(make_tiny(tmp_path / "target"), texts=respelled.LONGER)
    drafter = respelled.add_tokenizer(drafting.language_model(tmp_path / "drafter").path)
    spec = volley(drafter, adaptive=True, draft_weights="original")
    end = len(respelled.TEXTS)

    def in_pieces(tokens):
        texts = (respelled.LONGER[it] if it < end else None for it in tokens)
        return [
            piece
            for token, text in zip(tokens, texts, strict=True)
            for piece in (
                [respelled.TEXTS.index(bytes([it])) for it in text]
                if text and text not in respelled.TEXTS
                else [token]
            )
        ]

    prompts = [[end - 3] * 10 + it for it in tiny_prompts([3, 17, 70, 100])]
    with engine(target, speculative_config=spec) as llm:
        answers = tokens_of(generate(llm, prompts, greedy(40, extra_args={"volley": "off"})))
        llm.collective_rpc("preempt_now_and_then", args=(29,))
        for _ in "from blocks that lack draft KV", "from blocks that have it":
            results, steps = drafting.watch(llm, prompts, greedy(40), answers)
            assert tokens_of(results) == answers
            guesses = [(in_pieces(a), in_pieces(b)) for *_, each in steps for a, b in each if b]
            assert len(guesses) > 20
            for context, drafts in guesses:
                assert drafts == oracle.greedy_tokens(drafter, context, len(drafts))


@cpu_only
@pytest.mark.parametrize("options", [{"adaptive": False}, {"acceptance": "rejection"}])
def test_a_copy_of_the_target_has_its_sampled_drafts_accepted(options, plain, tmp_path):
    """That takes the noise, or under `rejection` the logits, of the target's own ids."""
    target = respelled.add_tokenizer(make_tiny(tmp_path / "target"), respelled.SENTENCEPIECE)
    drafter = respelled.shuffled(target, tmp_path / "other", respelled.BYTE_LEVEL)
    spec = defaults(drafter) | {"speculator_options": options | {"draft_weights": "original"}}
    with engine(target, speculative_config=spec) as llm:
        texts = tokens_of(generate(llm, PROMPTS, SEEDED))
        assert acceptance(llm) > 0.99
    assert "acceptance" in options or texts == tokens_of(generate(plain, PROMPTS, SEEDED))


@cpu_only
@pytest.mark.long
@pytest.mark.parametrize(
    ("target", "drafter", "settings"),
    [(GPT2, SMOLLM, {}), (SMOLLM, DISTILGPT2, {"quantization": "int8_per_channel_weight_only"})],
)
def test_real_models_keep_their_text_under_the_defaults(
    target, drafter, settings, monkeypatch, tmp_path
):
    scripted.use(monkeypatch, tmp_path)(*scripted.VARIED)
    spec = defaults(fetch(drafter), 9)
    with engine(fetch(target), speculative_config=spec, **settings) as llm:
        for temperature in 0, 0.7:
            on, off = (
                SamplingParams(temperature=temperature, seed=1, max_tokens=32, extra_args=switch)
                for switch in ({"volley": "on"}, {"volley": "off"})
            )
            assert tokens_of(llm.generate(TEXTS, on)) == tokens_of(llm.generate(TEXTS, off))
        assert acceptance(llm) > 0.08
