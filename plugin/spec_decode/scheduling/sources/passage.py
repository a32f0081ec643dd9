"""Follows a text that the answer may be copying: a prediction, its own prompt, or other answers.

There is one rule. Stay with a passage while the answer does. When it strays, look for its end close
to where it left, as after an edit, and otherwise take the longest match, the latest if several tie.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import ClassVar

from .base import Rates, Source
from .text import END, Text

# A bin holds the matches from one of these lengths to the next. The second half of the bins is for
# a passage that was resumed, which is far surer than one that was found.
LENGTHS = (0, 1, 2, 3, 4, 6, 8, 16, 32)
BINS = [bisect.bisect(LENGTHS, length) - 1 for length in range(LENGTHS[-1] + 1)]
# After a match of so many tokens, the answer is expected to come back to where it left.
TRUSTED = 6
# It is looked for there during so many tokens, and so many further on than it has come.
PATIENCE, NEAR = 48, 16
# A place there counts as a match of so many more tokens.
BONUS = 3
# For so many tokens, they are taken to replace the one that was expected.
REPLACING = 3


class Passage(Source):
    FIRST_RATES: ClassVar[Sequence[float]] = (
        *(0.0, 0.2, 0.35, 0.5, 0.65, 0.75, 0.85, 0.92, 0.96),
        *(0.5, 0.7, 0.85, 0.9, 0.92, 0.94, 0.95, 0.96, 0.97),
    )

    def __init__(
        self, pooled: Rates, source: Text, shortest: int = 1, longest: int = LENGTHS[-1]
    ) -> None:
        """shortest, longest: the matches that count, and that are told apart."""
        super().__init__(pooled)
        self.source, self.shortest, self.longest = source, shortest, longest
        # The position of the token that is expected, and how many before it match.
        self.place: int | None = None
        self.num_matching, self.is_resumed = 0, False
        # The positions in the source and in the request's text at which the two last parted.
        self.parting: tuple[int, int] | None = None

    def from_the_start(self) -> "Passage":
        self.place, self.num_matching, self.is_resumed = 0, TRUSTED, True
        return self

    @property
    def is_following(self) -> bool:
        return self.num_matching >= TRUSTED or self.parting is not None

    def expect(self, text: Sequence[int], num_new: int) -> Iterator[tuple[int, int]]:
        self.advance(text, num_new)
        if self.place is None:
            return
        tokens, start = self.source.tokens, self.place
        # A request's own text that runs into its end starts over, as a repeating passage would.
        period = len(tokens) - start
        for depth in itertools.count() if tokens is text else range(period):
            if (token := tokens[start + depth % period]) == END:
                return
            length = min(self.num_matching + depth, LENGTHS[-1])
            yield token, BINS[length] + self.is_resumed * len(LENGTHS)

    def advance(self, text: Sequence[int], num_new: int) -> None:
        tokens = self.source.tokens
        for position in range(len(text) - num_new, len(text)):
            if self.place is None:
                break
            if self.place < len(tokens) and tokens[self.place] == text[position]:
                self.place, self.num_matching = self.place + 1, self.num_matching + 1
                continue
            if self.num_matching >= TRUSTED:
                self.parting = self.place, position
            self.place = None
        if self.place is None:
            found = max(self._candidates(text), default=(0, 0, None, 0, False))
            self.place, self.num_matching, self.is_resumed = found[2:]

    def _candidates(self, text: Sequence[int]) -> Iterator[tuple[float, int, int, int, bool]]:
        """Each has its score and what breaks a tie, and then the three attributes that it sets."""
        source = self.source
        for place in source.places_after(text):
            if (length := source.num_matching(place, text, self.longest)) >= self.shortest:
                yield length, place, place, length, False
        if self.parting and len(text) - self.parting[1] > PATIENCE:
            self.parting = None
        if not self.parting:
            return
        left, num_strayed = self.parting[0], len(text) - self.parting[1]
        for place in source.places_between(text[-1], left + 1, left + num_strayed + NEAR):
            length = source.num_matching(place, text, self.longest)
            yield length + BONUS, -place, place, length, True
        if num_strayed <= REPLACING and left + 1 < len(source.tokens):
            yield BONUS + 0.5, 0, left + 1, 0, True
