"""The attention backend: one kernel for prefill, decode and verification."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from ...ops.cpu import kernels
from ...ops.cpu.arguments import BLOCK_MULTIPLE
from ...ops.cpu.decoder import PagedBatch
from ..base.attention import PagedAttention
from .limits import limits


class CpuAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM's name for every backend that is not its own.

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

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # vLLM's is abstract.
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> PagedBatch:
        common = common_attn_metadata
        return self.batch_class(
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            common.slot_mapping,
            common.causal,
        )


class CpuAttention(PagedAttention):
    limits = limits

    def attend(
        self,
        out: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        batch: PagedBatch,
    ) -> None:
        if self.owns_cache:
            self.do_kv_cache_update(None, key, value, cache, batch.slot_mapping)
        kernels.paged_attention(
            out.flatten(1),
            query.flatten(1),
            cache,
            batch.query_start_loc,
            batch.seq_lens,
            batch.block_table,
            self.scale,
            self.soft_cap,
            self.window,
            batch.causal,
            None if self.sinks is None else self.sinks.float(),
        )

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        kernels.write_kv(kv_cache, key.flatten(1), value.flatten(1), slot_mapping)
