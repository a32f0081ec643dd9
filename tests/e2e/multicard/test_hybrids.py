"""Hybrids whose heads and states are split over two ranks."""

import pytest

from tests import families
from tests.e2e import oracle
from tests.e2e.drafting import K, watch, wrong_drafts
from tests.e2e.engines import greedy, tiny_engine, tiny_prompts, tokens_of, volley
from tests.e2e.singlecard.test_families import SETTINGS, sibling


@pytest.mark.parametrize(("family", "draft_ranks"), [("Qwen3.5", 1), ("Qwen3-Next", 2)])
def test_a_hybrid_and_its_hybrid_drafter_equal_transformers(family, draft_ranks, tmp_path):
    path, text, arguments = families.make(tmp_path, family)
    drafter, prompts = sibling(tmp_path / "drafter", family), tiny_prompts([1, 30, 70])
    answers = [oracle.greedy_tokens(text, prompt, 16) for prompt in prompts]
    spec = volley(drafter.path, K, draft_weights="original")
    spec["draft_tensor_parallel_size"] = draft_ranks
    arguments |= SETTINGS | {"tensor_parallel_size": 2, "speculative_config": spec}
    with tiny_engine(path, **arguments) as llm:
        for _ in ("new", "cached"):
            results, steps = watch(llm, prompts, greedy(16), answers)
            assert tokens_of(results) == answers
            assert not wrong_drafts(drafter, steps[::2])
        assert results[-1].num_cached_tokens
