"""Chooses K: the length that should give the most tokens a second. It knows no device."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .costs import CostModel, Step

# The share of time that trying other lengths may lose, once the first steps are over.
TRIAL_SHARE = 0.01
# How much better drafting must look than plain decoding before it starts again.
MARGIN = 1.02
# Acceptance is averaged over about this many drafts.
MEMORY = 64
# The drafter is taken to read between so many tokens in the time that the target takes for one.
# The cost model cannot tell the two apart while both read every prompt.
SLOWEST_READER, FASTEST_READER = 8, 30


class Acceptance:
    """How often each draft is accepted, given that those before it were."""

    def __init__(self, num_drafts: int) -> None:
        self.rates, self.weights = np.full(num_drafts, 0.7), np.full(num_drafts, 2.0)

    def observe(self, reached: np.ndarray, accepted: np.ndarray) -> None:
        """Both count requests, by position.

        A rate that goes unmeasured drifts towards the one before it, and becomes easy to overturn.
        """
        self.rates += (accepted - reached * self.rates) / (self.weights + reached)
        self.rates[1:] -= 0.02 * np.diff(self.rates) * (reached[1:] == 0)
        faded = np.maximum(0.97 * self.weights, 2)
        self.weights = np.where(reached, np.minimum(self.weights + reached, MEMORY), faded)

    def tokens_a_step(self) -> np.ndarray:
        """For each K from 0."""
        return np.append(1, self.rates.cumprod()).cumsum()


class Load(NamedTuple):
    num_reqs: int
    # The mean length of the requests.
    context: float
    # The tokens that the drafter must read before it drafts: prompts, and what it missed at rest.
    num_unread: int
    # The mean number of tokens that the requests are expected to generate from now on.
    num_left: float


class Choice(NamedTuple):
    num_drafts: int
    # Whether the drafter need not even read along.
    rests: bool
    # The best length, from which a trial differs for a step or two.
    best: int
    # Its speed over plain decoding's.
    gain: float


class Policy:
    def __init__(self, lengths: Sequence[int]) -> None:
        """lengths: those to choose from, ascending from 0."""
        self.lengths = lengths
        self.costs, self.acceptance = CostModel(), Acceptance(lengths[-1])
        self.last = Choice(lengths[-1], False, lengths[-1], 1.0)
        # The seconds that trials may still lose.
        self.credit, self.num_steps = 0.0, 0
        self.loads_tried: set[int] = set()
        self.turns = itertools.cycle((0, 1, -1))
        self.turn, self.tries_resting = next(self.turns), False
        self.answer_length = 256.0

    def observe_answer(self, num_tokens: int) -> None:
        self.answer_length += (num_tokens - self.answer_length) / 8

    def tokens_left(self, num_generated: int, max_tokens: int) -> float:
        """An answer that outgrows the usual length is expected to go on for as long again."""
        return min(max_tokens - num_generated, max(self.answer_length, num_generated))

    def observe(self, step: Step, seconds: float) -> None:
        self.costs.observe(step, seconds)
        self.num_steps += 1
        share = max(TRIAL_SHARE, 1 / (4 + self.num_steps))
        self.credit += share * min(seconds, self.costs.seconds(step))

    def choose(self, load: Load, may_try: bool) -> Choice:
        if not self.costs.kinds:
            return self.last
        num_reqs, context, num_unread, num_left = load
        steps = [Step.steady(num_reqs, context, k) for k in self.lengths]
        seconds = np.array([self.costs.seconds(step) for step in steps])
        speeds = self.acceptance.tokens_a_step()[self.lengths] / seconds
        drafting = 1 + int(speeds[1:].argmax())
        reading, most = self._reading(steps[drafting], num_unread) if num_unread else (0.0, 0.0)
        # Reading must pay for itself before these requests end.
        net_speed = 1 / (1 / speeds[drafting] + min(reading, most) / max(num_left, 1))
        best = drafting if net_speed > speeds[0] * (1 if self.last.best else MARGIN) else 0

        chosen, rests = best, not best
        if may_try and self.tries_resting:
            chosen, rests, self.tries_resting = 0, True, False
        elif may_try:
            # One length alone cannot tell the cost of a request from that of a row.
            is_due = bool(best) and num_reqs.bit_length() not in self.loads_tried
            trial = 0 if is_due else self._trial(best, drafting)
            loss = self._loss(steps[trial], speeds[best], seconds[best], 0.0 if best else reading)
            if loss == np.inf:
                self.turn = next(self.turns)
            elif is_due or self.credit >= loss:
                self.loads_tried.add(num_reqs.bit_length())
                # What was saved up under another load must not pay for a run of trials now.
                self.credit = min(max(self.credit - loss, 0), loss)
                chosen, rests, self.turn = trial, False, next(self.turns)
                # This step still scores drafts. Only the next can show what plain decoding costs.
                self.tries_resting = not trial
        gain = float(speeds[best] / speeds[0])
        self.last = Choice(self.lengths[chosen], rests, self.lengths[best], gain)
        return self.last

    def _loss(self, trial: Step, best_speed: float, best_seconds: float, reading: float) -> float:
        """The seconds that a trial should lose, or infinity if it is not worth making."""
        k, seconds = trial.num_drafts, self.costs.seconds(trial)
        loss = seconds - self.acceptance.tokens_a_step()[k] / best_speed
        # Bounded, so that a length that is wrongly thought slow still gets its turn.
        loss = best_seconds * np.clip(loss / best_seconds, 0.1, 0.5 if self.last.best else 2)
        if not k:
            return 2 * loss
        # No long pause to catch up, where even perfect drafts would not pay.
        if loss + reading > 4 * best_seconds and (k + 1) / seconds < best_speed * MARGIN:
            return np.inf
        return loss + reading

    def _reading(self, step: Step, num_unread: int) -> tuple[float, float]:
        """The seconds that reading should add to the step, and the most that is believable."""

        def added(rows: int, read: int) -> float:
            longer = step._replace(num_rows=step.num_rows + rows, num_read=step.num_read + read)
            return self.costs.seconds(longer) - self.costs.seconds(step)

        expected = max(added(0, num_unread), added(num_unread // FASTEST_READER, 0))
        return expected, added(num_unread, num_unread) / SLOWEST_READER

    def _trial(self, best: int, drafting: int) -> int:
        """In turn: across the line between drafting and not, longer, and shorter."""
        if not self.turn:
            return 0 if best else drafting
        return int(np.clip((best or drafting) + self.turn, 1, len(self.lengths) - 1))
