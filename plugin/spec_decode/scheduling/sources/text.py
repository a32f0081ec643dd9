"""A text in which a run of tokens is found in a time that does not grow with its length."""

import itertools
import operator
from array import array
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

# Each position is indexed by so many tokens before it. A longer key finds an older place that
# matches better than the latest.
KEY_LENGTHS = (1, 2, 4, 8)
# A key's hash is a weighted sum of its tokens, the last first. It is small enough not to overflow.
WEIGHTS = np.random.default_rng(0).integers(1, 2**31, KEY_LENGTHS[-1]).tolist()
# Indexing has a cost for each call, so up to this many new tokens are searched one by one instead.
UNINDEXED = 32
# It follows each of several texts that are kept as one, and matches nothing.
END = -1


class Text:
    def __init__(self, tokens: Iterable[int] = ()) -> None:
        self.tokens = array("i", tokens)
        # From a key's hash to the latest position that follows it. A position is checked when used.
        self.table, self.num_indexed = np.zeros(1, np.int32), 0

    def places_after(self, other: Sequence[int]) -> set[int]:
        """Some positions whose tokens before may match the end of `other`."""
        if len(self.tokens) - self.num_indexed > UNINDEXED:
            self._index()
        hashes = list(itertools.accumulate(map(operator.mul, WEIGHTS, reversed(other))))
        keys = (hashes[length - 1] for length in KEY_LENGTHS if length <= len(hashes))
        return {
            *(self.table.item(key % len(self.table)) for key in keys),
            *self.places_between(other[-1], self.num_indexed, len(self.tokens)),
        }

    def places_between(self, token: int, begin: int, end: int) -> Iterator[int]:
        """The positions in this range that follow `token`."""
        begin = max(begin, 1)
        before = self.tokens[begin - 1 : min(end, len(self.tokens)) - 1]
        return (place for place, it in enumerate(before, begin) if it == token)

    def num_matching(self, place: int, other: Sequence[int], most: int) -> int:
        """How many of the tokens before `place` match the end of `other`."""
        count, most = 0, min(most, place, len(other))
        while count < most and self.tokens[place - 1 - count] == other[-1 - count]:
            count += 1
        return count

    def _index(self) -> None:
        size, reach = len(self.tokens), KEY_LENGTHS[-1]
        if len(self.table) < 2 * len(KEY_LENGTHS) * size:  # It is kept under half full.
            self.table, self.num_indexed = np.zeros(4 * len(KEY_LENGTHS) * size + 1, np.int32), 0
        places = np.arange(self.num_indexed, size)
        tokens = np.array(self.tokens[max(self.num_indexed - reach, 0) :], np.int64)
        tokens = np.pad(tokens, (reach + len(places) - len(tokens), 0), constant_values=END)
        hashes = np.zeros_like(places)
        for length, weight in enumerate(WEIGHTS, 1):
            hashes += weight * tokens[reach - length : -length]
            if length in KEY_LENGTHS:
                self.table[hashes % len(self.table)] = places
        self.num_indexed = size
