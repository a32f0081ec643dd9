"""Learns how often drafts are accepted: by position over all requests, and for each request."""

from collections.abc import Mapping, Sequence

import numpy as np

from .values import Verdict

# The rate that is assumed at the start, and how many drafts' worth of evidence a guess counts for.
FIRST_GUESS, GUESS_WEIGHT = 0.7, 2.0
# A rate averages at most so many drafts. More is steadier, and slower to follow the text.
MEMORY = 128
# The share of its weight that evidence keeps in each step. What has not been measured for a while
# becomes uncertain, and so is tried again.
FADE = 0.98
# A request's own record counts as much as the rate of all once it holds so many steps.
OWN_WEIGHT = 8


class _ByPosition:
    """The chance that a draft gets past each position, given that it got that far."""

    def __init__(self, size: int, first_guess: float) -> None:
        self.rates, self.weights = np.full(size, first_guess), np.zeros(size)

    def observe(self, reached: np.ndarray, surplus: np.ndarray) -> None:
        """surplus: how many more drafts got past each position than its rate expected."""
        self.weights = np.where(
            reached, np.minimum(self.weights, MEMORY) + reached, FADE * self.weights
        )
        moves = surplus / (self.weights + GUESS_WEIGHT)
        # A position with little evidence of its own follows the one before it.
        for position, weight in enumerate(self.weights[1:], 1):
            moves[position] += moves[position - 1] * GUESS_WEIGHT / (weight + GUESS_WEIGHT)
        self.rates = (self.rates + moves).clip(0, 1)


class AcceptanceRates:
    """A request's rate at a position is that of all requests there, plus an offset of its own."""

    def __init__(self, num_drafts: int) -> None:
        # A token that the drafter trimmed away counts as neither verified nor accepted.
        self.accepted = _ByPosition(num_drafts, FIRST_GUESS)
        self.verified = _ByPosition(num_drafts, 1.0)
        # For each request: how many of its first drafts were judged, and how many accepted.
        self.own: dict[str, tuple[float, float]] = {}

    def chances(
        self, ids: Sequence[str], num_unknown: int, optimism: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """[requests, K]: each draft's chance to be in the text. Unknown requests come last.

        Then the same, if every rate is higher by `optimism` standard errors.
        """
        rates, weights = self._rates([*ids, *[""] * num_unknown]), self.accepted.weights
        # Wilson's interval, which is not empty at a rate of 0.
        pull = optimism**2 / (weights + GUESS_WEIGHT)
        spread = np.sqrt(pull * (rates * (1 - rates) + pull / 4))
        return rates.cumprod(1), ((rates + pull / 2 + spread) / (1 + pull)).cumprod(1)

    @property
    def shares_verified(self) -> np.ndarray:
        """[K]: of the drafts that are planned at each position, the share that is not trimmed."""
        return self.verified.rates.cumprod()

    def _rates(self, ids: Sequence[str]) -> np.ndarray:
        judged, accepted = np.array([self.own.get(name, (0, 0)) for name in ids]).T
        pooled = self.accepted.rates
        offsets = (accepted - judged * pooled[0]) / (judged + OWN_WEIGHT)
        return (pooled + offsets[:, None]).clip(0, 1)

    def observe(self, verdicts: Mapping[str, Verdict]) -> None:
        positions = np.arange(len(self.accepted.rates))
        columns = np.array([*verdicts.values()], int).reshape(-1, 3, 1).transpose(1, 0, 2)
        num_verified, num_accepted, was_trimmed = columns
        planned = positions < num_verified + was_trimmed
        surplus = planned * ((positions < num_verified) - self.verified.rates)
        self.verified.observe(planned.sum(0), surplus.sum(0))

        # Mostly the predictable requests reach later positions. Their offsets explain that, so
        # only what is left moves the rate of all. Offsets are measured from the first position.
        expected = self._rates([*verdicts, ""])[:-1]
        expected[:, 0] = self.accepted.rates[0]
        judged = planned & (positions <= num_accepted)
        surplus = judged * ((positions < num_accepted) - expected)
        self.accepted.observe(judged.sum(0), surplus.sum(0))

        self.own = {name: (FADE * n, FADE * hits) for name, (n, hits) in self.own.items()}
        for name, verdict in verdicts.items():
            n, hits = self.own.get(name, (0, 0))
            self.own[name] = n + 1, hits + (verdict.num_accepted > 0)

    def forget(self, request_id: str) -> None:
        self.own.pop(request_id, None)
