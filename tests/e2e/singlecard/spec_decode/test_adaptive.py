"""Engines whose K changes, and whose drafter rests and catches up."""

import itertools
import json

import pytest
from vllm import SamplingParams

from tests.e2e import graphs, oracle
from tests.e2e.drafting import KINDS, K, watch, wrong_drafts
from tests.e2e.engines import (
    ON_CPU,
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
from vllm_volley.spec_decode import stopping
from vllm_volley.spec_decode.backlog import Backlog
from vllm_volley.spec_decode.policy import Choice, Load, Policy

pytestmark = pytest.mark.skipif(not ON_CPU, reason="they steer an engine that was forked")


@pytest.fixture
def steer(monkeypatch, tmp_path):
    """Replaces the policy of engines that start later. They take these lengths in turn."""
    file, turns = tmp_path / "lengths", itertools.count()

    def choose(*_):
        lengths = file.read_text().split()
        k = int(lengths[next(turns) % len(lengths)])
        return Choice(k, not k, k, 1.0)

    monkeypatch.setattr(Policy, "choose", choose)
    monkeypatch.setattr(stopping, "SURE_ENOUGH", 0)  # A tiny model is never sure.
    return lambda *lengths: file.write_text(" ".join(map(str, lengths)))


def adaptive(drafter, **options):
    return volley(drafter, K, adaptive=True, draft_weights="original", **options)


def generate_together(llm, prompts, params):
    """Queues every prompt before the first step."""
    llm.sleep(level=0)
    llm.enqueue([{"prompt_token_ids": it} for it in prompts], params)
    llm.wake_up()
    llm.wait_for_completion()


@pytest.mark.parametrize("kind", KINDS)
def test_a_changing_length_keeps_the_text_the_drafts_and_the_metrics(
    kind, steer, target, plain, tmp_path
):
    drafter, prompts = KINDS[kind](tmp_path, target), tiny_prompts()
    answers = tokens_of(generate(plain, prompts, greedy(40)))
    steer(0, 0, 0, 0, K, K, 0, 0, 0, 1, K, 2, 0)
    # So few blocks that some requests are preempted.
    arguments = {"speculative_config": adaptive(drafter.path), "num_gpu_blocks_override": 20}
    with tiny_engine(target, **arguments) as llm:
        results, steps = watch(llm, prompts, greedy(40), answers)
        name = "vllm:spec_decode_num_verified_tokens_per_pos"
        scored = [metric.value for metric in llm.get_metrics() if metric.name == name]
        assert sum(scored) == counter(llm, "spec_decode_num_verified_tokens")
        assert counter(llm, "num_preemptions") > 0
    assert tokens_of(results) == answers
    if drafter.drafts:
        assert not wrong_drafts(drafter, steps)
    assert scored[0] > scored[1] > scored[2] > 0 or kind == "n-gram"


@pytest.mark.parametrize("tracks_blocks", [True, False])
def test_a_prefix_cached_while_the_drafter_rested_is_read_before_drafting(
    tracks_blocks, steer, target, monkeypatch
):
    """A model that drafts for itself is always right, if it has read the text."""
    if not tracks_blocks:
        monkeypatch.setattr(Backlog, "admit", lambda *_: None)
    prompts = tiny_prompts([130, 200])
    steer(0)
    with tiny_engine(target, speculative_config=adaptive(target)) as llm:
        llm.collective_rpc("count_draft_rows")
        generate(llm, prompts, greedy(20))
        assert llm.collective_rpc("counted_draft_rows") == [0]
        assert counter(llm, "volley_num_drafts") == 0

        steer(K)
        results = generate(llm, prompts, greedy(6))
        assert [result.num_cached_tokens for result in results] == [128, 192]
        assert (acceptance(llm) == 1) == tracks_blocks
        assert counter(llm, "volley_num_drafts") == K
        (caught_up,) = llm.collective_rpc("counted_draft_rows")
        generate(llm, prompts, greedy(6))
        assert llm.collective_rpc("counted_draft_rows")[0] - caught_up < 128


def test_only_a_lone_greedy_request_stops_its_draft_when_unsure(steer, target, plain, monkeypatch):
    """A model that drafts for itself is right for as long as it drafts."""
    monkeypatch.setattr(stopping, "SURE_ENOUGH", 2)
    prompts = tiny_prompts([9, 20])
    steer(K)
    with tiny_engine(target, speculative_config=adaptive(target)) as llm:
        generate_together(llm, prompts, greedy(20))
        generate(llm, prompts[:1], SamplingParams(seed=0, max_tokens=20, ignore_eos=True))
        assert acceptance(llm) == 1
        (answer,) = tokens_of(generate(plain, prompts[:1], greedy(30)))
        results, steps = watch(llm, prompts[:1], greedy(30))
    assert tokens_of(results) == [answer]
    assert {passes for passes, _, _ in steps} == {1}
    guesses = [guess for _, _, guesses in steps for guess in guesses]
    for context, drafts in guesses[:-1]:
        assert drafts == [(prompts[0] + answer)[len(context)]] * K


def test_a_lone_request_copies_the_rest_of_its_draft_after_a_repeat(
    steer, target, plain, tmp_path, monkeypatch
):
    monkeypatch.setattr(stopping, "MATCH", 1)  # A tiny model repeats no more than that.
    drafter, prompts = KINDS["sequential"](tmp_path, target), tiny_prompts([60])
    steer(K)
    with tiny_engine(target, speculative_config=adaptive(drafter.path, copy_repeats=True)) as llm:
        results, steps = watch(llm, prompts, greedy(40))
    assert tokens_of(results) == tokens_of(generate(plain, prompts, greedy(40)))
    num_copied = 0
    for context, drafts in (guess for _, _, guesses in steps for guess in guesses):
        expected = own = drafter.drafts(context, K)
        for done in range(K - 1, 0, -1):
            if copied := oracle.long_repeat(context + own[:done], K - done, match=1):
                expected = own[:done] + copied
        assert drafts == expected
        num_copied += expected != own
    assert num_copied


@pytest.mark.parametrize("kind", ["sequential", "pard"])
def test_every_length_replays_graphs_under_async_scheduling(
    kind, steer, target, plain, tmp_path, monkeypatch
):
    graphs.allow_async_scheduling(monkeypatch)
    drafter, prompts = KINDS[kind](tmp_path, target), tiny_prompts([3, 15, 40])
    answers = tokens_of(generate(plain, prompts, greedy(50)))
    steer(K, K, 0, 0, 0, 0, K, 2, 1, K)
    with tiny_engine(target, speculative_config=adaptive(drafter.path)) as llm:
        llm.collective_rpc("imitate_a_gpu", args=(builds.emulated_cuda(tmp_path),))
        results, steps = watch(llm, prompts, greedy(50), answers)
        assert tokens_of(results) == answers
        assert not wrong_drafts(drafter, steps)
        llm.collective_rpc("count_replays_and_forbid_syncs")
        generate(llm, tiny_prompts([7, 7], seed=1), greedy(40))
        (replays,) = llm.collective_rpc("replays_in_decoding_steps")
    assert set(replays) == ({1} if kind == "pard" else {1, 2, K})


def test_the_policy_is_told_what_is_unread_waiting_and_left(target, tmp_path, monkeypatch):
    log = tmp_path / "loads"

    def choose(policy, load, _):
        with log.open("a") as file:
            print(json.dumps([policy.answer_length, *load]), file=file)
        return Choice(0, True, 0, 1.0)

    monkeypatch.setattr(Policy, "choose", choose)
    arguments = {"max_num_batched_tokens": 32, "max_num_seqs": 4}
    with tiny_engine(target, speculative_config=adaptive(target), **arguments) as llm:
        generate_together(llm, tiny_prompts([100, 9, 9]), greedy(5))
        generate(llm, tiny_prompts([20], seed=1), greedy(3))
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    loads = [Load(*load) for _, *load in rows]
    assert loads[0] == loads[1] == Load(3, 100, 99, 5)
    assert loads[-3:] == [Load(1, 20, 19, 3), Load(1, 21, 20, 2), Load(1, 22, 21, 1)]
    assert rows[-1][0] < rows[0][0]


def test_the_real_policy_keeps_the_text_and_reports_its_gain(target, plain, tmp_path):
    prompts, spec = tiny_prompts([5, 9]), volley(KINDS["mlp"](tmp_path, target).path, adaptive=True)
    answers = tokens_of(generate(plain, prompts, greedy(200)))
    with (
        tiny_engine(target, speculative_config=spec) as older,
        tiny_engine(target, speculative_config=spec) as llm,
    ):
        generate(older, prompts, greedy(2))  # A process's metrics belong to its newest engine.
        assert tokens_of(generate(llm, prompts, greedy(200))) == answers
        assert counter(llm, "spec_decode_num_drafts") > 0
        assert counter(llm, "volley_estimated_gain") >= 1
