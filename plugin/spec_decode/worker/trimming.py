"""Ends each draft where one more token would not repay its cost. It needs no torch or vLLM."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..values import MarginalCosts

# How sure a drafter is of a token falls in one of so many bins. More are finer, and fill slower.
BINS = 10
# A bin's chance starts at its middle, which counts for the first number of drafts, and then
# averages about the second. More is steadier, and slower to follow the text.
FIRST_WEIGHT, MEMORY = 4, 200


@dataclass
class Draft:
    """One request's, in one step."""

    # The most tokens that it may still get.
    room: int
    # Each token that was made, and its bin. The target will verify the first `length`.
    made: list[int] = field(default_factory=list)
    bins: list[int] = field(default_factory=list)
    length: int = 0
    # The probability that every token that was made is accepted.
    chance: float = 1.0


def bin_of(sureness: float, is_sampled: bool) -> int:
    """sureness: from 0 to 1, or NaN. Sampled text is harder to guess, so it has its own bins."""
    return BINS * is_sampled + (min(int(sureness * BINS), BINS - 1) if sureness > 0 else 0)


class Trimmer:
    """Learns the chance that a draft is accepted from how sure the drafter was, and trims by it."""

    def __init__(self) -> None:
        middles = [(place + 0.5) / BINS for place in range(BINS)]
        # The last is for a token that is not made yet, and so learns from all.
        self.chances = [*middles, *middles, middles[-1]]
        self.weights = [FIRST_WEIGHT] * len(self.chances)
        self.begin(MarginalCosts((), 0))

    def begin(self, costs: MarginalCosts) -> None:
        """Starts a step."""
        self.costs, self.num_verified = costs, 0

    def extend(self, draft: Draft, token: int, place: int, *, at_any_cost: bool = False) -> None:
        """Adds a token in bin `place`. If verifying it would not pay, the draft ends before it."""
        draft.made.append(token)
        draft.bins.append(place)
        draft.chance *= self.chances[place]
        if at_any_cost or draft.chance >= self.costs.verification[self.num_verified]:
            draft.length += 1
            draft.room -= 1
            self.num_verified += 1
        else:
            draft.room = 0

    def retract(self, draft: Draft) -> None:
        """Takes back the last token of a draft that has not ended."""
        del draft.made[-1], draft.bins[-1]
        draft.chance = math.prod(self.chances[place] for place in draft.bins)
        draft.length -= 1
        draft.room += 1
        self.num_verified -= 1

    def end_those_not_worth_a_pass(self, drafts: Sequence[Draft]) -> None:
        cost = self.costs.verification[self.num_verified]
        gains = [max(it.chance * self.chances[-1] - cost, 0) if it.room else 0 for it in drafts]
        is_repaid = sum(gains) > self.costs.draft_pass
        for draft, gain in zip(drafts, gains, strict=True):
            draft.room *= is_repaid and gain > 0

    def learn(self, draft: Draft, truth: Sequence[int]) -> int:
        """Returns how many were right. The target's own token judges one that it did not verify."""
        judged = zip(draft.made, draft.bins, truth, strict=False)
        for count, (made, place, token) in enumerate(judged):
            for index in (place, -1):
                self.weights[index] = min(self.weights[index] + 1, MEMORY)
                self.chances[index] += ((made == token) - self.chances[index]) / self.weights[index]
            if made != token:
                return count
        return min(len(draft.made), len(truth))
