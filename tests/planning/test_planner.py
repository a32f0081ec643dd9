"""The planner's decisions, one at a time."""

import subprocess
import sys

import numpy as np
import pytest

from tests.planning.simulator import DEVICES, USELESS, Engine
from vllm_volley.spec_decode.scheduling.planning.choice import Choice
from vllm_volley.spec_decode.scheduling.planning.costs import DraftWork
from vllm_volley.spec_decode.scheduling.planning.draft_kv import DraftKV
from vllm_volley.spec_decode.scheduling.planning.planner import Planner
from vllm_volley.spec_decode.scheduling.planning.values import (
    Batch,
    DraftingDone,
    Prices,
    Request,
    Setup,
    StepRecord,
)

BLOCK = 16


def decoding(name, length=500, scored=0, **changes):
    return Request(name, length - 1, 1 + scored, scored, length, 1, 1000)._replace(**changes)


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


def warmed_up(name, load=1):
    engine = Engine(name, 0)
    engine.run(load, 250)
    return engine.planner


def test_it_imports_neither_vllm_nor_torch():
    code = f"import sys, {Planner.__module__}; print({{'vllm', 'torch'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("queues_work", "booked"), [(False, [4, 2, 0, 3, 1]), (True, [0, 4, 2, 0, 0])]
)
def test_drafting_is_booked_to_the_step_whose_time_holds_it(queues_work, booked):
    planner, seen = planner_with(4, 2, 0, 3, 1, queues_work=queues_work), []
    planner.chooser.costs.observe = lambda target, draft, seconds: seen.append(draft.num_drafts)
    for name in "aaaab":  # The last request comes after a pause, in which the drafting ended.
        planner.observe(StepRecord(plan(planner, decoding(name)), 1.0, {}))
    assert seen == booked


def test_switched_off_requests_get_no_drafts_and_are_not_priced_as_if_they_did():
    """On this CPU six rows cost no more than one, so three requests leave room for one's drafts."""
    planner = warmed_up("cpu, sequential")
    others = [decoding(name, switched_off=True) for name in "bc"]
    plan(planner, decoding("a"), *others, uses_drafts=False)
    beside_two_that_are_off = planner.current_k
    lengths = plan(planner, *map(decoding, "abc"), uses_drafts=False).lengths
    assert beside_two_that_are_off >= 3 > min(lengths.values())
    lengths = plan(planner, decoding("a"), *others, uses_drafts=False).lengths
    assert (lengths["b"], lengths["c"]) == (0, 0)


def test_in_lockstep_every_step_drafts_all_and_only_the_verified_lengths_vary():
    planner = planner_with(2, 0, drafts_in_lockstep=True, catches_up=False)
    off = decoding("off", switched_off=True)
    steps = plan(planner, decoding("a"), off), plan(planner, decoding("a")), plan(planner, off)
    assert [it.num_drafts for it in steps] == [4] * 3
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


@pytest.mark.parametrize("name", DEVICES)
def test_the_drafter_prefills_a_prompt_only_if_its_answer_can_repay_that(name):
    planner = warmed_up(name, 2)
    both = plan(planner, prompt("short", 8000, 2), prompt("long", 800), uses_drafts=False)
    assert (both.skips, both.skipped_prompts) == (False, {"short"})
    assert plan(planner, prompt("alone", 8000, 2), uses_drafts=False).skips


def lengths_when_behind(planner, requests, missing, is_drafting):
    """With more of a prompt to come, so that nothing is explored."""
    planner.chooser.best_k = int(is_drafting)
    batch = Batch(requests, 4, uses_drafts=False)
    return planner.chooser.choose(batch, requests, np.array(missing)).lengths.tolist()


def test_tokens_that_come_while_the_drafter_catches_up_do_not_repay_it():
    planner = warmed_up("cpu, sequential")

    def least_to_repay(num_generated):
        for left in range(1, 250):
            request = decoding("a", num_generated=num_generated, max_tokens=num_generated + left)
            if lengths_when_behind(planner, [request], [800], True) != [0]:
                return left
        return None

    assert least_to_repay(1) > least_to_repay(0) + 2


@pytest.mark.parametrize(
    ("name", "load", "far_has_left", "others_draft"),
    [
        ("cpu, sequential", 2, 500, True),
        ("cpu, sequential", 4, 500, False),
        ("cpu, sequential", 4, 3, True),
        ("gpu, sequential", 160, 500, True),
    ],
)
def test_a_cpu_leaves_a_request_behind_only_for_a_clear_gain(
    name, load, far_has_left, others_draft
):
    planner = warmed_up(name, load)
    far = decoding("far", num_generated=1, max_tokens=1 + far_has_left)
    requests = [*(decoding(str(it)) for it in range(1, load)), far]
    missing = [0] * (load - 1) + [10**6]
    for is_drafting in (True, False):
        *others, last = lengths_when_behind(planner, requests, missing, is_drafting)
        assert (any(others), last) == (others_draft, 0)


