"""Forecasts the speed of every way of drafting for one batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...values import DraftCost, DraftWork, MarginalCosts, TargetWork
from .costs import CostModel
from .rates import AcceptanceRates
from .values import Batch, Request, Setup

# A draft costs the same to verify whichever request has it, so the best use of any number of them
# is on those whose chance is above some cutoff. At 0, every request has the same K.
CUTOFFS = np.linspace(0, 0.9, 10)
# The hope for a step's time is so many standard errors below its forecast. More finds a wrong
# estimate sooner, and spends more on options that turn out slower.
OPTIMISM = 2.0


class Option(NamedTuple):
    """Indices into CUTOFFS and the engine's values of K."""

    cutoff: int
    k: int


PLAIN = Option(0, 0)


class Forecast:
    """Each table is indexed by `Option`, and describes that option if it ran step after step."""

    def __init__(
        self,
        setup: Setup,
        costs: CostModel,
        rates: AcceptanceRates,
        batch: Batch,
        drafting: Sequence[Request],
        num_unable: int,
    ) -> None:
        """The batch's other requests get no drafts.

        But `num_unable` of them never can, and get blanks where that keeps the batch in a graph.
        """
        self.setup, self.costs, self.ks = setup, costs, np.asarray(setup.k_values)
        self.num_reqs = n = len(batch.requests) + batch.num_joining
        self.context = sum(it.length for it in batch.requests) / len(batch.requests)
        self.chances, hopes = rates.chances([it.id for it in drafting], batch.num_joining)
        needs = np.array([*(it.need for it in drafting), *[1] * batch.num_joining])[:, None]
        self.chances, hopes = self.chances * needs, hopes * needs
        self.shares = rates.shares_verified

        cutoffs = CUTOFFS[: 1 if len(self.chances) == 1 else None]
        is_planned = self.chances >= cutoffs[:, None, None]
        within = np.arange(self.ks[-1])[:, None] < self.ks
        planned = is_planned.sum(1)
        tokens = n + (is_planned * self.chances).sum(1) @ within
        num_planned, would_fit = planned @ within, n * (1 + self.ks) <= setup.graph_tokens
        is_even = would_fit & (num_planned == (n - num_unable) * self.ks)
        num_verified = np.where(is_even, n * self.ks, (planned * self.shares) @ within)
        # A pass runs unless every request's draft has been trimmed before it.
        depth = (1 - (1 - self.shares) ** len(self.chances)) @ within
        self.seconds, error = self._step(num_verified, depth, would_fit & ~is_even & (self.ks > 0))

        self.speeds, self.plain_error = tokens / self.seconds, error[PLAIN]
        hoped_tokens = n + (is_planned * hopes).sum(1) @ within
        hoped_seconds = hopeful(self.seconds, error)
        # Drafts cannot make a step shorter, nor a token cheaper than it is in a long prompt.
        least = np.maximum(self.seconds[PLAIN], (n + num_verified) * costs.token_seconds)
        hoped_seconds[:, 1:] = np.maximum(hoped_seconds, least)[:, 1:]
        self.hoped_speeds = hoped_tokens / hoped_seconds
        # Where the cutoff ends every draft within a lower K, it is that option that would run.
        is_real = np.diff(num_planned, prepend=-1) > 0
        self.speeds *= is_real
        self.hoped_speeds *= is_real
        if setup.trims:  # The drafter finds the best option itself, so the others are never tried.
            self.hoped_speeds[:, 1:] *= self.speeds[:, 1:] == self.speeds[:, 1:].max()

    def _step(self, num_verified: Any, depth: Any, is_ragged: Any = False) -> tuple[Any, Any]:
        """depth: how many tokens the longest draft has."""
        n, needs = self.num_reqs, self.setup.needs
        if needs.always_drafts_all:
            depth = (depth > 0) * self.ks[-1]
        runs = (depth > 0) | (needs.kv_cache and not self.setup.catches_up)
        num_made = num_verified if self.setup.trims else n * depth
        return self.costs.seconds(
            TargetWork(n, self.context, n + num_verified, num_verified, is_ragged),
            DraftWork(DraftCost(runs * needs.num_passes(depth), num_made), runs * n),
        )

    def lengths(self, option: Option) -> np.ndarray:
        """K for each request that drafts."""
        return (self.chances[:, : self.ks[option.k]] >= CUTOFFS[option.cutoff]).sum(1)

    def table(self, is_hopeful: bool) -> np.ndarray:
        return self.hoped_speeds if is_hopeful else self.speeds

    def marginal_costs(self) -> MarginalCosts:
        """For an engine that runs at the best speed. What is uncertain looks cheap."""
        speed, counts = self.speeds.max(), np.arange(self.num_reqs * self.ks[-1] + 2)
        by_count = _cheapest_rises(*self._step(counts, 1))
        (by_pass,) = _cheapest_rises(*self._step(self.num_reqs, np.array([1, 2])))
        return MarginalCosts((by_count * speed).tolist(), float(by_pass * speed))


def fastest(speeds: np.ndarray) -> Option:
    option = Option(*divmod(int(speeds.argmax()), speeds.shape[1]))
    return option if option.k else PLAIN


def hopeful(seconds: np.ndarray, error: np.ndarray) -> np.ndarray:
    return seconds / (1 + OPTIMISM * error)


def _cheapest_rises(seconds: np.ndarray, error: np.ndarray) -> np.ndarray:
    return np.minimum(np.diff(seconds), np.diff(hopeful(seconds, error))).clip(min=0)
