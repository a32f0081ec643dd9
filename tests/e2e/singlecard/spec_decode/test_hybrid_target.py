"""LFM2, whose convolution state is copied between blocks by `batch_memcpy`."""

import pytest

from tests import heads
from tests.e2e import oracle
from tests.e2e.drafting import PARD, K, language_model, watch, wrong_drafts
from tests.e2e.engines import (
    accepted_by_position,
    generate,
    greedy,
    tiny_engine,
    tiny_prompts,
    tokens_of,
    volley,
)
from tests.models import ON_CPU, make_tiny

LFM2 = {
    "num_hidden_layers": 4,
    "layer_types": ["conv", "full_attention", "conv", "conv"],
    "hidden_size": 144,
    "conv_dim": 144,
    "block_dim": 144,
    "conv_bias": True,
    "block_auto_adjust_ff_dim": False,
    "block_multiple_of": 8,
    "tie_word_embeddings": True,
}
# Hits can end inside a block, which is then copied.
SETTINGS = {"block_size": 32, "prefix_match_unit": 8, "prefix_cache_retention_interval": None}
NEW_TOKENS = 50


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("lfm2"), "lfm2", **LFM2)


@pytest.fixture(scope="module")
def rounds(hybrid):
    """Prompts and transformers' answers: new ones, then the same, then each with its answer."""
    first = tiny_prompts()
    answers = [oracle.greedy_tokens(hybrid, prompt, 2 * NEW_TOKENS) for prompt in first]
    halves = [answer[:NEW_TOKENS] for answer in answers]
    continued = [prompt + half for prompt, half in zip(first, halves, strict=True)]
    return [(first, halves), (first, halves), (continued, [a[NEW_TOKENS:] for a in answers])]


@pytest.mark.parametrize(
    "settings",
    [SETTINGS, {"enable_prefix_caching": False}],
    ids=["prefix caching", "none"],
)
def test_plain_decoding_equals_transformers(settings, hybrid, rounds):
    with tiny_engine(hybrid, **settings) as llm:
        for prompts, answers in rounds:
            assert tokens_of(generate(llm, prompts, greedy(NEW_TOKENS))) == answers


@pytest.mark.parametrize("kind", ["sequential", "mlp"])
def test_state_rolls_back_without_prefix_caching(kind, hybrid, rounds, tmp_path):
    if kind == "mlp":
        config, weights = heads.Mlp().checkpoint()
        weights["proj.0.weight"] = weights["proj.0.weight"].repeat(1, 2)
        config |= {"emb_dim": LFM2["hidden_size"], "inner_dim": config["emb_dim"]}
        drafter = heads.save(tmp_path, config, weights)
    else:
        drafter = language_model(tmp_path).path
    prompts, answers = rounds[0]
    spec = volley(drafter, K)
    with tiny_engine(hybrid, speculative_config=spec, enable_prefix_caching=False) as llm:
        assert tokens_of(watch(llm, prompts, greedy(NEW_TOKENS), answers)[0]) == answers
        assert all(0 < share < 1 for share in accepted_by_position(llm))


@pytest.mark.parametrize("layout", ["SD", "DS"])
def test_speculation_gives_the_same_text_and_needs_every_copy(
    layout, hybrid, rounds, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", layout)
    drafter = language_model(tmp_path, **PARD)
    spec = volley(drafter.path, K, draft_weights="original")
    with tiny_engine(hybrid, speculative_config=spec, **SETTINGS) as llm:
        hits = []
        for prompts, answers in rounds:
            results, steps = watch(llm, prompts, greedy(NEW_TOKENS), answers)
            assert tokens_of(results) == answers
            assert not wrong_drafts(drafter, steps)
            hits.append([result.num_cached_tokens for result in results])
        assert all(0 < share < 1 for share in accepted_by_position(llm))
        assert any(hit % 32 for hit in hits[1]), "no hit ended inside a block"
        assert hits[2][-1] > len(rounds[0][0][-1]), "no hit reached into an answer"

        for patch in ("kv_block_copies", "state_copies") if ON_CPU else ():
            llm.reset_prefix_cache()
            llm.collective_rpc("make_copies_do_nothing", args=(patch,))
            texts = [watch(llm, p, greedy(NEW_TOKENS), a)[0] for p, a in rounds]
            assert list(map(tokens_of, texts)) != [answers for _, answers in rounds], patch
