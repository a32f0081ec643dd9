"""Learns how often drafts are accepted: by position over all, and for each adapter and request."""

from collections.abc import Mapping, Sequence

import numpy as np

from .values import Verdict

# The rate that is assumed at the start, and how many drafts' worth of evidence a guess counts for.
FIRST_GUESS, GUESS_WEIGHT = 0.7, 2.0
# A rate averages about so many drafts. More is steadier, and slower to follow the text. Unmeasured,
# its evidence fades over as many steps, so that it becomes uncertain and is tried again.
MEMORY = 200
# The hope for a rate is so many standard errors above it. More brings a drafter back sooner, and
# spends more on a useless one.
OPTIMISM = 0.7
FADE = 1 - 1 / MEMORY
# An adapter's evidence outlasts the pauses between its requests, and is dropped below this weight.
ADAPTER_FADE, LEAST_WEIGHT = 1 - 1 / (10 * MEMORY), 0.1
# Steps with no drafts only make evidence fade, so up to so many are taken as one.
IDLE_STEPS = 8


class _ByPosition:
    """The chance that a draft gets past each position, given that it got that far."""

    def __init__(self, size: int, first_guess: float) -> None:
        self.measured, self.weights = np.full(size, first_guess), np.zeros(size)
        self.rates = self.measured

    def observe(self, reached: np.ndarray, surplus: np.ndarray, fade: float) -> None:
        """surplus: how many more drafts got past each position than its rate expected."""
        kept = np.where(reached, np.minimum(self.weights, MEMORY), fade * self.weights)
        kept[0] = max(kept[0], GUESS_WEIGHT)
        self.weights = kept + reached
        passed = kept * self.measured + reached * self.rates + surplus
        self.measured = np.divide(passed, self.weights, out=passed, where=self.weights > 0).clip(
            0, 1
        )
        # The guess for a later position is the rate at the one before.
        rates = self.measured.tolist()
        for position, weight in enumerate(self.weights[1:].tolist(), 1):
            doubt = GUESS_WEIGHT / (weight + GUESS_WEIGHT)
            rates[position] += doubt * (rates[position - 1] - rates[position])
        self.rates = np.array(rates)


class AcceptanceRates:
    """A request's rate at a position is that of all requests there, plus an offset of its own."""

    def __init__(self, num_drafts: int) -> None:
        # A token that the drafter trimmed away counts as neither verified nor accepted.
        self.accepted = _ByPosition(num_drafts, FIRST_GUESS)
        self.verified = _ByPosition(num_drafts, 1.0)
        # For each request: how many of its first drafts were judged, and how many accepted.
        self.own: dict[str, tuple[float, float]] = {}
        # Each request's LoRA adapter, and the same counts for each adapter. "" is the base model.
        self.adapters: dict[str, str] = {}
        self.by_adapter: dict[str, tuple[float, float]] = {}
        # How many steps of a request's own count for as much as the rate of all.
        self.pooled_weight = np.inf
        self.num_unobserved = 0

    def chances(self, ids: Sequence[str], num_unknown: int) -> tuple[np.ndarray, np.ndarray]:
        """[requests, K]: each draft's chance to be in the text. Unknown requests come last.

        Then the same, at the rates that are hoped for.
        """
        rates = self._rates([*ids, *[""] * num_unknown])
        # A drafter that trims every draft away at these costs might do well at others.
        weights = self.accepted.weights.copy()
        weights[0] *= self.verified.rates[0]
        # Wilson's interval, which is not empty at a rate of 0.
        pull = OPTIMISM**2 / (weights + GUESS_WEIGHT)
        spread = np.sqrt(pull * (rates * (1 - rates) + pull / 4))
        return rates.cumprod(1), ((rates + pull / 2 + spread) / (1 + pull)).cumprod(1)

    @property
    def shares_verified(self) -> np.ndarray:
        """[K]: of the drafts that are planned at each position, the share that is not trimmed."""
        return self.verified.rates.cumprod()

    def _rates(self, ids: Sequence[str]) -> np.ndarray:
        judged, accepted = np.array([self.own.get(name, (0, 0)) for name in ids]).T
        pooled = self.accepted.rates
        offsets = self._offsets_of_adapters(ids)
        offsets += (accepted - judged * (pooled[0] + offsets)) / (judged + self.pooled_weight)
        # At a later position, being predictable helps only a draft that is not trimmed there.
        return (pooled + np.outer(offsets, [1, *self.verified.rates[1:]])).clip(0, 1)

    def _offsets_of_adapters(self, ids: Sequence[str]) -> np.ndarray:
        """The drafter has no adapter, so it suits some better than others."""
        if not (self.adapters or self.by_adapter.keys() - {""}):
            return np.zeros(len(ids))
        names = (self.adapters.get(it, "") for it in ids)
        judged, accepted = np.array([self.by_adapter.get(it, (0, 0)) for it in names]).T
        return (accepted - judged * self.accepted.rates[0]) / (judged + GUESS_WEIGHT)

    def observe(self, verdicts: Mapping[str, Verdict]) -> None:
        self.num_unobserved += 1
        if not verdicts and self.num_unobserved < IDLE_STEPS:
            return
        fade, adapter_fade = FADE**self.num_unobserved, ADAPTER_FADE**self.num_unobserved
        self.num_unobserved = 0

        positions = np.arange(len(self.accepted.rates))
        columns = np.array([*verdicts.values()], int).reshape(-1, 3, 1).transpose(1, 0, 2)
        num_verified, num_accepted, was_trimmed = columns
        planned = positions < num_verified + was_trimmed
        surplus = planned * ((positions < num_verified) - self.verified.rates)
        self.verified.observe(planned.sum(0), surplus.sum(0), fade)

        # Mostly the predictable requests reach later positions. Their offsets explain that, so
        # only what is left moves the rate of all. Offsets are measured from the first position.
        expected = self._rates([*verdicts, ""])[:-1]
        expected[:, 0] = self.accepted.rates[0]
        judged = planned & (positions <= num_accepted)
        surplus = judged * ((positions < num_accepted) - expected)
        self.accepted.observe(judged.sum(0), surplus.sum(0), fade)

        self.own = {name: (fade * n, fade * hits) for name, (n, hits) in self.own.items()}
        self.by_adapter = {
            name: (adapter_fade * n, adapter_fade * hits)
            for name, (n, hits) in self.by_adapter.items()
            if n > LEAST_WEIGHT
        }
        for name, verdict in verdicts.items():
            n, hits = self.by_adapter.get(adapter := self.adapters.get(name, ""), (0, 0))
            self.by_adapter[adapter] = FADE * n + 1, FADE * hits + (verdict.num_accepted > 0)
            n, hits = self.own.get(name, (0, 0))
            self.own[name] = n + 1, hits + (verdict.num_accepted > 0)
        if verdicts:
            self.pooled_weight = _prior_weight(*np.array([*self.own.values()]).T)

    def forget(self, request_id: str) -> None:
        self.own.pop(request_id, None)
        self.adapters.pop(request_id, None)


def _prior_weight(judged: np.ndarray, accepted: np.ndarray) -> float:
    """The weight of a beta prior over the requests' rates, by the method of moments.

    It is infinite where requests differ no more than luck explains.
    """
    mean = accepted.sum() / judged.sum()
    luck, pairs = mean * (1 - mean), judged @ np.maximum(judged - 1, 0)
    excess = np.square(accepted - mean * judged).sum() - luck * judged.sum()
    return max(luck * pairs / excess - 1, 1) if excess > 0 and pairs else np.inf
