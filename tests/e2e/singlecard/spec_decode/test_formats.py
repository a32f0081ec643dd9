"""Every format of drafter on a tiny target, each started the way that its users spell it."""

from functools import partial

import pytest
from vllm import SamplingParams

from tests.e2e.drafting import PARD, K, language_model, mlp, p_eagle, pard2, watch, wrong_drafts
from tests.e2e.engines import (
    ON_CPU,
    accepted_by_position,
    generate,
    greedy,
    tiny_engine,
    tiny_prompts,
    tokens_of,
    volley,
)

OPTIONS = volley(None, draft_weights="original")["speculator_options"]
FORMATS = {
    "sequential": (language_model, {}),
    "pard, with more layers than the target": (
        partial(language_model, num_hidden_layers=7, **PARD),
        {"method": "draft_model", "parallel_drafting": True},
    ),
    "p-eagle, flat, with a reduced vocabulary": (
        partial(p_eagle, draft_vocab=25, norm_before_fc=True, norm_before_residual=True),
        {"method": "eagle3", "parallel_drafting": True},
    ),
    "p-eagle, speculators, of several qwen3 layers": (
        partial(
            p_eagle, speculators=True, model_type="qwen3", num_layers=3, taps=[0, 2], fc_norm=True
        ),
        {},
    ),
    "pard-2": (pard2, {}),
    "pard-2, without the target's features": (
        partial(pard2, with_features=False),
        {"speculator_options": OPTIONS | {"target_features": False}},
    ),
    "mlp": (mlp, {"method": "mlp_speculator"}),
    "mlp, tied, scaled and prefixed": (
        partial(mlp, inner_dim=50, tie_weights=True, scale_input=True, prefix="speculator."),
        {},
    ),
}


@pytest.fixture(scope="module", params=FORMATS)
def pair(request, target, tmp_path_factory):
    make, spelling = FORMATS[request.param]
    drafter = make(tmp_path_factory.mktemp("drafter"), target)
    spec = volley(drafter.path, K, **OPTIONS) | spelling
    with tiny_engine(target, speculative_config=spec) as llm:
        yield llm, drafter


@pytest.fixture(params=["spare masks", "no spare rows"])
def _rejected_rows(request, pair):
    """An accelerator keeps a rejected draft's row, and the CPU drops it."""
    pair[0].collective_rpc("read_rejections", args=(request.param == "no spare rows",))
    yield
    pair[0].collective_rpc("read_rejections", args=(ON_CPU,))


@pytest.mark.usefixtures("_rejected_rows")
def test_drafts_equal_plain_torch_through_rejections_chunks_and_mixed_batches(pair, plain):
    (llm, drafter), prompts = pair, tiny_prompts()
    llm.reset_prefix_cache()
    answers = tokens_of(generate(plain, prompts, greedy(30)))
    results, steps = watch(llm, prompts, greedy(30), answers)
    assert not wrong_drafts(drafter, steps)
    assert tokens_of(results) == answers
    assert all(0 < share < 1 for share in accepted_by_position(llm))


def test_a_prefix_hit_finds_no_scratch_in_the_drafters_cache(pair):
    (llm, drafter), prompts = pair, tiny_prompts([10, 45, 100], seed=1)
    answers = tokens_of(generate(llm, prompts, greedy(40)))
    continued = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    results, steps = watch(llm, continued, greedy(8))
    assert not wrong_drafts(drafter, steps)
    assert [result.num_cached_tokens for result in results] == [48, 80, 128]


def test_a_prompt_that_branches_at_a_blocks_edge_gets_its_own_drafts(pair):
    (llm, drafter), (shared,) = pair, tiny_prompts([32], seed=6)
    for token in range(4):
        _, steps = watch(llm, [[*shared, token, 1]], greedy(6))
        assert not wrong_drafts(drafter, steps)


def test_a_prefix_that_another_request_computes_in_the_same_step_is_drafted_from(pair):
    (llm, drafter), (shared,) = pair, tiny_prompts([33], seed=7)
    llm.sleep(level=0)
    llm.enqueue([{"prompt_token_ids": [*shared, token]} for token in range(4)], greedy(6))
    llm.collective_rpc("watch_drafts")
    llm.wake_up()
    results = llm.wait_for_completion()
    (steps,) = llm.collective_rpc("watched_drafts")
    llm.collective_rpc("stop_watching")
    assert [result.num_cached_tokens for result in results] == [0, 32, 32, 32]
    assert not wrong_drafts(drafter, steps)


def test_a_step_has_one_attention_update_for_each_pass_that_attends(pair):
    llm, drafter = pair
    _, steps = watch(llm, tiny_prompts([20, 90], seed=2), greedy(10))
    num_groups = len(llm.collective_rpc("block_sizes")[0]["draft"])
    assert {tuple(step[:2]) for step in steps} == {(drafter.passes, drafter.passes * num_groups)}


@pytest.mark.usefixtures("_rejected_rows")
def test_output_runs_cleanly_up_to_the_end_of_the_context(pair, plain):
    (llm, drafter), prompts = pair, tiny_prompts([240, 250, 253, 255], seed=3)
    answers = tokens_of(generate(plain, prompts, greedy(50)))
    results, steps = watch(llm, prompts, greedy(50), answers)
    assert not wrong_drafts(drafter, steps)
    assert list(map(len, answers)) == [16, 6, 3, 1]
    assert tokens_of(results) == answers


def test_a_hot_drafter_draws_the_noise_of_the_position_that_it_drafts(pair):
    """So hot that noise alone decides, even an untrained drafter then agrees with the target."""
    llm, _ = pair
    params = SamplingParams(temperature=2, seed=0, max_tokens=40, ignore_eos=True)
    llm.collective_rpc("overheat")
    (result,), steps = watch(llm, [[1, 2, 3]], params)
    text = [1, 2, 3, *result.outputs[0].token_ids]
    pairs = [
        pair
        for _, _, guesses in steps
        for context, drafts in guesses
        for pair in zip(drafts, text[len(context) :], strict=False)
    ]
    # A reduced vocabulary holds 25 of the 40 tokens.
    assert sum(draft == token for draft, token in pairs) > 0.4 * len(pairs)
