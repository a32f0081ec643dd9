"""The CPU backend's own limits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...ops.cpu.arguments import BLOCK_MULTIPLE
from ..limits import Limit, Limits

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class CpuLimits(Limits):
    backend = "CPU"
    recurrent_models = ("lfm2",)

    def of_engine(self, config: VllmConfig) -> Iterator[Limit]:
        yield from super().of_engine(config)
        yield (
            config.cache_config.block_size % BLOCK_MULTIPLE,
            f"a block size of {config.cache_config.block_size}",
            f"Set --block-size to a multiple of {BLOCK_MULTIPLE}",
        )


limits = CpuLimits()
