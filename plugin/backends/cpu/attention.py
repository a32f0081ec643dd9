"""The attention backend: one kernel for prefill, decode and verification."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from ... import ops
from ...ops.cpu.arguments import BLOCK_MULTIPLE
from ...ops.cpu.decoder import PagedBatch
from .limits import limits


class CpuAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # The host's name for every backend that is not its own.

    @staticmethod
    def get_impl_cls() -> type:
        return CpuAttention

    @staticmethod
    def get_builder_cls() -> type["BatchBuilder"]:
        return BatchBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(BLOCK_MULTIPLE)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return KVCacheLayout.LBHNC, KVCacheLayout.BLHNC

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


class BatchBuilder(AttentionMetadataBuilder):
    batch_class = PagedBatch

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # The host's is abstract.
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> PagedBatch:
        common = common_attn_metadata
        return self.batch_class(
            common.query_start_loc, common.seq_lens, common.block_table_tensor, common.slot_mapping
        )


class CpuAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        **extras: Any,
    ) -> None:
        if alibi_slopes is not None:
            limits.refuse("ALiBi attention")
        if unknown := [name for name, value in extras.items() if value is not None]:
            limits.refuse(f"attention with {', '.join(unknown)}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.kv_cache_dtype = kv_cache_dtype
        self.scale, self.soft_cap, self.window = scale, logits_soft_cap or 0.0, sliding_window or 0
        self.owns_cache = kv_sharing_target_layer_name is None

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: PagedBatch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if (batch := attn_metadata) is None:  # A dummy run, with no cache.
            return output.zero_()
        if self.owns_cache:
            ops.write_kv(kv_cache, key.flatten(1), value.flatten(1), batch.slot_mapping)
        ops.paged_attention(
            output.flatten(1),
            query.flatten(1),
            kv_cache,
            batch.query_start_loc,
            batch.seq_lens,
            batch.block_table,
            self.scale,
            self.soft_cap,
            self.window,
        )
        return output
