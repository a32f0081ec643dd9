"""The attention backend: one kernel for prefill, decode and verification."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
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
from ..base.attention import PagedAttention, Pictures, fresh_blocks
from .limits import limits


@dataclass(frozen=True, eq=False)
class PagedBatch:
    """Where the tokens of a pass read and write the cache; see `write_kv` and `paged_attention`."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool = True
    # The rows of pictures whose tokens see each other, and the batch in which they do.
    pictures: "tuple[Tensor, PagedBatch] | None" = None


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
            (found := Pictures.of(common)) and _of_pictures(found, common),
        )


def _both_ways(
    counts: np.ndarray, seq_lens: np.ndarray, table: Tensor, slots: Tensor
) -> PagedBatch:
    starts, lengths = (torch.tensor(it).int() for it in (np.append(0, counts.cumsum()), seq_lens))
    return PagedBatch(starts, lengths, table, slots, causal=False)


def _of_pictures(found: Pictures, common: CommonAttentionMetadata) -> tuple[Tensor, PagedBatch]:
    rows, table = torch.from_numpy(found.rows), common.block_table_tensor[found.requests]
    return rows, _both_ways(found.counts, found.seq_lens, table, common.slot_mapping[rows])


def fresh_cache(key: Tensor, lengths: np.ndarray) -> tuple[Tensor, PagedBatch]:
    """For texts that are read whole. key: [tokens, heads, head_size]."""
    table, slots = map(torch.from_numpy, fresh_blocks(lengths, BLOCK_MULTIPLE))
    cache = key.new_zeros(int(table.max()) + 1, key.shape[1], BLOCK_MULTIPLE, 2 * key.shape[2])
    return cache, _both_ways(lengths, lengths, table, slots)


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
        self.read(out, query, cache, batch)

    def fresh_cache(self, key: Tensor, batch: PagedBatch) -> tuple[Tensor, PagedBatch]:
        return fresh_cache(key, batch.query_start_loc.diff().numpy())

    def read(self, out: Tensor, query: Tensor, cache: Tensor, batch: PagedBatch) -> None:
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
