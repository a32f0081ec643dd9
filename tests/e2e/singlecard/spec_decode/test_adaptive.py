"""Engines whose K changes, and whose drafter skips steps and catches up."""

import json

import pytest
from vllm import SamplingParams
from vllm.v1.core.sched.scheduler import Scheduler

from tests import heads
from tests.e2e import block_store, graphs, scripted
from tests.e2e.drafting import KINDS, MIXED_LAYERS, K, language_model, watch, wrong_drafts
from tests.e2e.engines import (
    ON_CPU,
    acceptance,
    by_source,
    counter,
    generate,
    generate_together,
    greedy,
    tiny_engine,
    tiny_prompts,
    tokens_of,
    volley,
)
from tests.kernels import builds
from vllm_volley.spec_decode.scheduling.planning.choice import Choice, Chooser
from vllm_volley.spec_decode.scheduling.planning.draft_kv import DraftKV
from vllm_volley.spec_decode.scheduling.planning.planner import Planner

pytestmark = pytest.mark.skipif(not ON_CPU, reason="they steer an engine that was forked")


@pytest.fixture
def steer(monkeypatch, tmp_path):
    return scripted.use(monkeypatch, tmp_path)


def adaptive(drafter, **options):
    return volley(drafter, K, adaptive=True, draft_weights="original", **options)


@pytest.mark.parametrize("kind", KINDS)
def test_a_changing_length_keeps_the_text_the_drafts_and_the_metrics(
    kind, steer, target, plain, tmp_path
):
    drafter, prompts = KINDS[kind](tmp_path, target), tiny_prompts()
    answers = tokens_of(generate(plain, prompts, greedy(40)))
    steer(0, 0, 0, 0, *scripted.VARIED)
    # So few blocks that some requests are preempted.
    arguments = {"speculative_config": adaptive(drafter.path), "num_gpu_blocks_override": 20}
    with tiny_engine(target, **arguments) as llm:
        results, steps = watch(llm, prompts, greedy(40), answers)
        name = "vllm:spec_decode_num_verified_tokens_per_pos"
        verified = [metric.value for metric in llm.get_metrics() if metric.name == name]
        # A source's drafts past K have no position.
        assert sum(verified) == counter(llm, "spec_decode_num_verified_tokens") or kind == "n-gram"
        assert counter(llm, "num_preemptions") > 0
    assert tokens_of(results) == answers
    if drafter.drafts:
        assert not wrong_drafts(drafter, steps)
    assert verified[0] > verified[1] > verified[2] > 0 or kind == "n-gram"


@pytest.mark.parametrize("tracks_blocks", [True, False])
def test_a_prefix_cached_without_draft_kv_is_caught_up_before_drafting(
    tracks_blocks, steer, target, monkeypatch
):
    """A model that drafts for itself is always right, if it has the text's KV."""
    if not tracks_blocks:
        monkeypatch.setattr(DraftKV, "check_prefix", lambda *_: None)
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


def test_the_target_verifies_only_the_drafts_that_are_worth_their_cost(steer, target, plain):
    """A model that drafts for itself is always right, greedy or not, if its KV is."""
    prompts = tiny_prompts([1, 9, 20, 130])
    sampled = SamplingParams(seed=0, max_tokens=40, ignore_eos=True)
    with tiny_engine(target, speculative_config=adaptive(target, copy_repeats=True)) as llm:
        steer(scripted.COSTLY)
        generate(llm, prompts, greedy(20))
        steps = counter(llm, "spec_decode_num_drafts")
        assert 0 < by_source(llm, "verified")["drafter"] <= steps
        steer(scripted.FREE, scripted.FREE, scripted.COSTED, 0, K)
        for params in (greedy(40), sampled, [sampled, greedy(40)] * 2):
            expected = tokens_of(generate(plain, prompts, params))
            assert tokens_of(generate(llm, prompts, params)) == expected
        assert by_source(llm, "accepted")["drafter"] == by_source(llm, "verified")["drafter"]
        num_verified = counter(llm, "spec_decode_num_verified_tokens")
        assert num_verified > 2 * counter(llm, "spec_decode_num_drafts")


