"""The choice of K, on simulated devices."""

import random

import numpy as np
import pytest

from vllm_volley.spec_decode.costs import Step
from vllm_volley.spec_decode.policy import Load, Policy

CONTEXT = 500
LOADS = (1, 4, 16, 32, 64, 128, 256)
GRAPHS, EVERY = [0, 2, 4, 8], list(range(6))


def device(read, row, draft_pass, draft_row, parallel):
    """A step's seconds: the target reads its weights or computes its rows, whichever is slower."""

    def seconds(step):
        passes = 1 if parallel else max(step.num_drafts, 1)
        draft_rows = step.num_read + step.num_reqs * step.num_drafts
        drafting = passes * draft_pass + draft_rows * draft_row if step.num_read else 0
        attention = step.num_reqs * step.context * read * 1e-5
        return max(read, step.num_rows * row) + attention + drafting

    return seconds


DEVICES = {
    "gpu, parallel": (device(6e-3, 3e-5, 1.2e-3, 4e-6, True), GRAPHS),
    "gpu, sequential": (device(6e-3, 3e-5, 0.8e-3, 2e-6, False), GRAPHS),
    "npu, parallel": (device(15e-3, 9e-5, 5e-3, 1e-5, True), GRAPHS),
    "cpu, sequential": (device(0.16, 0.026, 8e-3, 1.5e-3, False), EVERY),
}
GOOD, RANDOM = [0.8, 0.72, 0.7, 0.7, 0.7, 0.7, 0.7, 0.7], [0.0] * 8


class Engine:
    def __init__(self, name):
        self.seconds, lengths = DEVICES[name]
        self.policy, self.rng = Policy(lengths), random.Random(0)
        self.scored, self.unread, self.num_runs = 0, 0, 0

    def speed(self, num_reqs, rates, num_steps):
        """Expected tokens a second. The policy sees sampled acceptance and noisy times."""
        tokens = total = 0
        for _ in range(num_steps):
            # Requests end, and take their backlog with them.
            self.unread = min(self.unread, num_reqs * CONTEXT)
            choice = self.policy.choose(Load(num_reqs, CONTEXT, self.unread, CONTEXT), True)
            rows, runs = num_reqs * (1 + self.scored), self.scored or not choice.rests
            read = rows + self.unread if runs else 0
            step = Step(num_reqs, rows, rows - num_reqs, CONTEXT, choice.num_drafts, read)
            self.unread = 0 if runs else self.unread + rows
            self.num_runs += bool(runs)

            reached, accepted = np.zeros((2, self.policy.lengths[-1]))
            for position in range(self.scored):
                reached[position] = accepted[position - 1] if position else num_reqs
                accepted[position] = sum(
                    self.rng.random() < rates[position] for _ in range(int(reached[position]))
                )
            self.policy.acceptance.observe(reached, accepted)
            stall = 10 if self.rng.random() < 0.005 else 1
            self.policy.observe(step, self.seconds(step) * self.rng.gauss(1, 0.04) * stall)
            tokens += num_reqs * (1 + np.cumprod(rates[: self.scored]).sum())
            total += self.seconds(step)
            self.scored = choice.num_drafts
        return tokens / total

    def fixed_speed(self, num_reqs, rates, k):
        tokens = num_reqs * (1 + np.cumprod(rates[:k]).sum())
        return tokens / self.seconds(Step.steady(num_reqs, CONTEXT, k))

    def best_speed(self, num_reqs, rates):
        return max(self.fixed_speed(num_reqs, rates, k) for k in self.policy.lengths)


@pytest.mark.parametrize("name", DEVICES)
def test_from_a_cold_start_it_is_within_5_percent_of_the_best_length(name):
    for load in LOADS:
        engine = Engine(name)
        assert engine.speed(load, GOOD, 400) > 0.95 * engine.best_speed(load, GOOD), load


@pytest.mark.parametrize("name", DEVICES)
def test_it_follows_the_load_up_and_down(name):
    engine = Engine(name)
    # After resting at 256, catching up with 64 requests alone takes the time of 12 steps.
    for load, num_steps in (*((load, 300) for load in LOADS), (64, 600), (1, 300)):
        assert engine.speed(load, GOOD, num_steps) > 0.95 * engine.best_speed(load, GOOD), load


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize("load", [1, 16])
def test_a_useless_drafter_rests_until_the_text_is_predictable_again(name, load):
    engine = Engine(name)
    assert engine.speed(load, RANDOM, 1000) > 0.97 * engine.fixed_speed(load, RANDOM, 0)
    before = engine.num_runs
    engine.speed(load, RANDOM, 300)
    assert engine.num_runs - before < 45
    engine.speed(load, GOOD, 700)
    assert engine.speed(load, GOOD, 200) > 0.95 * engine.best_speed(load, GOOD)


@pytest.mark.parametrize("name", DEVICES)
def test_the_estimated_gain_is_near_the_true_one(name):
    engine = Engine(name)
    engine.speed(4, GOOD, 400)
    gain = engine.best_speed(4, GOOD) / engine.fixed_speed(4, GOOD, 0)
    assert engine.policy.last.gain == pytest.approx(gain, rel=0.2)


def prompt_step(num_tokens):
    return Step(1, num_tokens, 0, CONTEXT, 5, num_tokens)


@pytest.mark.parametrize("name", DEVICES)
def test_the_drafter_reads_a_prompt_only_if_the_answer_can_repay_it(name):
    engine = Engine(name)
    engine.speed(1, GOOD, 200)
    engine.policy.observe(prompt_step(2000), engine.seconds(prompt_step(2000)))
    assert engine.policy.choose(Load(1, CONTEXT, 8000, 1), False).rests
    assert engine.policy.choose(Load(1, CONTEXT, 8000, 1000), False).num_drafts
    assert engine.policy.choose(Load(1, CONTEXT, 0, 1), False).num_drafts


def test_a_slow_prompt_is_not_all_blamed_on_the_drafter():
    engine = Engine("cpu, sequential")
    engine.speed(1, GOOD, 200)
    unread = prompt_step(700)._replace(num_drafts=0, num_read=0)
    for _ in range(12):
        engine.policy.observe(unread, engine.seconds(unread))
        engine.policy.observe(prompt_step(700), 5 * engine.seconds(prompt_step(700)))
    assert engine.policy.choose(Load(1, CONTEXT, 700, 64), False).num_drafts


def test_answers_are_expected_to_be_like_recent_ones():
    policy = Policy(EVERY)
    for _ in range(100):
        policy.observe_answer(3)
    assert policy.tokens_left(0, 1000) == pytest.approx(3, abs=0.1)
    assert policy.tokens_left(50, 1000) == 50
    assert policy.tokens_left(50, 60) == 10
