"""Chooses each request's K, for the most tokens a second."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .costs import CostModel
from .exploration import Explorer
from .forecast import PLAIN, Forecast, Option
from .rates import AcceptanceRates
from .values import Batch, Prices, Request, Setup

# The speeds, over plain decoding's, at which drafting starts and stops. A forecast is off by a few
# percent, and each stop leaves the drafter a backlog, so near a tie nothing changes.
START_AT, STOP_AT = 1.02, 0.98
# On a CPU, drafts for some requests slow the rest, which then also end alone, in dearer steps.
# So leaving out a request that would outlast the others takes this speed.
LEAVE_BEHIND_AT = 1.25
# Until costs are known, a batch of up to this size gets the shortest K, and a larger one none.
# A device that does not queue its work is a CPU, which far fewer rows keep busy.
SMALL_BATCH, SMALL_BATCH_ON_CPU = 64, 8
# When drafting starts again, catching up takes at most so many steps' time in any one step. That
# keeps tokens coming, and lets the first requests show whether the others should follow.
CATCH_UP_STEPS = 1.5
# But it takes in at least so many tokens, since the backlog grows meanwhile.
LEAST_CATCH_UP = 16
# A drafter that can trim goes past this K only by its prices. Trying more blindly would be dear.
LONGEST_UNTRIMMED = 5
# An answer's expected length: the first guess, and about how many answers it then averages.
FIRST_ANSWER_LENGTH, ANSWER_MEMORY = 256.0, 8


class Choice(NamedTuple):
    # K for each request.
    lengths: np.ndarray
    # The most tokens that the drafter may catch up on in this step.
    allowance: float = math.inf
    prices: Prices | None = None


class Chooser:
    def __init__(self, setup: Setup) -> None:
        self.ceiling = setup.widths[-1]
        if setup.trims:
            setup = setup._replace(widths=[it for it in setup.widths if it <= LONGEST_UNTRIMMED])
        self.setup, self.costs, self.explorer = setup, CostModel(), Explorer(len(setup.widths))
        self.rates = AcceptanceRates(setup.widths[-1])
        self.answer_length = FIRST_ANSWER_LENGTH
        # The K that looks best, exploration aside, and its speed over that of K = 0.
        self.best_k, self.gain = setup.widths[1], 1.0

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
        lengths = np.zeros(len(requests), int)
        if not self.costs.is_ready:
            small = SMALL_BATCH if self.setup.queues_work else SMALL_BATCH_ON_CPU
            is_small = len(batch.requests) + batch.num_joining <= small
            self.best_k = self.setup.widths[is_small]
            return Choice(lengths + self.best_k)
        num_unable = len(batch.requests) - len(requests)
        everyone = forecast = self._forecast(batch, requests, num_unable)
        best, drafting = self._best(forecast), np.arange(len(requests))
        if best != PLAIN and missing.any():
            left = np.array([self.tokens_left(request) for request in requests])
            drafting = self._repaying_prefill(forecast, best, requests, missing, left)
            if not len(drafting):
                best = PLAIN
            elif len(drafting) < len(requests):
                forecast = self._forecast(batch, [requests[it] for it in drafting], num_unable)
                is_behind = not self.setup.queues_work and _others_outlast(drafting, left)
                best = self._best(forecast, LEAVE_BEHIND_AT if is_behind else 0)
        self.best_k = self.setup.widths[best[1]]
        self.gain = float(forecast.speeds[best] / forecast.speeds[PLAIN])

        # While the batch is still filling, a step would not show what the forecast describes.
        may_explore = batch.uses_drafts and not batch.num_joining
        prices = None
        if best != PLAIN:
            is_cautious = may_explore and self.explorer.is_cautious(forecast)
            option = self.explorer.while_drafting(forecast, best) if may_explore else best
            lengths[drafting] = forecast.lengths(option)[: len(drafting)]
            if is_cautious and option != PLAIN and missing[drafting].any():
                self.explorer.charge(CATCH_UP_STEPS)  # It is a probe too, and none need follow it.
            if self.setup.trims and option == best and not is_cautious:
                prices, self.best_k = forecast.prices(best, self.ceiling), self.ceiling
                lengths[lengths > 0] = self.best_k
        elif may_explore:
            lengths = self.explorer.while_plain(everyone, missing)
        return Choice(lengths, _allowance(everyone, missing), prices)

    def _forecast(self, batch: Batch, requests: Sequence[Request], num_unable: int) -> Forecast:
        chances = self.rates.chances([request.id for request in requests], batch.num_joining)
        context = sum(request.length for request in batch.requests) / len(batch.requests)
        num_reqs = len(batch.requests) + batch.num_joining
        return Forecast(self.setup, self.costs, num_reqs, num_unable, context, chances)

    def _best(self, forecast: Forecast, least_gain: float = 0) -> Option:
        best = forecast.fastest(forecast.drafts)
        bar = forecast.speeds[PLAIN] * max(STOP_AT if self.best_k else START_AT, least_gain)
        return best if forecast.speeds[best] > bar else PLAIN

    def _repaying_prefill(
        self,
        forecast: Forecast,
        best: Option,
        requests: Sequence[Request],
        missing: np.ndarray,
        left: np.ndarray,
    ) -> np.ndarray:
        """The indices of the requests whose drafts should repay their prefill before they end."""
        # To start again, they must repay it even if the forecast is too hopeful.
        speed = forecast.speeds[best] * (1 if self.best_k else STOP_AT / START_AT)
        saved_a_token = max(1 / forecast.speeds[PLAIN] - 1 / speed, 0)
        # A request that is past its prompt decodes plainly for as long as it takes to catch up.
        backlogs = missing * np.array([request.num_generated > 0 for request in requests])
        waits = backlogs // _allowance(forecast, missing)
        savings = saved_a_token * np.maximum(left - waits, 0)
        return np.flatnonzero(missing * min(forecast.prefill_seconds(missing.sum())) <= savings)


def _others_outlast(drafting: np.ndarray, left: np.ndarray) -> bool:
    """Whether another request would end after all of `drafting`, at two tokens a step for those."""
    return np.delete(left, drafting).max() > left[drafting].max() / 2


def _allowance(forecast: Forecast, missing: np.ndarray) -> float:
    if not missing.any():
        return math.inf
    each, most = forecast.prefill_seconds(missing.sum())
    # A CPU's drafter is near the slowest. An accelerator loses its graphs until all catch up.
    each = each if forecast.setup.queues_work else max(each, most)
    return max(CATCH_UP_STEPS * forecast.seconds[PLAIN] / max(each, 1e-9), LEAST_CATCH_UP)
