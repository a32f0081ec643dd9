"""Gives a draft layer a block size that its own attention backend can run."""

import dataclasses
import functools
import math
from typing import Any

from .base import ALL_BACKENDS, Patch


def _with_runnable_blocks(lookup: Any) -> Any:
    @functools.wraps(lookup)
    def get_kv_cache_config(self: Any, vllm_config: Any) -> Any:
        config = lookup(self, vllm_config)
        if config is None or not self.is_draft_layer:
            return config
        spec = config.spec
        runnable = self.attn_backend.get_supported_kernel_block_sizes_for_layers(
            spec, [self.layer_name]
        )
        # The smallest multiple of the target's block size that splits into whole kernel blocks.
        # Any other size would make prefix-cache hits coarser.
        block_size = min(
            (math.lcm(spec.block_size, getattr(size, "base", size)) for size in runnable),
            default=spec.block_size,
        )
        if block_size == spec.block_size:
            return config
        return dataclasses.replace(config, spec=dataclasses.replace(spec, block_size=block_size))

    return get_kv_cache_config


PATCH = Patch(
    name="draft_block_size",
    target="vllm.model_executor.layers.attention.attention:Attention.get_kv_cache_config",
    parameters=("self", "vllm_config"),
    backends=ALL_BACKENDS,
    why="vLLM gives every full-attention layer --block-size, which suits the target's backend.",
    remove_when="vLLM asks a draft layer's backend for its block size.",
    replace=_with_runnable_blocks,
    process="worker",
)
