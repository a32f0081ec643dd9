"""Runs a drafter that each tensor-parallel rank holds whole."""

import contextlib
import copy
from collections.abc import Iterator

from vllm.config import SpeculativeConfig
from vllm.distributed import parallel_state

from ..config.ranks import is_replicated


@contextlib.contextmanager
def own_group(spec: SpeculativeConfig) -> Iterator[None]:
    """Layers read a global group, so a replicated drafter is built and run with it swapped."""
    if not is_replicated(spec):
        yield
        return
    # A group of one runs no collective, so it needs no process group of its own.
    group = parallel_state.get_tp_group()
    parallel_state._TP = alone = copy.copy(group)
    alone.ranks, alone.world_size, alone.rank_in_group = [group.rank], 1, 0
    try:
        yield
    finally:
        parallel_state._TP = group
