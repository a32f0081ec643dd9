"""Chooses each request's K, for the most tokens a second.

It runs the option that is expected to be fastest. So that a wrong estimate gets corrected, it runs
the one with the highest hopes instead, as long as what that is expected to lose stays in a budget.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...values import DraftWork, MarginalCosts, TargetWork
from .costs import CostModel
from .forecast import PLAIN, Forecast, fastest
from .rates import AcceptanceRates
from .values import Batch, Request, Setup, Verdict

# Exploring may lose so many steps' time at the start, and then this share of the time. More
# notices a change sooner.
FIRST_BUDGET, BUDGET_SHARE = 4.0, 0.005
# When drafting starts again, catching up takes at most so many steps' time in any one step. That
# keeps tokens coming, and lets the first requests show whether the others should follow.
CATCH_UP_STEPS = 1.0
# An answer's expected length: the first guess, and about how many answers it then averages.
FIRST_ANSWER_LENGTH, ANSWER_MEMORY = 256.0, 8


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
        self.answer_length, self.budget = FIRST_ANSWER_LENGTH, FIRST_BUDGET
        # The K that looks best, exploration aside, and its speed over that of K = 0.
        self.best_k, self.gain = 0, 1.0

    def observe(
        self, target: TargetWork, draft: DraftWork, seconds: float, verdicts: Mapping[str, Verdict]
    ) -> None:
        self.costs.observe(target, draft, seconds)
        self.rates.observe(verdicts)
        self.budget += BUDGET_SHARE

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
        if not self.costs.num_steps:
            return Choice(lengths)

        def forecast_for(indices: np.ndarray) -> Forecast:
            drafting, num_unable = (
                [requests[it] for it in indices],
                len(batch.requests) - len(requests),
            )
            return Forecast(self.setup, self.costs, self.rates, batch, drafting, num_unable)

        everyone = forecast = forecast_for(np.arange(len(requests)))
        # What catching up would take for each, in steps of plain decoding.
        token_in_steps = self.costs.prefill_seconds / everyone.seconds[PLAIN]
        backlogs = missing * token_in_steps
        drafting = self._repaying(everyone, everyone.speeds, requests, backlogs)
        if 0 < len(drafting) < len(requests):
            forecast = forecast_for(drafting)
        best = fastest(forecast.speeds) if len(drafting) else PLAIN
        lengths[drafting] = forecast.lengths(best)[: len(drafting)]
        self.gain = float(forecast.speeds[best] / forecast.speeds[PLAIN])
        self.best_k = self.setup.k_values[-1 if best.k and self.setup.trims else best.k]

        # While the batch is still filling, a step would not show what the forecast describes.
        if self.budget > 0 and batch.uses_drafts and not batch.num_joining:
            lengths = self._explore(everyone, requests, backlogs, lengths)
        choice = Choice(lengths, max(CATCH_UP_STEPS / token_in_steps, len(requests) + 1))
        if self.setup.trims and lengths.any():
            ceilings = (lengths > 0) * self.setup.k_values[-1]
            return choice._replace(lengths=ceilings, costs=forecast.marginal_costs(best))
        return choice

    def _repaying(
        self,
        forecast: Forecast,
        speeds: np.ndarray,
        requests: Sequence[Request],
        backlogs: np.ndarray,
    ) -> np.ndarray:
        """The indices of the requests whose drafts would repay their backlog before they end."""
        gain = speeds.max() / speeds[PLAIN]
        if gain <= 1 or not backlogs.any():
            return np.arange(len(requests) if gain > 1 else 0)
        saved_a_token = (1 - 1 / gain) / forecast.num_reqs
        left = np.array([self.tokens_left(it) for it in requests])
        # A request that is past its prompt decodes plainly for as long as it takes to catch up.
        waits = backlogs // CATCH_UP_STEPS * np.array([it.num_generated > 0 for it in requests])
        return np.flatnonzero(backlogs <= saved_a_token * np.maximum(left - waits, 0))

    def _explore(
        self,
        forecast: Forecast,
        requests: Sequence[Request],
        backlogs: np.ndarray,
        best: np.ndarray,
    ) -> np.ndarray:
        """Returns K for each request in place of `best`, and charges its loss to the budget."""
        hoped = self._repaying(forecast, forecast.hoped_speeds, requests, backlogs)
        # Of those that only exploring would catch up, the nearest go first.
        added = backlogs * (best == 0)
        hoped = hoped[added[hoped].argsort(kind="stable")]
        affordable = hoped[added[hoped].cumsum() <= self.budget]
        lengths = np.zeros_like(best)
        lengths[affordable] = forecast.lengths(fastest(forecast.hoped_speeds))[affordable]
        if np.array_equal(*(it > 0 if self.setup.trims else it for it in (lengths, best))):
            return best
        (tokens, seconds), (best_tokens, best_seconds) = map(forecast.speed_of, (lengths, best))
        self.budget -= max(seconds / best_seconds - tokens / best_tokens, 0)
        self.budget -= min(added[lengths > 0].sum(), CATCH_UP_STEPS)
        return lengths
