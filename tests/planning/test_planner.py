"""The planner's decisions, one at a time."""

import subprocess
import sys

import numpy as np
import pytest

from tests.conftest import LONG
from tests.planning.simulator import DEVICES, USELESS, Engine
from vllm_volley.spec_decode.scheduling.planning.choice import Choice, Chooser
from vllm_volley.spec_decode.scheduling.planning.costs import CostModel
from vllm_volley.spec_decode.scheduling.planning.draft_kv import DraftKV
from vllm_volley.spec_decode.scheduling.planning.planner import Planner
from vllm_volley.spec_decode.scheduling.planning.rates import AcceptanceRates
from vllm_volley.spec_decode.scheduling.planning.values import (
    Batch,
    Request,
    Setup,
    StepRecord,
    Verdict,
)
from vllm_volley.spec_decode.values import (
    DraftCost,
    Drafts,
    DraftWork,
    MarginalCosts,
    Needs,
    TargetWork,
)
from vllm_volley.spec_decode.worker.trimming import Draft, Trimmer, bin_of

WITH_KV = [name for name, device in DEVICES.items() if device.needs.kv_cache]
BLOCK = 16


def decoding(name, length=500, verified=0, **changes):
    return Request(name, length - 1, 1 + verified, verified, length, 1, 1000)._replace(**changes)


def prompt(name, length, max_tokens=1000, **changes):
    return Request(name, 0, length, 0, length, 0, max_tokens, is_new=True)._replace(**changes)


def planner_with(*lengths, **setup):
    """Its K is each of `lengths` in turn, and every request has the blocks 0, 1, 2 and so on."""
    planner = Planner(
        Setup(range(5), **setup), DraftKV([BLOCK], lambda _, __, part: range(99)[part])
    )
    turns = iter(lengths)
    planner.chooser.choose = lambda batch, requests, missing: Choice(0 * missing + next(turns))
    return planner


def plan(planner, *requests, **batch):
    return planner.plan(Batch(requests, 4, **batch))


def warmed_up(name, concurrency=1):
    engine = Engine(name, 0)
    engine.run(concurrency, 250)
    return engine.planner


def test_it_imports_neither_vllm_nor_torch():
    code = f"import sys, {Planner.__module__}; print({{'vllm', 'torch'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("is_queued", "booked"), [(False, [4, 2, 0, 3, 1]), (True, [0, 4, 2, 0, 0])]
)
def test_drafting_is_booked_to_the_step_whose_time_holds_it(is_queued, booked):
    planner, seen = planner_with(4, 2, 0, 3, 1), []
    planner.chooser.costs.observe = lambda _, draft, __: seen.append(draft.cost.num_passes)
    for name in "aaaab":  # The last request comes after a pause, in which the drafting ended.
        step = plan(planner, decoding(name))
        drafts = Drafts(None, step.lengths, DraftCost(step.num_drafts))
        planner.observe(StepRecord(step, 1.0, {}, drafts, is_queued))
    assert seen == booked


def test_switched_off_requests_get_no_drafts_and_are_not_forecast_as_if_they_did():
    planner = warmed_up("gpu, sequential", 4)
    others = [decoding(name, switched_off=True) for name in "bcd"]
    plan(planner, *map(decoding, "abcd"), uses_drafts=False)
    gain_for_all = planner.gain
    lengths = plan(planner, decoding("a"), *others, uses_drafts=False).lengths
    assert planner.gain < 1.2 < 1.5 < gain_for_all
    assert [lengths[name] for name in "bcd"] == [0] * 3


def test_in_lockstep_every_step_drafts_all_and_only_the_verified_lengths_vary():
    planner = planner_with(2, 0, drafts_in_lockstep=True, catches_up=False, shares_blocks=False)
    off = decoding("off", switched_off=True)
    steps = plan(planner, decoding("a"), off), plan(planner, decoding("a")), plan(planner, off)
    assert [(it.num_drafts, it.skips) for it in steps] == [(4, False)] * 3
    assert [it.lengths for it in steps] == [{"a": 2, "off": 0}, {"a": 0}, {"off": 0}]


