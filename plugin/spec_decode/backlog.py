"""Tracks the text that the drafter has not read, because it was resting.

Both models share a block table, so a block can reach the prefix cache with no draft KV in it.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from vllm.v1.kv_cache_interface import MambaSpec


class Backlog:
    def __init__(self, kv_cache_manager: Any, groups: list[Any]) -> None:
        self.manager = kv_cache_manager
        self.block_sizes = {
            index: group.block_size
            for index, group in enumerate(groups)
            if not isinstance(group.distinct_specs[0], MambaSpec)
        }
        self.stale_blocks: set[int] = set()
        # For each request that is behind, its first position without draft KV.
        self.starts: dict[str, int] = {}

    def copy(self, pairs: Iterable[tuple[int, int]]) -> None:
        for source, destination in pairs:
            mark = (
                self.stale_blocks.add if source in self.stale_blocks else self.stale_blocks.discard
            )
            mark(destination)

    def admit(self, request_id: str, num_cached: int) -> None:
        """Notes where a prefix hit runs into a stale block."""
        self.starts.pop(request_id, None)
        blocks = self._blocks(request_id, 0, num_cached)
        if stale := [start for start, block in blocks if block in self.stale_blocks]:
            self.starts[request_id] = min(stale)

    def forget(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self.starts.pop(request_id, None)

    def skip(self, request_id: str, begin: int, end: int) -> None:
        """The target computes these positions, and the drafter does not."""
        if request_id not in self.starts or self._enters_a_block(begin, end):
            self.stale_blocks.update(block for _, block in self._blocks(request_id, begin, end))
        self.starts[request_id] = min(begin, self.starts.get(request_id, begin))

    def read(self, request_id: str, begin: int, end: int) -> int:
        """The drafter computes these positions too. Returns where it must start, to catch up."""
        start = min(begin, self.starts.pop(request_id, begin))
        if start < begin or self._enters_a_block(begin, end):
            self.stale_blocks.difference_update(b for _, b in self._blocks(request_id, start, end))
        return start

    def _enters_a_block(self, begin: int, end: int) -> bool:
        return any((begin - 1) // size != (end - 1) // size for size in self.block_sizes.values())

    def _blocks(self, request_id: str, begin: int, end: int) -> Iterator[tuple[int, int]]:
        """The first position and the id of each block that holds some of these positions."""
        groups = self.manager.get_blocks(request_id).blocks
        for group, size in self.block_sizes.items():
            first = begin // size
            for index, block in enumerate(groups[group][first : -(-end // size)], first):
                if not block.is_null:
                    yield index * size, block.block_id