@pytest.mark.timeout(60)
def test_a_trimmed_step_ends_though_no_request_has_room_for_a_draft(steer, target):
    steer(scripted.FREE)
    with tiny_engine(target, speculative_config=adaptive(target)) as llm:
        for length in range(245, 251):
            (answer,) = tokens_of(generate(llm, tiny_prompts([length]), greedy(20)))
            assert len(answer) == 256 - length


def test_guessing_repeats_saves_passes_and_changes_no_draft(steer, target, tmp_path):
    drafter, passes = KINDS["sequential"](tmp_path, target), {}
    steer(scripted.FREE)
    for guesses in (True, False):
        spec = adaptive(drafter.path, copy_repeats=guesses)
        with tiny_engine(target, speculative_config=spec) as llm:
            _, steps = watch(llm, tiny_prompts([200]), greedy(30))
        assert not wrong_drafts(drafter, steps)
        assert {len(drafts) for *_, each in steps for _, drafts in each} == {K}
        passes[guesses] = sum(count for count, *_ in steps[1:]) / len(steps[1:])
    assert passes[True] < passes[False] == K


@pytest.mark.parametrize(
    ("kind", "joins_passes", "replays"),
    [
        ("sequential", True, {2: 2, K: 2}),
        ("sequential", False, {2: 2, K: K}),
        ("pard", True, {2: 1, K: 1}),
        ("p-eagle", True, {2: 1, K: 1}),
    ],
)
def test_every_length_replays_graphs_under_async_scheduling(
    kind, joins_passes, replays, steer, target, plain, tmp_path, monkeypatch
):
    graphs.schedule_as_on_a_gpu(monkeypatch)
    drafter, prompts = KINDS[kind](tmp_path, target), tiny_prompts([3, 15, 40])
    answers = tokens_of(generate(plain, prompts, greedy(50)))
    steer(K, K, 0, 0, 0, 0, K, 2, 2, 1, 1, K, scripted.MIXED)
    with tiny_engine(target, speculative_config=adaptive(drafter.path)) as llm:
        llm.collective_rpc("imitate_a_gpu", args=(builds.emulated_cuda(), joins_passes))
        results, steps = watch(llm, prompts, greedy(50), answers)
        assert tokens_of(results) == answers
        assert not wrong_drafts(drafter, steps)
        steer(K, K, 0, 0, 0, 0, K, 2, 2, K)
        llm.collective_rpc("count_work_and_forbid_syncs")
        generate(llm, tiny_prompts([7, 7], seed=1), greedy(60))
        (work,) = llm.collective_rpc("counted_work")
    decoding = [step for step in work if not step["has_prompt"]]
    assert {(it["k"], it["full"]) for it in decoding if it["k"]} == set(replays.items())
    # P-EAGLE keeps its cache in step at K = 0, and the others catch up afterwards.
    keeping_up = [it for it in decoding if it["catches_up"] or (it["updates"] and not it["k"])]
    assert {step["piecewise"] for step in keeping_up} == {1}


@pytest.mark.parametrize("kind", ["sequential", "p-eagle"])
def test_blocks_from_a_kv_connector_hold_draft_kv(kind, steer, target, tmp_path):
    drafter, prompts = KINDS[kind](tmp_path, target), tiny_prompts([40, 60])
    settings = {"kv_transfer_config": block_store.CONFIG, "enable_prefix_caching": False}
    with tiny_engine(target, speculative_config=adaptive(drafter.path), **settings) as llm:
        steer(0)
        answers = [tokens_of(generate(llm, [it], greedy(12)))[0] for it in prompts]
        steer(K)
        for prompt, answer in zip(prompts, answers, strict=True):
            results, steps = watch(llm, [prompt], greedy(12))
            assert results[0].num_cached_tokens == block_store.NUM_TOKENS
            assert tokens_of(results) == [answer]
            assert not wrong_drafts(drafter, steps)