def test_answers_are_expected_to_be_like_recent_ones_that_were_not_aborted():
    planner = planner_with()
    for _ in range(100):
        planner.finish("a", 3)
        planner.finish("b", None)
    left = planner.chooser.tokens_left
    assert left(prompt("a", 9)) == pytest.approx(3, abs=0.1)
    assert left(decoding("a", num_generated=50)) == 50
    assert left(decoding("a", num_generated=50, max_tokens=60)) == 10


@pytest.mark.parametrize("name", WITH_KV)
def test_the_drafter_prefills_a_prompt_only_if_its_answer_can_repay_that(name):
    planner = warmed_up(name, 2)
    both = plan(planner, prompt("short", 8000, 2), prompt("long", 800), uses_drafts=False)
    assert (both.skips, both.skipped_prompts) == (False, {"short"})
    assert plan(planner, prompt("alone", 8000, 2), uses_drafts=False).skips


def lengths_when_behind(planner, requests, missing):
    """With more of a prompt to come, so that nothing is explored."""
    batch = Batch(requests, 4, uses_drafts=False)
    return planner.chooser.choose(batch, requests, np.array(missing)).lengths.tolist()


def test_tokens_that_come_while_the_drafter_catches_up_do_not_repay_it():
    planner = warmed_up("cpu, sequential")

    def least_to_repay(num_generated):
        for left in range(1, 250):
            request = decoding("a", num_generated=num_generated, max_tokens=num_generated + left)
            if lengths_when_behind(planner, [request], [800]) != [0]:
                return left
        return None

    assert least_to_repay(1) > least_to_repay(0) + 2


@pytest.mark.parametrize("name", WITH_KV)
def test_a_request_that_is_too_far_behind_is_left_out_and_the_others_draft(name):
    requests = [decoding("near"), decoding("far", max_tokens=500)]
    near, far = lengths_when_behind(warmed_up(name, 2), requests, [0, 10**6])
    assert near > far == 0


def test_a_slow_prompt_is_not_all_blamed_on_the_drafter():
    planner = warmed_up("cpu, sequential")
    target, draft = plan(planner, prompt("a", 700), uses_drafts=False).work
    seconds = DEVICES["cpu, sequential"].target(700, 700)
    for _ in range(12):
        for work in (DraftWork(), draft._replace(num_tokens=700)):
            planner.chooser.costs.observe(target, work, 3 * seconds)
    assert not plan(planner, prompt("b", 700, 64), uses_drafts=False).skips


def test_a_stall_is_not_believed_and_a_step_that_stays_slow_is():
    costs, step = CostModel(), (TargetWork(1, 100, 1, 0), DraftWork())
    wide = TargetWork(1, 100, 9, 8), DraftWork(DraftCost(1, 8), 1)
    for work, seconds in [(step, 1)] * 9 + [(wide, 50), (wide, 1.2)]:
        costs.observe(*work, seconds)
    assert costs.seconds(*wide)[0] == pytest.approx(1.2, rel=0.1)
    for _ in range(60):
        costs.observe(*wide, 5)
    assert costs.seconds(*wide)[0] == pytest.approx(5, rel=0.25)


@pytest.mark.parametrize("seed", range(5))
def test_forecasts_stay_positive_and_finite_whatever_the_clock_says(seed):
    rng, costs = np.random.default_rng(seed), CostModel()
    for turn in range(400):
        n, k, prompt_tokens = (int(rng.choice(it)) for it in ([1, 3, 1024], [0, 15], [0, 0, 10**5]))
        target = TargetWork(n, 10 ** rng.uniform(0, 6), n * (1 + k) + prompt_tokens, n * k)
        work = target, DraftWork(DraftCost(k, n * k), prompt_tokens)
        # A clock that stands still, then one with no noise at all, and then any time.
        costs.observe(*work, 0 if turn < seed else 0.01 if turn < 200 else 10 ** rng.uniform(-6, 3))
        seconds, error = costs.seconds(*work)
        assert 0 < seconds < np.inf > error


