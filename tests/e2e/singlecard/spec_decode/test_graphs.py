"""Draft passes as graph replays: real ones on a GPU, and simulated ones on the CPU."""

import pytest
from vllm import SamplingParams

from tests import respelled
from tests.e2e import graphs
from tests.e2e.drafting import KINDS, K, watch, wrong_drafts
from tests.e2e.engines import (
    ON_CPU,
    SMALL,
    acceptance,
    counter,
    engine,
    generate,
    generate_together,
    greedy,
    tiny_engine,
    tiny_prompts,
    tokens_of,
    volley,
)
from tests.kernels import builds

# Its attention update makes a schedule, copies that to a buffer, and clears the rest of the buffer.
FLASH_ATTENTION_LAUNCHES = 3


@pytest.fixture(autouse=True)
def _async_scheduling(monkeypatch):
    graphs.schedule_as_on_a_gpu(monkeypatch)


@pytest.fixture(scope="module")
def use_graphs():
    if not ON_CPU:
        return lambda llm: None
    kernels = builds.emulated_cuda()

    def use_graphs(llm):
        llm.collective_rpc("imitate_a_gpu", args=(kernels,))
        llm.collective_rpc("rehearse_start_up")

    return use_graphs


@pytest.mark.parametrize("kind", ["sequential", "pard"])
def test_graphs_hold_a_drafter_with_another_tokenizer(kind, use_graphs, plain, tmp_path):
    target, drafter, other = respelled.pair(tmp_path, KINDS[kind])
    prompts, params = tiny_prompts([3, 16, 40]), [greedy(count) for count in (20, 16, 12)]
    answers = tokens_of(generate(plain, prompts, params))
    with engine(target, speculative_config=volley(other, K, draft_weights="original")) as llm:
        use_graphs(llm)
        results, steps = watch(llm, prompts, params, answers)
        assert tokens_of(results) == answers
        assert not wrong_drafts(drafter, steps)


@pytest.mark.parametrize("kind", ["sequential", "pard", "p-eagle", "pard-2"])
def test_graphs_give_the_right_drafts(kind, use_graphs, target, plain, tmp_path):
    drafter, prompts = KINDS[kind](tmp_path, target), tiny_prompts([3, 15, 16, 40, 240])
    # They end one by one, so that most graphs are padded.
    params = [greedy(count) for count in (50, 40, 30, 20, 16)]
    answers = tokens_of(generate(plain, prompts, params))
    spec = volley(drafter.path, K, draft_weights="original")
    with tiny_engine(target, speculative_config=spec) as llm:
        use_graphs(llm)
        results, steps = watch(llm, prompts, params, answers)
        assert tokens_of(results) == answers
        # Async scheduling may overstate a length by K, and the draft pass then ends that early.
        assert not wrong_drafts(drafter, steps, limit=SMALL["max_model_len"] - K)

        before = counter(llm, "spec_decode_num_drafts")
        (result,) = generate(llm, prompts[:1], greedy(50, extra_args={"volley": "off"}))
        assert tokens_of([result]) == answers[:1]
        assert counter(llm, "spec_decode_num_drafts") == before
        assert llm.llm_engine.vllm_config.scheduler_config.async_scheduling


@pytest.mark.parametrize("kind", ["sequential", "pard", "p-eagle", "pard-2"])
def test_a_step_takes_few_replays_and_launches(kind, use_graphs, target, plain, tmp_path):
    """With repeats copied, and in a padded graph."""
    drafter, prompts = KINDS[kind](tmp_path, target), tiny_prompts([7, 7, 7], seed=1)
    with tiny_engine(target, speculative_config=volley(drafter.path, K, copy_repeats=True)) as llm:
        use_graphs(llm)
        llm.collective_rpc("count_work_and_forbid_syncs")
        results = generate_together(llm, prompts, [greedy(40)] * 3)
        (work,) = llm.collective_rpc("counted_work")
    assert tokens_of(results) == tokens_of(generate(plain, prompts, greedy(40)))
    assert {step["piecewise"] for step in work if step["has_prompt"]} == {1}
    decoding = [step for step in work if not step["has_prompt"] and len(step["rows"]) == 3]
    # vLLM's draft_model also has one graph for its first pass, and one for the rest.
    replays = 2 if kind == "sequential" else 1
    assert {(it["full"], it["updates"], it["piecewise"]) for it in decoding} == {
        (replays, replays, 0)
    }
    if kind != "sequential":
        assert max(step["launches"] for step in decoding) + FLASH_ATTENTION_LAUNCHES <= 10


@pytest.mark.parametrize("rule", ["exact", "rejection", "typical"])
def test_requests_that_cannot_draft_keep_the_others_in_full_graphs(rule, use_graphs, target, plain):
    """The target drafts for itself, so any draft that such a request kept would be accepted."""
    spec = volley(target, K, draft_weights="original", acceptance=rule) | {"max_model_len": 64}
    prompts = tiny_prompts([5, 5, 70, 60])
    off = {"extra_args": {"volley": "off"}, "repetition_penalty": 1.2}
    params = [greedy(56), greedy(40, **off), greedy(40), greedy(40)]
    with tiny_engine(target, speculative_config=spec) as llm:
        use_graphs(llm)
        llm.collective_rpc("count_work_and_forbid_syncs")
        results = generate_together(llm, prompts, params)
        (work,) = llm.collective_rpc("counted_work")
        # The first request has 11 steps. The last has at most 5 before it is past the context.
        assert 11 < counter(llm, "spec_decode_num_drafts") <= 11 + 5
        assert counter(llm, "volley_undrafted_requests") == 2
    assert tokens_of(results) == tokens_of(generate(plain, prompts, params))
    together = [step for step in work if not step["has_prompt"] and len(step["rows"]) == 4]
    assert len(together) > 5
    assert {(*step["rows"], step["full"]) for step in together} == {(1 + K,) * 4 + (2,)}
    assert sum(len(step["rows"]) > 1 for step in work) >= 39  # A token a step for those two.


def test_a_graphs_spare_requests_leave_the_kept_logits_alone(use_graphs, target):
    """A model that drafts for itself is then always accepted by the rejection rule."""
    spec = volley(target, K, draft_weights="original", acceptance="rejection")
    with tiny_engine(target, speculative_config=spec) as llm:
        use_graphs(llm)
        generate(llm, tiny_prompts([4, 4, 4]), SamplingParams(max_tokens=60, ignore_eos=True))
        assert acceptance(llm) >= 0.99
