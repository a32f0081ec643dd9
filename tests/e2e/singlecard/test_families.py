"""Hybrids, gpt-oss and the text of multimodal models, each against transformers."""

import functools
from functools import partial

import pytest

from tests import families, wrapped_heads
from tests.e2e import oracle, scripted
from tests.e2e.drafting import PARD, Drafter, K, hybrid, language_model, watch, wrong_drafts
from tests.e2e.engines import (
    accepted_by_position,
    counter,
    cpu_only,
    defaults,
    details,
    generate,
    greedy,
    tiny_engine,
    tiny_prompts,
    tokens_of,
    volley,
)
from tests.e2e.singlecard.test_quantized import check_scores
from tests.models import ON_CPU

# Hits can end inside a block, which is then copied.
SETTINGS = {"block_size": 32, "prefix_match_unit": 8, "prefix_cache_retention_interval": None}
PROMPTS = tiny_prompts([1, 1 + K, 16, 33, 70, 130])
COUNT = 36
SCORED = greedy(COUNT, logprobs=2)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A family's checkpoint, its arguments, and rounds of prompts with transformers' answers.

    The rounds have new prompts, then the same, and then each with its answer.
    """

    @functools.cache
    def make(family):
        path, text, arguments = families.make(tmp_path_factory.mktemp("target"), family)
        whole = [oracle.greedy_tokens(text, prompt, 2 * COUNT) for prompt in PROMPTS]
        first = PROMPTS, [answer[:COUNT] for answer in whole]
        continued = [prompt + half for prompt, half in zip(*first, strict=True)]
        rounds = [first, first, (continued, [answer[COUNT:] for answer in whole])]
        return path, arguments, rounds

    return make


def check_rounds(llm, rounds, drafter=None):
    """With drafts that are steered to be accepted to every length. Returns each round's results."""
    everything = []
    for prompts, answers in rounds:
        results, steps = watch(llm, prompts, SCORED, answers)
        assert tokens_of(results) == answers
        assert not drafter or not wrong_drafts(drafter, steps[::4])
        everything.append(results)
    assert all(0 < share < 1 for share in accepted_by_position(llm))
    return everything


def sibling(folder, family):
    path, text, _ = families.make(folder, family, noise=0.005)
    return Drafter(path, partial(oracle.greedy_tokens, text), K)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_text_equals_transformers_with_drafts_prefix_hits_and_preemption(family, made, tmp_path):
    """The drafter is of the same family, and so a hybrid's is a hybrid."""
    path, arguments, rounds = made(family)
    with tiny_engine(path, **arguments, enable_prefix_caching=False) as llm:
        plain = [generate(llm, [prompt], SCORED)[0] for prompt in PROMPTS]
        assert not ON_CPU or llm.collective_rpc("replays") == [[1]]
    assert tokens_of(plain) == rounds[0][1]

    drafter = sibling(tmp_path, family)
    spec = volley(drafter.path, K, draft_weights="original")
    arguments = (
        arguments | SETTINGS | ({} if family in families.HYBRIDS else {"prefix_match_unit": 32})
    )
    if family == "Gemma 4":  # The blocks of its narrower heads hold twice as many tokens.
        arguments |= {"block_size": 16, "prefix_match_unit": None}
    with tiny_engine(path, speculative_config=spec, **arguments) as llm:
        first, second, third = check_rounds(llm, rounds, drafter)
        assert details(first) == details(second) == details(plain)
        assert third[-1].num_cached_tokens > len(PROMPTS[-1]), "no hit reached into an answer"

        llm.collective_rpc("preempt_now_and_then")
        check_rounds(llm, rounds[:1], drafter)
        assert counter(llm, "num_preemptions") > 2


@pytest.mark.parametrize("family", ["LFM2", "Qwen3.5"])
def test_a_hybrid_needs_every_copy_of_states_and_blocks(family, made, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "DS")  # Volley's own backends ignore it.
    (path, arguments, rounds), drafter = made(family), language_model(tmp_path, **PARD)
    spec = volley(drafter.path, K, draft_weights="original")
    with tiny_engine(path, speculative_config=spec, **arguments, **SETTINGS) as llm:
        _, second, _ = check_rounds(llm, rounds, drafter)
        assert any(it.num_cached_tokens % 32 for it in second), "no hit ended inside a block"
        for patch in ("kv_block_copies", "state_copies") if ON_CPU else ():
            llm.reset_prefix_cache()
            llm.collective_rpc("make_copies_do_nothing", args=(patch,))
            with pytest.raises(AssertionError):
                check_rounds(llm, rounds)