def test_a_block_is_marked_though_async_scheduling_overstates_where_a_step_begins():
    """Four drafts are in flight, from position 14. If they are rejected, 15 is computed next."""
    planner = planner_with(0, 0, 4)
    assert plan(planner, decoding("a", length=15, begin=19, verified=4)).skips
    plan(planner, decoding("a", length=16, begin=20))
    assert planner.draft_kv.incomplete_blocks == {0, 1}
    hit = prompt("b", 18, begin=16, num_tokens=2)
    assert plan(planner, hit).catch_up == {"b": 0}


def test_a_prefix_that_is_skipped_in_this_same_step_is_caught_up():
    planner, hit = planner_with(4), prompt("b", 40, begin=32, num_tokens=8)
    step = plan(planner, prompt("a", 40, switched_off=True), hit)
    assert (step.skipped_prompts, step.catch_up) == ({"a"}, {"b": 0})


@pytest.mark.parametrize(
    ("setup", "request_", "skips"),
    [
        ({}, decoding("a"), False),
        ({}, decoding("a", switched_off=True), False),  # Others may hit its blocks.
        ({"shares_blocks": False}, decoding("a"), False),
        ({"shares_blocks": False}, decoding("a", switched_off=True), True),
        ({"context_len": 400}, decoding("a"), True),
        ({"needs": Needs(kv_cache=False)}, decoding("a"), True),
    ],
)
def test_a_drafter_that_cannot_catch_up_skips_only_what_nobody_will_need(setup, request_, skips):
    assert plan(planner_with(0, catches_up=False, **setup), request_).skips == skips


def test_a_long_backlog_is_caught_up_in_parts_and_only_then_gets_its_drafts():
    planner = planner_with(0)
    plan(planner, prompt("a", 100), uses_drafts=False)
    planner.chooser.choose = lambda _, __, missing: Choice(0 * missing + 3, allowance=40)
    first = plan(planner, decoding("a", 101))
    assert planner.draft_kv.incomplete_blocks == set(range(2, 7))
    steps = [first, *(plan(planner, decoding("a", length)) for length in (102, 103))]
    assert [(it.catch_up, it.catch_up_ends, it.lengths["a"], it.skips) for it in steps] == [
        ({"a": 0}, {"a": 40}, 0, False),
        ({"a": 40}, {"a": 80}, 0, False),
        ({"a": 80}, {}, 3, False),
    ]
    assert not planner.draft_kv.incomplete_blocks


@pytest.mark.parametrize("name", WITH_KV)
@pytest.mark.parametrize("concurrency", [1, 4])
def test_catching_up_pauses_a_stream_for_at_most_three_steps(name, concurrency):
    for seed in range(3 if LONG else 1):
        engine = Engine(name, seed)
        engine.run(concurrency, 500, [USELESS])
        engine.run(concurrency, 900)
        assert 1 < engine.longest_pause <= 3


@pytest.mark.parametrize("name", WITH_KV)
def test_the_first_catching_up_is_as_short(name):
    for seed in range(3):
        engine = Engine(name, seed)
        engine.run(4, 30)
        assert 1 < engine.longest_pause <= 3


def test_marginal_costs_follow_the_devices_tokens_and_passes():
    engine = Engine("cpu, sequential", 0, jitter=0.04)
    engine.run(1, 250)
    planner, device = engine.planner, engine.device
    step = plan(planner, decoding("a"))
    speed = planner.gain / device.read
    assert step.lengths == {"a": device.k_values[-1]}
    assert step.costs.draft_pass == pytest.approx(speed * device.draft_pass, rel=0.5)
    assert step.costs.verification[0] < 0.1
    assert step.costs.verification[10] == pytest.approx(speed * device.token, rel=0.3)


