"""Draft passes as graph replays: real ones on a GPU, and a stand-in on the CPU."""

import pytest
from vllm import SamplingParams

from tests.e2e import graphs
from tests.e2e.drafting import KINDS, K, watch, wrong_drafts
from tests.e2e.engines import (
    ON_CPU,
    SMALL,
    acceptance,
    counter,
    generate,
    greedy,
    tiny_engine,
    tiny_prompts,
    tokens_of,
    volley,
)
from tests.kernels import builds


@pytest.fixture(autouse=True)
def _async_scheduling(monkeypatch):
    graphs.allow_async_scheduling(monkeypatch)


@pytest.fixture(scope="module")
def use_graphs(tmp_path_factory):
    if not ON_CPU:
        return lambda llm: None
    kernels = builds.emulated_cuda(tmp_path_factory.mktemp("kernels"))

    def use_graphs(llm):
        llm.collective_rpc("imitate_a_gpu", args=(kernels,))
        llm.collective_rpc("rehearse_start_up")

    return use_graphs


@pytest.mark.parametrize("kind", ["sequential", "pard", "p-eagle", "pard-2"])
def test_a_decoding_step_replays_one_graph_a_pass(kind, use_graphs, target, plain, tmp_path):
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

        llm.collective_rpc("count_replays_and_forbid_syncs")
        generate(llm, tiny_prompts([7, 7, 7], seed=1), greedy(20))
        (replays,) = llm.collective_rpc("replays_in_decoding_steps")
    assert set(replays) == {drafter.passes}


def test_a_graphs_spare_requests_leave_the_kept_logits_alone(use_graphs, target):
    """A model that drafts for itself is then always accepted by the rejection rule."""
    spec = volley(target, K, draft_weights="original", acceptance="rejection")
    with tiny_engine(target, speculative_config=spec) as llm:
        use_graphs(llm)
        generate(llm, tiny_prompts([4, 4, 4]), SamplingParams(max_tokens=60, ignore_eos=True))
        assert acceptance(llm) >= 0.99