@pytest.mark.parametrize("kind", ["sequential", "pard"])
def test_a_request_that_arrives_on_a_decode_instance_is_padded_to_the_batchs_k(
    kind, steer, target, plain, tmp_path, monkeypatch
):
    """Its prompt comes from the connector, all but the last token."""
    graphs.schedule_as_on_a_gpu(monkeypatch)
    drafter, prompts = KINDS[kind](tmp_path, target), tiny_prompts([33, 33])
    answers = tokens_of(generate(plain, prompts, greedy(12)))
    settings = {"kv_transfer_config": block_store.CONFIG, "enable_prefix_caching": False}
    steer(2)
    with tiny_engine(target, speculative_config=adaptive(drafter.path), **settings) as llm:
        llm.collective_rpc("imitate_a_gpu", args=(builds.emulated_cuda(),))
        for prompt in prompts:  # The store needs each whole in one step, which two do not fit.
            generate(llm, [prompt], greedy(12))
        results, steps = watch(llm, prompts, greedy(12), answers)
        assert tokens_of(results) == answers
        assert not wrong_drafts(drafter, steps)
        llm.collective_rpc("count_work_and_forbid_syncs")
        generate(llm, prompts, greedy(12))
        (work,) = llm.collective_rpc("counted_work")
        (scored,) = generate(llm, [[5]], greedy(2, prompt_logprobs=0))
    assert {rows for step in work if step["has_prompt"] for rows in step["rows"]} == {3}
    assert scored.prompt_logprobs == [None]


def test_a_request_without_drafts_has_its_prompt_left_out_beside_one_with_them(steer, target):
    """A model that drafts for itself is always right, if it has the text's KV."""
    steer(K)
    prompts, off = tiny_prompts([9, 200]), greedy(4, extra_args={"volley": "off"})
    with tiny_engine(target, speculative_config=adaptive(target)) as llm:
        llm.collective_rpc("count_draft_rows")
        generate_together(llm, prompts, [greedy(30), off])
        assert llm.collective_rpc("counted_draft_rows")[0] < 120
        (result,) = generate(llm, prompts[1:], greedy(12))
        assert result.num_cached_tokens == 192
        assert acceptance(llm) == 1


def test_a_sliding_window_drafter_never_writes_to_blocks_that_it_gave_up(
    steer, target, plain, tmp_path
):
    """Catching up would reach back to blocks that now hold another request's KV."""
    drafter, prompts = language_model(tmp_path, **MIXED_LAYERS), tiny_prompts([30] * 6)
    answers = tokens_of(generate(plain, prompts, greedy(150)))
    steer(*[0] * 90, K, K, K)
    arguments = {"speculative_config": adaptive(drafter.path), "num_gpu_blocks_override": 90}
    with tiny_engine(target, **arguments) as llm:
        results, steps = watch(llm, prompts, greedy(150))
    assert tokens_of(results) == answers
    assert not wrong_drafts(drafter, steps)


def test_the_planner_is_told_what_is_missing_waiting_and_left(target, tmp_path, monkeypatch):
    log = tmp_path / "steps"

    def choose(chooser, batch, requests, missing):
        concurrency = len(batch.requests) + batch.num_joining
        row = concurrency, requests[0].length, int(missing[0]), chooser.tokens_left(requests[0])
        with log.open("a") as file:
            print(json.dumps([chooser.answer_length, *row]), file=file)
        return Choice(0 * missing)

    monkeypatch.setattr(Chooser, "choose", choose)
    arguments = {"max_num_batched_tokens": 32, "max_num_seqs": 4}
    with tiny_engine(target, speculative_config=adaptive(target), **arguments) as llm:
        generate_together(llm, tiny_prompts([100, 9, 9]), greedy(5))
        (aborted,) = llm.enqueue([{"prompt_token_ids": [1, 2, 3]}], greedy(250))
        llm.llm_engine.step()
        llm.llm_engine.abort_request([aborted], internal=True)
        generate(llm, tiny_prompts([20], seed=1), greedy(3))
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    assert rows[0][1:] == rows[1][1:] == [3, 100, 99, 5]
    assert [row[1:] for row in rows[-3:]] == [[1, 20, 19, 3], [1, 21, 20, 2], [1, 22, 21, 1]]
    # Three answers of 5 tokens have each moved it an eighth of the way, and the abort has not.
    assert rows[-1][0] == pytest.approx(5 + (rows[0][0] - 5) * (7 / 8) ** 3)


