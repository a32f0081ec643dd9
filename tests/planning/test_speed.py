"""How fast the planner runs simulated devices, against the best fixed K."""

import numpy as np
import pytest

from tests.conftest import LONG
from tests.planning.simulator import ANSWERS, DEVICES, GOOD, USELESS, Engine

pytestmark = pytest.mark.parametrize("name", DEVICES)
SEEDS = range(20 if LONG else 6)
LOADS = (1, 4, 16, 32, 64, 128, 256)


def against_the_best(ratios):
    return min(ratios.values())


@pytest.mark.parametrize("load", LOADS)
def test_from_a_cold_start_it_is_within_5_percent_of_the_best_fixed_k(name, load):
    assert min(against_the_best(Engine(name, seed).run(load, 400)) for seed in SEEDS) > 0.95


@pytest.mark.parametrize("load", [1, 16])
def test_a_useless_drafter_costs_under_3_percent(name, load):
    assert min(Engine(name, seed).run(load, 1000, [USELESS])[0] for seed in SEEDS) > 0.97


def test_with_half_the_requests_predictable_a_k_for_each_beats_any_single_k(name):
    """Under a load at which drafting pays, and a K for all makes the target bound by its rows."""
    load = {"gpu": 96, "npu": 64, "cpu": 4}[name[:3]]
    ratios = [
        against_the_best(Engine(name, seed).run(load, 400, [GOOD, USELESS])) for seed in SEEDS
    ]
    assert min(ratios) > 1


@pytest.mark.parametrize("seed", range(3))
def test_it_follows_the_load_up_and_down(name, seed):
    engine = Engine(name, seed)
    for load in (*LOADS, 64, 1):
        assert against_the_best(engine.run(load, 300)) > 0.95, load


@pytest.mark.parametrize("load", [1, 16])
def test_a_skipped_drafter_comes_back_when_the_text_is_predictable_again(name, load):
    for seed in range(3):
        engine = Engine(name, seed)
        engine.run(load, 700, [USELESS])
        before = engine.num_draft_steps
        engine.run(load, 300, [USELESS])
        assert engine.num_draft_steps - before < 45
        engine.run(load, ANSWERS[1])  # An answer under way may be too far ahead to catch up on.
        assert against_the_best(engine.run(load, 200)) > 0.95


def test_the_estimated_gain_is_near_the_true_one(name):
    for seed in range(3):
        engine, gains = Engine(name, seed), []
        engine.run(4, 300)
        for _ in range(10):
            ratios = engine.run(4, 10)
            gains.append(engine.planner.gain / (ratios[0] / against_the_best(ratios)))
        assert np.mean(gains) == pytest.approx(1, abs=0.15)
