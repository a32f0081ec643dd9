"""Prefill, decode and verification on one operator: `npu_fused_infer_attention_score`, as TND."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from ...runtime import logger
from ..attention import PagedAttention
from ..latent import AllDecodes
from .graphs import Graph
from .limits import BLOCK_SIZE, HEAD_SIZE, limits

# Docs, "sparse_mode": mode 3 is causal, and takes this one mask whatever the lengths.
CAUSAL, MASK_SIZE = 3, 2048


@functools.cache
def _mask(device: torch.device) -> Tensor:
    return torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.int8).triu(1).to(device)


def split_cache(cache: Tensor, sizes: tuple[int, int]) -> list[Tensor]:
    """A layer's memory as two [blocks, block, heads, size] tensors, since each must be contiguous.

    A block is then not where the host thinks. That is safe with one cache group, which the platform
    ensures: only with several does the host copy or clear blocks.
    """
    count = cache.numel() // sum(sizes)
    parts = zip(cache.view(-1).split([count * size for size in sizes]), sizes, strict=True)
    return [part.view(len(cache), BLOCK_SIZE, -1, size) for part, size in parts]


def write(key: Tensor, value: Tensor, caches: list[Tensor], slots: Tensor) -> None:
    """From [rows, heads, size]. The docs allow no slot of -1, so padding takes slot 0.

    That is in block 0, which belongs to no request.
    """
    torch_npu.npu_scatter_pa_kv_cache(
        key.contiguous(), value.contiguous(), *caches, slots, cache_mode="Norm"
    )


@dataclasses.dataclass
class Batch(AllDecodes):
    """The operator takes lengths as lists. These are the host's own, so no step waits for them."""

    query_ends: list[int]
    seq_lens: list[int]
    block_table: Tensor
    slot_mapping: Tensor

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, **more: Any) -> Tensor:
        out, _ = torch_npu.npu_fused_infer_attention_score(
            query.contiguous(),
            keys.flatten(2),
            values.flatten(2),
            input_layout="TND",
            num_heads=query.shape[1],
            num_key_value_heads=keys.shape[2],
            actual_seq_lengths=self.query_ends,
            actual_seq_lengths_kv=self.seq_lens,
            block_table=self.block_table,
            block_size=BLOCK_SIZE,
            sparse_mode=CAUSAL,
            atten_mask=_mask(query.device),
            **more,
        )
        return out


class BatchBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        settings = self.vllm_config.scheduler_config
        count = settings.max_num_batched_tokens + settings.max_num_seqs
        # A graph reads its slots from here.
        self.slots = torch.zeros(count, dtype=torch.int64, device=self.device)
        _mask(self.slots.device)  # Not for the first time in a graph.

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Batch:
        common = common_attn_metadata
        # A request that only pads a graph has no rows or length, but the graph has rows for it.
        rows = np.diff(common.query_start_loc_cpu.numpy())
        rows[rows == 0] = common.max_query_len
        seq_lens = np.maximum(common.seq_lens_cpu_upper_bound.numpy()[: len(rows)], rows).tolist()
        Graph.seq_lens = seq_lens
        given = common.slot_mapping
        slots = torch.clamp(given, min=0, out=self.slots[: len(given)])  # Once for all layers.
        return Batch(rows.cumsum().tolist(), seq_lens, common.block_table_tensor, slots)


class AscendAttentionBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return AscendAttention

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [BLOCK_SIZE]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return dataclasses.replace(spec, state_content_bytes=2 * HEAD_SIZE * spec.dtype.itemsize)


class AscendAttention(PagedAttention):
    limits = limits

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.soft_cap:
            limits.refuse("capped attention scores")
        limits.enforce(limits.of_heads(self.num_heads, self.num_kv_heads, self.head_size))
        max_model_len = get_current_vllm_config().model_config.max_model_len
        limits.enforce(limits.of_window(self.window, max_model_len))
        if self.head_size < HEAD_SIZE:
            _say_padded(self.head_size)

    def attend(
        self, out: Tensor, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, batch: Batch
    ) -> None:
        if spare := HEAD_SIZE - self.head_size:
            query, key, value = (F.pad(x, (0, spare)) for x in (query, key, value))
        keys, values = split_cache(cache, (HEAD_SIZE, HEAD_SIZE))
        if self.owns_cache:
            write(key, value, [keys, values], batch.slot_mapping)
        out.copy_(batch.attend(query, keys, values, scale=self.scale)[..., : self.head_size])


@functools.cache
def _say_padded(head_size: int) -> None:
    logger.info(
        "The NPU takes heads of %d, so those of %d are padded, in the KV cache too.",
        HEAD_SIZE,
        head_size,
    )
