"""How fast the planner runs simulated devices, against the best fixed K."""

import numpy as np
import pytest

from tests.conftest import LONG
from tests.planning.simulator import ANSWERS, CERTAIN, DEVICES, GOOD, USELESS, Engine

pytestmark = pytest.mark.parametrize("name", DEVICES)
SEEDS = range(20 if LONG else 2)
# For the slow tests.
FEW_SEEDS = range(3 if LONG else 1)
# A jitter with a standard deviation of 4%, for the claims that need a steady clock.
STEADY = 0.07
# Where some seeds fall short of 0.95. docs/reference/performance.md has the figures and the causes.
SHORT = {("npu, parallel", 128): 0.93, ("cpu, copying", 1): 0.92}
CONCURRENCIES = (1, 4, 16, 32, 64, 128, 256)


def against_the_best(ratios):
    return min(ratios.values())


@pytest.mark.parametrize("concurrency", CONCURRENCIES)
def test_from_a_cold_start_it_is_within_5_percent_of_the_best_fixed_k(name, concurrency):
    """Within 400 steps, or 1,000 on a seed whose first timings mislead."""
    threshold = SHORT.get((name, concurrency), 0.95)
    for seed in SEEDS:
        ratios = (Engine(name, seed).run(concurrency, steps) for steps in (400, 1000))
        assert any(against_the_best(it) > threshold for it in ratios), seed


@pytest.mark.parametrize("concurrency", [1, 16])
def test_a_useless_drafter_costs_under_3_percent(name, concurrency):
    assert min(Engine(name, seed).run(concurrency, 1000, [USELESS])[0] for seed in SEEDS) > 0.97


def test_with_half_the_requests_predictable_a_k_for_each_beats_any_single_k(name):
    """At a concurrency where drafting pays, and a K for all makes verification compute-bound."""
    concurrency = {"gpu": 96, "npu": 64, "cpu": 4}[name[:3]]
    ratios = [
        against_the_best(Engine(name, seed, STEADY).run(concurrency, 400, [GOOD, USELESS]))
        for seed in SEEDS
    ]
    assert min(ratios) > 1


@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_it_follows_the_concurrency_up_and_down(name, seed):
    engine = Engine(name, seed)
    for concurrency in (*CONCURRENCIES, 64, 1):
        assert against_the_best(engine.run(concurrency, 300)) > 0.95, concurrency


@pytest.mark.parametrize("concurrency", [1, 16])
def test_a_skipped_drafter_comes_back_when_the_text_is_predictable_again(name, concurrency):
    for seed in FEW_SEEDS:
        engine = Engine(name, seed)
        engine.run(concurrency, 700, [USELESS])
        before = engine.num_draft_steps
        engine.run(concurrency, 300, [USELESS])
        if engine.device.needs.kv_cache:  # Looking for a repeat costs next to nothing.
            assert engine.num_draft_steps - before < 45
        engine.run(
            concurrency, ANSWERS[1]
        )  # An answer under way may be too far ahead to catch up on.
        assert against_the_best(engine.run(concurrency, 200)) > 0.95


def test_text_that_is_always_accepted_reaches_the_ceiling_within_10_steps(name):
    for seed in SEEDS:
        engine = Engine(name, seed)
        engine.run(1, 10, [CERTAIN])
        assert engine.longest_draft == engine.device.k_values[-1]


def test_the_estimated_gain_is_near_the_true_one(name):
    for seed in range(3):
        engine, gains = Engine(name, seed, STEADY), []
        engine.run(4, 300)
        for _ in range(10):
            ratios = engine.run(4, 10)
            gains.append(engine.planner.gain / (ratios[0] / against_the_best(ratios)))
        assert np.mean(gains) == pytest.approx(1, abs=0.15)
