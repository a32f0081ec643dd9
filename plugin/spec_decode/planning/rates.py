"""Learns how often drafts are accepted: by position over all requests, and for each request."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

# The rate that is assumed at the start, and how many drafts' worth of evidence that counts for.
FIRST_GUESS, LEAST_WEIGHT = 0.7, 2.0
# A pooled rate averages about this many drafts, or those of this many steps if that is more. More
# is steadier, and slower to follow the text.
POOLED_DRAFTS, POOLED_STEPS = 64, 8
# In a step whose drafts do not reach a position, its rate moves this far towards the one before.
# Unmeasured, it keeps this share of its weight each step, so that new drafts can overturn it.
DRIFT, POOLED_FADE = 0.02, 0.985
# A request's own record counts as much as the pooled rate once it holds so many steps: the fewest
# where requests differ widely, and the most where they differ no more than luck explains.
FEWEST_STEPS, MOST_STEPS = 1.0, 32.0
# The share of a request's record that outlives a step. As it fades, a request that was given no
# drafts looks average again, and so is given another try.
OWN_FADE = 0.99


class AcceptanceRates:
    """A request's rate at a position is the pooled rate there, plus an offset of its own.

    Each is the chance that a draft is accepted, given that those before it were.
    """

    def __init__(self, num_drafts: int) -> None:
        self.pooled = np.full(num_drafts, FIRST_GUESS)
        self.weights = np.full(num_drafts, LEAST_WEIGHT)
        # For each request: how many of its first drafts were scored, and how many accepted.
        self.own: dict[str, tuple[float, float]] = {}
        self.prior_steps = MOST_STEPS

    def chances(self, ids: Sequence[str], num_unknown: int = 0) -> np.ndarray:
        """[requests, K]: each draft's chance to be in the text. Unknown requests come last."""
        return self._rates(ids, num_unknown).cumprod(1)

    def _rates(self, ids: Collection[str], num_unknown: int = 0) -> np.ndarray:
        records = [self.own.get(name, (0, 0)) for name in ids] + [(0, 0)] * num_unknown
        scored, accepted = np.array(list(zip(*records, strict=True)))
        offsets = (accepted - scored * self.pooled[0]) / (scored + self.prior_steps)
        return np.minimum(np.maximum(self.pooled + offsets[:, None], 0), 1)

    def observe(self, verdicts: Mapping[str, tuple[int, int]]) -> None:
        """verdicts: for each request, its drafts scored and accepted in one step."""
        reached = surplus = np.zeros_like(self.pooled)
        if verdicts:
            num_scored, num_accepted = np.array(list(zip(*verdicts.values(), strict=True)))
            positions = np.arange(len(self.pooled))
            judged = positions < np.minimum(num_scored, num_accepted + 1)[:, None]
            # Mostly the predictable requests reach later positions. Their offsets explain that,
            # so only what is left moves the pooled rate. Offsets are measured from the first.
            expected = self._rates(verdicts)
            expected[:, 0] = self.pooled[0]
            reached = judged.sum(0)
            surplus = (judged * ((positions < num_accepted[:, None]) - expected)).sum(0)
        self.pooled = np.clip(self.pooled + surplus / (self.weights + reached), 0, 1)
        if verdicts:
            self.pooled[1:] += DRIFT * (self.pooled[:-1] - self.pooled[1:]) * (reached[1:] == 0)
        faded = np.maximum(POOLED_FADE * self.weights, LEAST_WEIGHT)
        memory = np.maximum(POOLED_STEPS * reached, POOLED_DRAFTS)
        self.weights = np.maximum(faded, np.minimum(self.weights + reached, memory) * (reached > 0))

        self.own = {name: (OWN_FADE * n, OWN_FADE * hits) for name, (n, hits) in self.own.items()}
        for name, (_, accepted) in verdicts.items():
            n, hits = self.own.get(name, (0, 0))
            self.own[name] = n + 1, hits + (accepted > 0)
        if verdicts:
            self.prior_steps = _prior_steps(*np.array(list(zip(*self.own.values(), strict=True))))

    def forget(self, request_id: str) -> None:
        self.own.pop(request_id, None)


def _prior_steps(scored: np.ndarray, accepted: np.ndarray) -> float:
    """The weight of a beta prior over the requests' rates, by the method of moments."""
    mean = accepted.sum() / scored.sum()
    luck, pairs = mean * (1 - mean), scored @ np.maximum(scored - 1, 0)
    excess = np.square(accepted - mean * scored).sum() - luck * scored.sum()
    if excess <= 0 or not pairs:
        return MOST_STEPS
    return min(max(luck * pairs / excess - 1, FEWEST_STEPS), MOST_STEPS)
