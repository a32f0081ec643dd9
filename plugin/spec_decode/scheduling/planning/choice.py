"""Chooses each request's K, for the most tokens a second.

It runs the option that could be fastest, given how uncertain each estimate is. Running an option
makes its estimate surer, so a wrong one gets corrected, and nothing else is needed to explore.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...values import MarginalCosts
from .costs import CostModel
from .forecast import PLAIN, Forecast, fastest
from .rates import AcceptanceRates
from .values import Batch, Request, Setup

# Every gain is measured against plain decoding, so that is timed until its forecast has this
# standard error. Less makes gains surer, and takes more steps without drafts.
PLAIN_ERROR = 0.12
# When drafting starts again, catching up takes at most so many steps' time in any one step. That
# keeps tokens coming, and lets the first requests show whether the others should follow.
CATCH_UP_STEPS = 1.0
# An answer's expected length: the first guess, and about how many answers it then averages.
FIRST_ANSWER_LENGTH, ANSWER_MEMORY = 256.0, 8
# A forecast takes half a millisecond. So once a batch has had no use for drafts in so many steps,
# it gets one only once in as many. More saves time, and is slower to follow a change.
STEADY = 8


class Choice(NamedTuple):
    # K for each request.
    lengths: np.ndarray
    # The most tokens that the drafter may catch up on in this step.
    allowance: float = math.inf
    costs: MarginalCosts | None = None


class Chooser:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.costs = setup, CostModel()
        self.rates = AcceptanceRates(setup.k_values[-1])
        self.answer_length = FIRST_ANSWER_LENGTH
        # By request: the prompt's tokens that the drafter reads once the first token has been sent.
        self.put_off: dict[str, int] = {}
        # The K that looks best, exploration aside, and its speed over that of K = 0.
        self.best_k, self.gain = 0, 1.0
        # The last batch in outline, and for how many steps it has had no use for drafts.
        self.situation, self.num_plain = object(), 0

    def observe_answer(self, num_tokens: int) -> None:
        self.answer_length += (num_tokens - self.answer_length) / ANSWER_MEMORY

    def tokens_left(self, request: Request) -> float:
        """An answer that outgrows the usual length is expected to go on for as long again."""
        done = request.num_generated
        return min(request.max_tokens - done, max(self.answer_length, done))

    def choose(self, batch: Batch, requests: Sequence[Request], missing: np.ndarray) -> Choice:
        """For `requests`, which are those in the batch that may draft.

        missing: how many tokens the drafter must prefill for each before it can draft.
        """
        each = [(it.id, it.need, it.is_prompt) for it in requests], (missing > 0).tolist()
        situation = len(batch.requests), batch.num_joining, batch.uses_drafts, each
        self.num_plain = self.num_plain + 1 if situation == self.situation else 0
        self.situation = situation
        if self.num_plain > STEADY and self.num_plain % STEADY:
            return Choice(np.zeros(len(requests), int))
        choice = self._choose_afresh(batch, requests, missing)
        if self.best_k or choice.lengths.any():
            self.num_plain = 0
        return choice

    def _choose_afresh(
        self, batch: Batch, requests: Sequence[Request], missing: np.ndarray
    ) -> Choice:
        lengths = np.zeros(len(requests), int)
        if not self.costs.num_steps:
            return Choice(lengths)

        everyone = forecast = self._forecast(batch, requests, len(requests))
        # While the batch is still filling, a step would not show what the forecast describes.
        explores = batch.uses_drafts and not batch.num_joining
        if explores and everyone.plain_error > PLAIN_ERROR:
            return Choice(lengths)
        drafting = np.arange(len(requests))
        if missing.any():
            drafting = self._repaying(everyone, explores, requests, missing)
        if not len(drafting):
            self.best_k, self.gain = 0, 1.0
            return Choice(lengths)
        if len(drafting) < len(requests):
            forecast = self._forecast(batch, [requests[it] for it in drafting], len(requests))
        expected, chosen = fastest(forecast.speeds), fastest(forecast.table(explores))
        self.gain = float(forecast.speeds[expected] / forecast.speeds[PLAIN])
        self.best_k = self.setup.k_values[-1 if expected.k and self.setup.trims else expected.k]

        lengths[drafting] = forecast.lengths(chosen)[: len(drafting)]
        shortest_step = everyone.num_reqs / everyone.hoped_speeds[PLAIN]
        allowance = CATCH_UP_STEPS * shortest_step / self.costs.slowest_prefill_seconds
        choice = Choice(lengths, max(allowance, len(requests) + 1))  # The backlogs grow meanwhile.
        if self.setup.trims and chosen.k:
            ceilings = (lengths > 0) * self.setup.k_values[-1]
            return choice._replace(lengths=ceilings, costs=forecast.marginal_costs())
        return choice

    def _forecast(self, batch: Batch, drafting: Sequence[Request], num_able: int) -> Forecast:
        num_unable = len(batch.requests) - num_able
        return Forecast(self.setup, self.costs, self.rates, batch, drafting, num_unable)

    def _repaying(
        self, forecast: Forecast, explores: bool, requests: Sequence[Request], missing: np.ndarray
    ) -> np.ndarray:
        """The indices of the requests whose drafts would repay catching up before they end."""
        # Catching up cannot be undone, so it gives plain decoding the benefit of the doubt.
        saving = 1 - forecast.hoped_speeds[PLAIN] / forecast.table(explores).max()
        if saving <= 0:
            return np.flatnonzero(missing == 0)
        # These are in steps of plain decoding.
        backlogs = missing * self.costs.prefill_seconds / forecast.seconds[PLAIN]
        # A request that is past its prompt decodes plainly for as long as it takes to catch up.
        is_rationed = [it.num_generated > 0 and it.id not in self.put_off for it in requests]
        waits = backlogs // CATCH_UP_STEPS * np.array(is_rationed)
        left = np.array([self.tokens_left(it) for it in requests]) - waits
        return np.flatnonzero(backlogs <= saving * left.clip(min=0) / forecast.num_reqs)
