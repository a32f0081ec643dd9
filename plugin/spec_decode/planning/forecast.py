"""Prices every way of drafting for one batch."""

import numpy as np

from .costs import CostModel, DraftWork, TargetWork
from .values import Prices, Setup

# A row costs the same whichever request has it, so the best use of any number of rows is to score
# the drafts whose chance is above some cutoff. At 0, every request has the same K.
CUTOFFS = np.array([0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9])
# The drafter is taken to prefill between so many tokens in the time that the target takes for one.
# The cost model cannot tell the two apart for as long as both take in every prompt.
SLOWEST_PREFILL, FASTEST_PREFILL = 8, 30
# A draft that is surer than this is scored at any price, so that a wrong price gets corrected.
HIGHEST_PRICE = 0.9

# An index into CUTOFFS, and one into the engine's widths.
Option = tuple[int, int]
PLAIN: Option = 0, 0


class Forecast:
    """Each table is indexed by `Option`, and describes that option if it ran step after step."""

    def __init__(
        self,
        setup: Setup,
        costs: CostModel,
        num_reqs: int,
        num_unable: int,
        context: float,
        chances: np.ndarray,
    ) -> None:
        """chances: [requests that may draft, K].

        The rest of `num_reqs` have one row each. But `num_unable` of them can never draft, and get
        blank rows where that keeps the batch in a graph.
        """
        self.costs, self.num_reqs, self.context = costs, num_reqs, context
        self.chances, self.widths = chances, np.asarray(setup.widths)
        self.setup = setup
        is_scored = chances >= CUTOFFS[: None if len(chances) > 1 else 1, None, None]
        within = np.arange(chances.shape[1])[:, None] < self.widths
        num_scored = is_scored.sum(1) @ within
        self.tokens = num_reqs + (is_scored * chances).sum(1) @ within
        self.drafts = num_scored > 0
        would_fit = num_reqs * (1 + self.widths) <= setup.graph_rows
        is_padded = would_fit & (num_scored == (num_reqs - num_unable) * self.widths)
        num_scored = np.where(is_padded, num_reqs * self.widths, num_scored)
        self.is_ragged = self.drafts & (num_scored < num_reqs * self.widths)

        self.num_rows = num_reqs + num_scored
        cannot_skip = setup.has_kv_cache and not setup.catches_up
        draft_rows = self.num_rows * (self.drafts | cannot_skip)
        leaves_graph = self.is_ragged & would_fit
        self.seconds = costs.seconds(
            TargetWork(num_reqs, context, self.num_rows, num_scored, leaves_graph),
            DraftWork(num_reqs, context, setup.num_drafted(self.widths), draft_rows),
        )
        self.speeds = self.tokens / self.seconds

    def fastest(self, weights: np.ndarray) -> Option:
        """weights: a table that scales the speeds. If it is all zeros, the answer is PLAIN."""
        return divmod(int((self.speeds * weights).argmax()), len(self.widths))

    def lengths(self, option: Option) -> np.ndarray:
        """K for each request that may draft."""
        cutoff, width = option
        return (self.chances[:, : self.widths[width]] >= CUTOFFS[cutoff]).sum(1)

    def prices(self, option: Option, ceiling: int) -> Prices:
        """For an engine that runs at the speed of `option`."""
        n, context, speed = self.num_reqs, self.context, self.speeds[option]
        scored = np.arange(n * ceiling + 2)
        by_rows = self.costs.seconds(
            TargetWork(n, context, n + scored, scored), DraftWork(n, context, 1, n + scored)
        )
        one, two = self.costs.seconds(
            TargetWork(n, context, np.full(2, n), 0), DraftWork(1, context, np.array([1, 2]), n)
        )
        rows = np.minimum(np.diff(by_rows) * speed, HIGHEST_PRICE)
        return Prices(rows.tolist(), float((two - one) * speed))

    def steps_lost(self, option: Option, best: Option) -> float:
        """What one step of `option` loses, in steps of `best`."""
        wasted = self.seconds[option] - self.tokens[option] / self.speeds[best]
        return wasted / self.seconds[best]

    def steps_lost_on(self, lengths: np.ndarray, catches_up: bool) -> float:
        """What drafting once with a K for each request loses, in steps of plain decoding."""
        n, context, num_scored = self.num_reqs, self.context, lengths.sum()
        is_scored = np.arange(self.chances.shape[1]) < lengths[:, None]
        tokens = n + self.chances[: len(lengths)][is_scored].sum()
        is_ragged = num_scored + n < n * (1 + lengths.max()) <= self.setup.graph_rows
        seconds = self.costs.seconds(
            TargetWork(n, context, n + num_scored, num_scored, is_ragged),
            DraftWork(n, context, self.setup.num_drafted(lengths.max()), n, catches_up),
        )
        return seconds / self.seconds[PLAIN] - tokens / n

    def prefill_seconds(self, num_tokens: int) -> tuple[float, float]:
        """What each of so many tokens should cost the drafter, and the most that is believable."""
        n, context = self.num_reqs, self.context
        target_rows = n + np.array([0, 0, num_tokens // FASTEST_PREFILL, num_tokens])
        draft_rows = n + np.array([0, num_tokens, 0, num_tokens])
        base, fitted, least, both = self.costs.seconds(
            TargetWork(n, context, target_rows, 0), DraftWork(n, context, 0, draft_rows)
        )
        most = (both - base) / SLOWEST_PREFILL
        return (max(fitted, least) - base) / num_tokens, most / num_tokens
