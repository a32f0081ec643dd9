"""The CPU backend's own limits."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...ops.cpu.arguments import BLOCK_MULTIPLE
from ..base.limits import Limit, Limits, flags

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.config import VllmConfig

PIN_THREADS = "Set OMP_NUM_THREADS, and choose cores with taskset or numactl"
# These configure vLLM's own CPU build, whose worker and kernels Volley does not use.
VLLM_CPU_VARIABLES = {
    "VLLM_CPU_KVCACHE_SPACE": "Set --kv-cache-memory-bytes instead, such as 4G",
    "VLLM_CPU_OMP_THREADS_BIND": PIN_THREADS,
    "VLLM_CPU_NUM_OF_RESERVED_CPU": PIN_THREADS,
    "CPU_VISIBLE_MEMORY_NODES": "Choose memory nodes with numactl",
    "VLLM_CPU_ATTN_SPLIT_KV": "Unset it",
    "VLLM_CPU_INT4_W4A8": "Unset it",
    "VLLM_ZENTORCH_WEIGHT_PREPACK": "Unset it",
}
WEIGHT_UPDATES = (
    "init_weight_transfer_engine",
    "start_weight_update",
    "start_draft_weight_update",
    "update_weights",
    "finish_weight_update",
)


class CpuLimits(Limits):
    backend = "CPU"
    schemes = (
        *(f"compressed-tensors {kind}" for kind in ("W8A8", "W8A16", "W4A16")),
        *("GPTQ", "AWQ", "AutoRound", "FP8", "MXFP4", "NVFP4"),
        *(f"int8_per_{kind} at load" for kind in ("channel_static", "group_32")),
        *(f"int4_per_{kind} at load" for kind in ("group_32", "group_32_asym")),
    )
    refused_calls = Limits.refused_calls | dict.fromkeys(
        WEIGHT_UPDATES, ("weight updates", "Restart the engine with the new weights")
    )

    def of_engine(self, config: VllmConfig) -> Iterator[Limit]:
        yield from super().of_engine(config)
        yield (
            config.cache_config.block_size % BLOCK_MULTIPLE,
            f"a block size of {config.cache_config.block_size}",
            f"Set --block-size to a multiple of {BLOCK_MULTIPLE}",
        )
        yield from flags(config.offload_config.prefetch, "offload_group_size")
        yield from flags(config, "weight_transfer_config")

    def of_ignored(self, args: EngineArgs, config: VllmConfig) -> Iterator[Limit]:
        yield from super().of_ignored(args, config)
        for name, fix in VLLM_CPU_VARIABLES.items():
            yield os.environ.get(name), name, fix
        yield args.device_ids, "--device-ids", PIN_THREADS
        yield from flags(
            args, "cpu_offload_gb", "cudagraph_capture_sizes", "max_cudagraph_capture_size"
        )


limits = CpuLimits()