def test_a_slow_prompt_is_not_all_blamed_on_the_drafter():
    planner = warmed_up("cpu, sequential")
    target, draft = plan(planner, prompt("a", 700), uses_drafts=False).work
    seconds = DEVICES["cpu, sequential"].target(700, 700)
    for _ in range(12):
        planner.chooser.costs.observe(target, DraftWork(), seconds)
        planner.chooser.costs.observe(target, draft._replace(num_rows=700), 5 * seconds)
    assert not plan(planner, prompt("b", 700, 64), uses_drafts=False).skips


def test_a_block_is_marked_though_async_scheduling_overstates_where_a_step_begins():
    """Four drafts are in flight, from position 14. If they are rejected, 15 is computed next."""
    planner = planner_with(0, 0, 4)
    assert plan(planner, decoding("a", length=15, begin=19, scored=4)).skips
    plan(planner, decoding("a", length=16, begin=20))
    assert planner.draft_kv.incomplete_blocks == {0, 1}
    hit = prompt("b", 18, begin=16, num_rows=2)
    assert plan(planner, hit).catch_up == {"b": 0}


def test_a_prefix_that_is_skipped_in_this_same_step_is_caught_up():
    planner, hit = planner_with(4), prompt("b", 40, begin=32, num_rows=8)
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
        ({"has_kv_cache": False}, decoding("a"), True),
    ],
)
def test_a_drafter_that_cannot_catch_up_skips_only_what_nobody_will_need(setup, request_, skips):
    assert plan(planner_with(0, catches_up=False, **setup), request_).skips == skips


def test_a_long_backlog_is_caught_up_in_parts_and_only_then_gets_its_drafts():
    planner = planner_with(0)
    plan(planner, prompt("a", 100), uses_drafts=False)
    turns = iter([3, 0, 0])  # The choice holds until it has caught up.
    planner.chooser.choose = lambda _, __, missing: Choice(0 * missing + next(turns), allowance=40)
    first = plan(planner, decoding("a", 101))
    assert planner.draft_kv.incomplete_blocks == set(range(2, 7))
    steps = [first, *(plan(planner, decoding("a", length)) for length in (102, 103))]
    assert [(it.catch_up, it.catch_up_ends, it.lengths["a"], it.skips) for it in steps] == [
        ({"a": 0}, {"a": 40}, 0, False),
        ({"a": 40}, {"a": 80}, 0, False),
        ({"a": 80}, {}, 3, False),
    ]
    assert not planner.draft_kv.incomplete_blocks


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize("load", [1, 4])
def test_catching_up_pauses_a_stream_for_at_most_three_steps(name, load):
    for seed in range(3):
        engine = Engine(name, seed)
        engine.run(load, 500, [USELESS])
        engine.run(load, 900)
        assert 1 < engine.longest_pause <= 3


def trimming_engine(seed, row):
    engine = Engine("cpu, sequential", seed)
    engine.device = engine.device._replace(row=row, draft_row=0.001)
    engine.planner.chooser.setup = engine.planner.chooser.setup._replace(trims=True)
    return engine


def test_the_first_catching_up_is_as_short():
    for seed in range(3):
        engine = trimming_engine(seed, row=0.008)
        engine.run(16, 30)
        assert 1 < engine.longest_pause <= 3


def test_a_new_load_on_a_cpu_drafts_one_token_first_though_more_would_pay():
    for seed in range(3):
        engine = trimming_engine(seed, row=0.002)
        plans, observe = [], engine.planner.observe
        engine.planner.observe = lambda it, to=plans, then=observe: (to.append(it.plan), then(it))
        engine.run(16, 30)
        lengths = [it.num_drafts for it in plans if it.num_drafts]
        assert lengths[0] == 1 < max(lengths)


def test_prices_follow_the_devices_rows_and_passes():
    engine = Engine("cpu, sequential", 0)
    engine.run(1, 250)
    planner, device = engine.planner, engine.device
    planner.chooser.setup = planner.chooser.setup._replace(trims=True)
    step = plan(planner, decoding("a"))
    speed = planner.gain / device.read
    assert step.lengths == {"a": device.widths[-1]}
    assert step.prices.draft_pass == pytest.approx(
        speed * (device.draft_pass + device.draft_row), rel=0.5
    )
    assert step.prices.rows[0] < 0.1


def test_a_trimmed_draft_counts_as_rejected_where_it_ends_and_costs_the_passes_that_it_took():
    planner, verdicts, passes = planner_with(), [], []
    planner.chooser.choose = lambda _, __, missing: Choice(0 * missing + 4, prices=Prices([], 0))
    planner.chooser.rates.observe = verdicts.append
    planner.chooser.costs.observe = lambda _, draft, __: passes.append(draft.num_drafts)
    planner.observe(StepRecord(plan(planner, decoding("a")), 1, {}, DraftingDone(2, 5)))
    step = plan(planner, decoding("a", scored=2))
    planner.observe(StepRecord(step, 1, {"a": (2, 2)}, DraftingDone(1, 1)))
    assert (verdicts, passes) == ([{}, {"a": (4, 2)}], [2, 1])


def test_nothing_is_kept_of_requests_that_have_ended():
    engine = Engine("gpu, parallel", 0)
    engine.run(8, 600)
    planner, running = engine.planner, engine.running.keys()
    assert int(next(engine.ids)) > 16
    for kept in (planner.tally.reasons, planner.draft_kv.gaps, planner.chooser.rates.own):
        assert kept.keys() <= running
