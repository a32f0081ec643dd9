"""Tracks the tokens that have no draft KV, because the drafter skipped them.

The two models share a block table. So a block can reach the prefix cache with only the target's
KV in it, and a later request that hits it must catch up too.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from .values import Request

# From a request's id, the index of one of the drafter's KV cache groups, and a slice of its block
# table there, to the ids of those blocks.
BlockLookup = Callable[[str, int, slice], Iterable[int]]


class DraftKV:
    def __init__(self, block_sizes: Sequence[int], lookup: BlockLookup) -> None:
        """block_sizes: one for each KV cache group that holds the drafter's layers."""
        self.block_sizes, self.lookup = block_sizes, lookup
        self.incomplete_blocks: set[int] = set()
        # For each request that is behind, its first position without draft KV.
        self.gaps: dict[str, int] = {}

    def num_missing(self, request: Request) -> int:
        """How many tokens the drafter must prefill before it can draft for this request."""
        return max(request.length - 1 - self.gaps.get(request.id, request.begin), 0)

    def copy(self, pairs: Iterable[tuple[int, int]]) -> None:
        for source, destination in pairs:
            if source in self.incomplete_blocks:
                self.incomplete_blocks.add(destination)
            else:
                self.incomplete_blocks.discard(destination)

    def check_prefix(self, request: Request) -> None:
        """Notes where a new request's prefix hit runs into a block without draft KV."""
        cached = request.begin if self.incomplete_blocks else 0
        for start, block in self._blocks(request.id, 0, cached):
            if block in self.incomplete_blocks:
                self.gaps[request.id] = min(start, self.gaps.get(request.id, start))

    def forget(self, request_id: str) -> None:
        self.gaps.pop(request_id, None)

    def skip(self, request: Request) -> None:
        """The target computes this step's positions, and the drafter does not."""
        begin, end = _span(request)
        if request.id not in self.gaps or self._enters_a_block(begin, end):
            self.incomplete_blocks.update(b for _, b in self._blocks(request.id, begin, end))
        self.gaps.setdefault(request.id, begin)

    def fill(self, request: Request) -> int | None:
        """The drafter computes them too. Returns where it must start, if it is behind."""
        (begin, end), gap = _span(request), self.gaps.pop(request.id, None)
        if self.incomplete_blocks and (gap is not None or self._enters_a_block(begin, end)):
            blocks = self._blocks(request.id, begin if gap is None else gap, end)
            self.incomplete_blocks.difference_update(block for _, block in blocks)
        return gap

    def fill_until(self, request_id: str, end: int) -> int:
        """The drafter catches up as far as `end`, and stays behind. Returns where it must start."""
        gap, self.gaps[request_id] = self.gaps[request_id], end
        for group, size in enumerate(self.block_sizes):
            whole = self.lookup(request_id, group, slice(gap // size, end // size))
            self.incomplete_blocks.difference_update(whole)
        return gap

    def _enters_a_block(self, begin: int, end: int) -> bool:
        return any((begin - 1) // size != (end - 1) // size for size in self.block_sizes)

    def _blocks(self, request_id: str, begin: int, end: int) -> Iterator[tuple[int, int]]:
        """The first position and the id of each block that holds some of these positions."""
        for group, size in enumerate(self.block_sizes):
            first = begin // size
            blocks = self.lookup(request_id, group, slice(first, -(-end // size)))
            for index, block in enumerate(blocks, first):
                yield index * size, block


def _span(request: Request) -> tuple[int, int]:
    """Every position that the step may turn out to compute.

    Under async scheduling, `begin` assumes that the drafts in flight are all accepted. If they are
    not, the step starts earlier, perhaps in the block before. It never starts before the newest
    known token, so the span starts there.
    """
    return min(request.begin, request.length - 1), request.begin + request.num_tokens
