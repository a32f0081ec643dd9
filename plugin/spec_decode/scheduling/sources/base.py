"""What every source does, and how it learns how often it is right."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

# A rate's first guess counts for so many tokens, and it then averages about the second number. More
# is steadier, and slower to follow the text.
FIRST_WEIGHT, MEMORY = 8, 200
# A guess ends where its chance falls below this, which no device would repay.
LEAST_CHANCE = 0.05


class Rates:
    """For each bin, the chance that a token in it is right if those before it were."""

    def __init__(self, first: Sequence[float]) -> None:
        self.values, self.weights = list(first), [FIRST_WEIGHT] * len(first)

    def learn(self, place: int, is_right: bool) -> None:
        self.weights[place] = weight = min(self.weights[place] + 1, MEMORY)
        self.values[place] += (is_right - self.values[place]) / weight


class Source:
    """One request's. It learns from every guess, verified or not, since the text shows them."""

    FIRST_RATES: ClassVar[Sequence[float]]

    def __init__(self, pooled: Rates) -> None:
        """pooled: those of all requests, from which its own start."""
        self.pooled, self.own = pooled, Rates(pooled.values)
        # Its last guess.
        self.tokens: list[int] = []
        self.bins: list[int] = []

    def guess(self, text: Sequence[int], num_new: int, most: int) -> list[float]:
        """Sets `tokens` to what should follow the request's `text`, and returns their rates."""
        for token, place, truth in zip(self.tokens, self.bins, text[-num_new:], strict=False):
            self.own.learn(place, token == truth)
            self.pooled.learn(place, token == truth)
            if token != truth:
                break
        self.tokens, self.bins, rates, chance = [], [], [], 1.0
        for token, place in self.expect(text, num_new):
            self.tokens.append(token)
            self.bins.append(place)
            rates.append(self.own.values[place])
            chance *= rates[-1]
            if len(rates) == most or chance < LEAST_CHANCE:
                break
        return rates

    def expect(self, text: Sequence[int], num_new: int) -> Iterator[tuple[int, int]]:
        """Each token that should follow, and its bin, for as long as they are asked for."""
        raise NotImplementedError

    @property
    def is_following(self) -> bool:
        """Whether it is on to something. Otherwise a busy engine need not ask it in every step."""
        return True