def test_the_real_planner_keeps_the_text_and_gives_up_on_a_useless_drafter(
    steer, target, plain, tmp_path, capfd
):
    """Its drafts are all token 0, which the requests do not allow."""
    steer(*[1] * 9, *[scripted.CLOCK] * 9999)  # Alone, it may give up before there is a warning.
    config, weights = heads.Mlp().checkpoint()
    weights |= {name: 0 * weight for name, weight in weights.items() if name.startswith("head")}
    spec = {"method": "volley", "model": heads.save(tmp_path, config, weights)}
    spec["speculator_options"] = {"copy_repeats": False}
    prompts, params = tiny_prompts([5] * 24), greedy(200, allowed_token_ids=list(range(1, 30)))
    answers = tokens_of(generate(plain, prompts, params))
    with (
        tiny_engine(target, speculative_config=spec) as older,
        tiny_engine(target, speculative_config=spec) as llm,
    ):
        generate(older, prompts[:1], greedy(2))  # A process's metrics belong to its newest engine.
        assert tokens_of(generate(llm, prompts, params)) == answers
        assert 0 < counter(llm, "spec_decode_num_drafts") < 24 * 200 / 2
        assert counter(llm, "spec_decode_num_accepted_tokens") == 0
    assert "".join(capfd.readouterr()).count("accepts almost none of the drafts") == 1


def test_the_metrics_give_the_planners_estimates_and_count_undrafted_requests_by_reason(
    steer, target, tmp_path, monkeypatch, capfd
):
    monkeypatch.setattr(Planner, "gain", 2.345)
    spec = adaptive(language_model(tmp_path, max_position_embeddings=50).path)
    with tiny_engine(target, speculative_config=spec) as llm:
        steer(3)
        generate(llm, tiny_prompts([9]), greedy(8))
        generate(llm, tiny_prompts([9]), greedy(1))
        generate(llm, tiny_prompts([9] * 2), greedy(8, extra_args={"volley": "off"}))
        generate(llm, tiny_prompts([60] * 3), greedy(8))
        assert counter(llm, "volley_num_drafts") == 3
        assert counter(llm, "volley_estimated_gain") == 2.345
        steer(0)
        generate(llm, tiny_prompts([9] * 4), greedy(8))
        name = "vllm:volley_undrafted_requests"
        counts = {it.labels["reason"]: it.value for it in llm.get_metrics() if it.name == name}
    assert counts == {"too_short": 1, "switched_off": 2, "past_context": 3, "not_worthwhile": 4}
    log = "".join(capfd.readouterr())
    assert "takes 50% of the KV cache. Drafting stops when a request reaches 50 tokens" in log


class PrintingScheduler(Scheduler):
    """As a user's or another platform's would be."""

    def schedule(self, *args, **kwargs):
        print("scheduled by", type(self).__name__, flush=True)
        return super().schedule(*args, **kwargs)


def test_volleys_scheduler_extends_the_one_that_the_user_chose(steer, target, plain, capfd):
    steer(*scripted.VARIED)
    prompts, spec = tiny_prompts([9, 70]), adaptive(target)
    with tiny_engine(target, speculative_config=spec, scheduler_cls=PrintingScheduler) as llm:
        texts = tokens_of(generate(llm, prompts, greedy(30)))
        assert acceptance(llm) == 1
    assert texts == tokens_of(generate(plain, prompts, greedy(30)))
    assert "scheduled by PrintingScheduler" in capfd.readouterr().out