@pytest.mark.parametrize(
    ("family", "head"),
    [("Qwen3.5 with experts", "mtp"), ("Qwen3-Next", "mtp"), ("Qwen3.5", "dflash")],
)
def test_a_head_keeps_a_hybrids_text(family, head, made, tmp_path):
    path, _, arguments = families.make(tmp_path, family)
    if head == "mtp":
        spec = {"method": "mtp", "model": families.add_mtp(path) and None}
    else:
        spec = {"method": "volley", "model": wrapped_heads.DFlash(1 + K).save(tmp_path, head)}
    spec |= {"num_speculative_tokens": K, "speculator_options": {"adaptive": False}}
    caching = SETTINGS if "3.5" in family else {"enable_prefix_caching": False}
    with tiny_engine(path, speculative_config=spec, **arguments, **caching) as llm:
        check_rounds(llm, made(family)[2])


def test_a_hybrid_drafts_for_any_target_while_k_changes(made, tmp_path, monkeypatch):
    path, arguments, rounds = made("Mistral 3")
    scripted.use(monkeypatch, tmp_path)(*scripted.VARIED)
    drafter = sibling(tmp_path, "Qwen3.5")
    spec = volley(drafter.path, K, adaptive=True, draft_weights="original")
    with tiny_engine(path, speculative_config=spec, **arguments) as llm:
        llm.collective_rpc("read_rejections", args=(False,))  # So that no draft stops early.
        check_rounds(llm, rounds, drafter)


@pytest.mark.parametrize("family", ["Qwen3.5", "LFM2"])
def test_pard_on_a_hybrid_drafts_from_masks_in_two_passes(family, made, tmp_path, monkeypatch):
    path, arguments, rounds = made("Mistral 3")
    drafter = hybrid(tmp_path, path, family, **PARD)
    script = scripted.use(monkeypatch, tmp_path)
    spec = volley(drafter.path, K, adaptive=True, draft_weights="original")
    with tiny_engine(path, speculative_config=spec, **arguments) as llm:
        script(K)
        _, steps = watch(llm, PROMPTS[:1], SCORED)
        assert {passes for passes, *_ in steps} == {drafter.passes}
        script(*scripted.VARIED)
        check_rounds(llm, rounds, drafter)
        assert len(tokens_of(generate(llm, tiny_prompts([247]), greedy(20)))[0]) == 9


def test_a_hybrid_drafter_is_accepted_on_the_default_options(made, tmp_path, monkeypatch):
    path, arguments, ((prompts, answers), *_) = made("Qwen3.5")
    scripted.use(monkeypatch, tmp_path)(*scripted.VARIED)
    with tiny_engine(path, speculative_config=defaults(path + "/"), **arguments) as llm:
        assert tokens_of(generate(llm, prompts, SCORED)) == answers
        assert accepted_by_position(llm)[0] > 0.8


def test_a_hybrid_drafter_with_room_for_one_state_drafts_for_each_request_in_turn(
    made, monkeypatch
):
    monkeypatch.setattr("vllm_volley.spec_decode.worker.passes.states.MEMORY_SHARE", 0)
    path, arguments, ((prompts, answers), *_) = made("Qwen3.5")
    spec = volley(path + "/", K, draft_weights="original")
    with tiny_engine(path, speculative_config=spec, **arguments) as llm:
        for prompt, answer in zip(prompts[:3], answers, strict=False):
            assert tokens_of(generate(llm, [prompt], SCORED)) == [answer]
        alone = accepted_by_position(llm)[0]
        assert tokens_of(generate(llm, prompts, SCORED)) == answers
        assert accepted_by_position(llm)[0] < 0.95 < alone


@cpu_only
def test_gpt_oss_runs_in_mxfp4_as_published(tmp_path):
    _, floats, _ = families.make(tmp_path, "gpt-oss")
    with tiny_engine(families.in_mxfp4(tmp_path, floats), speculative_config=volley(None)) as llm:
        check_scores(floats, generate(llm, PROMPTS, SCORED), True, families.MXFP4_ERROR)
        ((bits, _),) = llm.collective_rpc("bits_a_weight")
        assert bits < 8


@cpu_only
def test_another_multimodal_checkpoint_is_refused_without_the_flag_that_serves_its_text(made):
    with pytest.raises(ValueError, match="--language-model-only"), tiny_engine(made("Gemma 4")[0]):
        pass