def test_a_trimmed_draft_is_told_from_one_that_ran_to_its_length():
    planner, verdicts = planner_with(4, 4, 4, 4), []
    planner.chooser.rates.observe = verdicts.append
    last = 0
    for length in (2, 0, 4, 4):
        step = plan(planner, decoding("a", verified=last))
        drafts = Drafts(None, {"a": length}, DraftCost())
        planner.observe(StepRecord(step, 1, {"a": (last, last)} if last else {}, drafts))
        last = length
    assert verdicts[1:] == [{"a": Verdict(*it)} for it in [(2, 2, True), (0, 0, True), (4, 4)]]


def test_a_drafter_that_is_sure_and_wrong_is_soon_not_believed():
    trimmer, sure = Trimmer(), bin_of(1.0, False)

    def length():
        trimmer.begin(MarginalCosts([0.2] * 9, 0))
        draft = Draft(8)
        while draft.room:
            trimmer.extend(draft, 7, sure)
        return draft.length

    assert length() == 8
    for turn in range(100):
        trimmer.learn(Draft(0, [7], [sure]), [7 if turn % 4 == 0 else 0])
    assert length() == 1
    assert trimmer.chances[bin_of(1.0, True)] > 0.9
    assert bin_of(float("nan"), False) == 0


def test_nothing_is_kept_of_requests_that_have_ended():
    engine = Engine("gpu, parallel", 0)
    engine.run(8, 600)
    planner, running = engine.planner, engine.running.keys()
    assert int(next(engine.ids)) > 16
    for kept in (planner.tally.reasons, planner.draft_kv.gaps, planner.chooser.rates.own):
        assert kept.keys() <= running


def test_a_new_request_starts_from_the_acceptance_of_its_adapter():
    rates, suits = AcceptanceRates(2), {"": 2, "close": 2, "far": 0}
    for number in range(30):
        names = {f"{adapter}-{number}": adapter for adapter in suits}
        rates.adapters |= {name: adapter for name, adapter in names.items() if adapter}
        rates.observe({name: Verdict(2, suits[adapter]) for name, adapter in names.items()})
        for name in names:
            rates.forget(name)
    rates.adapters |= {"a": "close", "b": "far", "c": "new"}
    close, far, new, base = rates.chances(["a", "b", "c", "d"], 0)[0][:, 0]
    assert far < 0.1 < 0.5 < new < 0.8 < 0.9 < min(close, base)


def test_the_drafter_reads_a_long_prompt_after_its_first_token_and_all_at_once():
    planner = planner_with(puts_off_prompts=True)
    planner.chooser.choose = lambda batch, requests, missing: Choice(0 * missing + 3, allowance=5)
    chunk = plan(planner, prompt("long", 900, num_tokens=600))
    assert not chunk.skips
    end = prompt("long", 900, begin=600, num_tokens=300, is_new=False)
    first = plan(planner, end, prompt("short", 20))
    assert (first.lengths, first.skipped_prompts) == ({"long": 0, "short": 3}, {"long"})
    second = plan(planner, decoding("long", 901))
    assert (second.lengths, second.catch_up) == ({"long": 3}, {"long": 600})
    assert not planner.chooser.put_off


def test_a_batch_with_no_use_for_drafts_is_seldom_forecast_and_a_newcomer_at_once():
    chooser, forecasts = Chooser(Setup(range(5))), []
    chooser._choose_afresh = lambda _, it, missing: forecasts.append(len(it)) or Choice(missing)
    for names in ["a"] * 75 + ["ab"]:
        requests = list(map(decoding, names))
        chooser.choose(Batch(requests, 4), requests, np.zeros(len(names), int))
    assert forecasts == [1] * 17 + [2]
