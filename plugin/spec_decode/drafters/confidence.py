"""Learns the chance that a draft is accepted from the probability that the drafter gave it."""

# Probabilities fall in so many bins, and those of sampled drafts in as many again.
BINS = 10
# The first guess at a bin's chance is its probability to this power, and counts for so many drafts.
FIRST_POWER, FIRST_WEIGHT = 0.8, 8
# A chance averages about this many drafts.
MEMORY = 200


class Confidence:
    def __init__(self) -> None:
        guesses = [((place + 0.5) / BINS) ** FIRST_POWER for place in range(BINS)]
        # The last is for a draft that is not made yet, and so learns from all.
        self.chances = [*guesses, *guesses, 0.8]
        self.weights = [FIRST_WEIGHT] * len(self.chances)

    @staticmethod
    def bin_of(probability: float, is_sampled: bool) -> int:
        """A NaN falls in the lowest."""
        return BINS * is_sampled + (
            min(int(probability * BINS), BINS - 1) if probability > 0 else 0
        )

    @property
    def usual(self) -> float:
        return self.chances[-1]

    def observe(self, place: int, is_right: bool) -> None:
        for index in (place, -1):
            self.weights[index] = min(self.weights[index] + 1, MEMORY)
            self.chances[index] += (is_right - self.chances[index]) / self.weights[index]
