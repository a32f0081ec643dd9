"""Drafts from the heads that vLLM's speculators run, against references that share no code."""

from functools import partial

import pytest

from tests import library_heads, wrapped_heads
from tests.e2e import counting, oracle, scripted, trained_heads
from tests.e2e.drafting import EVERY_KIND, Drafter, K, watch, wrong_drafts
from tests.e2e.engines import (
    accepted_by_position,
    counter,
    defaults,
    generate,
    greedy,
    tiny_engine,
    tiny_prompts,
    tokens_of,
)
from tests.models import DEEPSEEK, GLM, make_tiny


def eagle(folder, target):
    head = wrapped_heads.Eagle()
    return Drafter(head.save(folder), partial(wrapped_heads.drafts, head, oracle.load(target)), K)


def mtp(folder, target, num_modules=1):
    head = wrapped_heads.Mtp(model := oracle.load(target), num_modules)
    return Drafter(head.add_to(target, model), partial(wrapped_heads.drafts, head, model), K)


def eagle3(folder, target):
    settings = {"target_layer_ids": [0, 1, 2], "ttt_steps": K, "norm_before_residual": True}
    layers = {"model_type": "llama", "num_hidden_layers": 1}
    head = library_heads.Eagle3("Eagle3", target, layers, 25, **settings)
    return Drafter(head.save(folder), partial(wrapped_heads.drafts, head, oracle.load(target)), K)


def p_eagle(folder, target):
    head = library_heads.PEagle("PEagle", target, {}, target_layer_ids=[0, 1, 2], fc_norm=True)
    return Drafter(head.save(folder), partial(head.drafts, oracle.load(target)), 1)


def block(kind, folder, target, layers=None, block_size=K + 1, **settings):
    settings |= {"target_layer_ids": [1, 2], "block_size": block_size}
    head = library_heads.DFlash(kind, target, layers or {}, **settings)
    return Drafter(head.save(folder), partial(head.drafts, oracle.load(target)), 1)


# The library's window ends at the block's start, and vLLM's at each token. So it spans the context.
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
WINDOWED["sliding_window"] = 200
DEEPSEEK_V3 = DEEPSEEK | {
    "model_type": "deepseek_v3",
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
# How each is made, its target's config, and the method that its users name.
HEADS = {
    "eagle": (eagle, {}, "volley"),
    "eagle-3": (eagle3, {}, "eagle3"),
    "p-eagle": (p_eagle, {}, "volley"),
    "mtp": (mtp, DEEPSEEK_V3, "volley"),
    "mtp, several modules": (partial(mtp, num_modules=K), GLM, "mtp"),
    "dflash": (partial(block, "DFlash", layers=WINDOWED, draft_vocab_size=25), {}, "dflash"),
    "dflash 2": (partial(block, "DFlash2", conv_group_size=8, selector_top_k=6), {}, "volley"),
    "dspark": (partial(block, "DSpark", block_size=K, draft_vocab_size=25), {}, "volley"),
}


@pytest.mark.parametrize("kind", HEADS)
def test_drafts_equal_the_references_through_rejections_chunks_and_prefix_hits(
    kind, tmp_path, monkeypatch
):
    make, config, method = HEADS[kind]
    target, prompts = make_tiny(tmp_path / "target", **config), tiny_prompts([1, 15, 17, 70, 130])
    answers = [oracle.greedy_tokens(target, prompt, 22) for prompt in prompts]
    drafter, script = make(tmp_path / "drafter", target), scripted.use(monkeypatch, tmp_path)
    spec = {"method": method, "model": None if method == "mtp" else drafter.path}
    options = {"copy_repeats": False, "draft_weights": "original", "adaptive": True}
    spec |= {"num_speculative_tokens": K, "speculator_options": options}
    script(K)
    # Later modules keep KV that rests on their own drafts, so each must be verified as it is.
    has_modules = kind == "mtp, several modules"
    with tiny_engine(target, speculative_config=spec) as llm:
        if has_modules:
            llm.collective_rpc("bias_towards_drafts", args=(3.0,))
        results, steps = watch(llm, prompts, greedy(22), () if has_modules else answers)
        assert has_modules or tokens_of(results) == answers
        assert not wrong_drafts(drafter, steps)
        assert all(0 < share < 1 for share in accepted_by_position(llm))
        num_groups = 2 if kind == "dflash" else 1
        assert {step[0] for step in steps} == {drafter.passes}
        if drafter.passes == 1:
            assert {step[1] for step in steps} == {num_groups}

        # The head's cache must be whole after steps that drafted less, or nothing.
        script(*[K] if has_modules else scripted.VARIED)
        continued = [it + answer for it, answer in zip(prompts, tokens_of(results), strict=True)]
        results, steps = watch(llm, continued[2:], greedy(18))
        assert all(result.num_cached_tokens for result in results)
        assert not wrong_drafts(drafter, steps)
        assert len(tokens_of(generate(llm, tiny_prompts([247]), greedy(20)))[0]) == 9


@pytest.fixture(scope="module")
def plain_answers():
    """For each of the few targets."""
    return {}


@pytest.mark.parametrize("kind", trained_heads.KINDS)
def test_a_good_head_keeps_the_text_while_k_changes_and_matches_rejections_acceptance(
    kind, plain_answers, tmp_path, monkeypatch
):
    script, (target, spec) = scripted.use(monkeypatch, tmp_path), counting.make(kind, tmp_path)
    (prompts, answers), params = counting.prompts_and_answers(), trained_heads.seeded(24, 28)
    if (key := (kind.startswith("mtp"), kind == "suffix")) not in plain_answers:
        with tiny_engine(target) as llm:
            plain_answers[key] = tokens_of(generate(llm, prompts, params))
    expected = plain_answers[key]
    assert kind == "suffix" or sum(a != b for a, b in zip(expected, answers, strict=True)) > 20

    def tokens_a_step(llm):
        names = "spec_decode_num_accepted_tokens", "spec_decode_num_drafts"
        before = [counter(llm, name) for name in names]
        generate(llm, prompts, params)
        accepted, steps = (counter(llm, it) - old for it, old in zip(names, before, strict=True))
        return accepted / steps

    with tiny_engine(target, speculative_config=spec) as llm:
        script(counting.K)
        exact = tokens_a_step(llm)
        script(*scripted.VARIED)
        assert trained_heads.check_text_and_acceptance(llm) == expected
    rejection = {"speculator_options": {"acceptance": "rejection"}}
    with tiny_engine(target, speculative_config=spec | rejection) as llm:
        assert exact > 0.9 * tokens_a_step(llm)


@pytest.mark.parametrize("kind", ["eagle-3", "dflash"])
def test_a_head_does_not_run_for_requests_that_are_switched_off(kind, target, tmp_path):
    """Without prefix caching, as in `volley bench`, no other request could need its KV."""
    spec = defaults(EVERY_KIND[kind](tmp_path, target).path)
    with tiny_engine(target, speculative_config=spec, enable_prefix_caching=False) as llm:
        llm.collective_rpc("count_draft_rows")
        generate(llm, tiny_prompts([9, 70]), greedy(8, extra_args={"volley": "off"}))
        assert llm.collective_rpc("counted_draft_rows") == [0]
        generate(llm, tiny_prompts([9, 70]), greedy(8))
        assert llm.collective_rpc("counted_draft_rows") > [0]
