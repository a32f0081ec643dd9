"""Prefill, decode and verification on one operator: `npu_fused_infer_attention_score`, as TND."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
import torch_npu
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from ..base.attention import PagedAttention, Pictures, fresh_blocks
from ..base.latent import AllDecodes
from . import graphs
from .limits import BLOCK_SIZE, limits

# Values of `sparse_mode`. The last two take one triangular mask of this size, whatever the lengths.
UNMASKED, CAUSAL, BAND, MASK_SIZE = 0, 3, 4, 2048
# Only the operator's second version takes sinks, and it renames these.
NAMES = "scale", "num_heads", "actual_seq_lengths", "actual_seq_lengths_kv"
NAMES_WITH_SINKS = "softmax_scale", "num_query_heads", "actual_seq_qlen", "actual_seq_kvlen"


@functools.cache
def causal_mask(device: torch.device) -> Tensor:
    return torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.int8).triu(1).to(device)


def split_cache(cache: Tensor) -> list[Tensor]:
    """Keys and values, each a contiguous [2 * blocks - 1, block, heads, size], as operators need.

    A page holds its keys and then its values, so that other pages can hold recurrent states. Seen
    as twice as many blocks, the keys are the even ones, and the values the same view one block on.
    """
    blocks, heads, _, pair = cache.shape
    halves = cache.view(2 * blocks, BLOCK_SIZE, heads, pair // 2)
    return [halves[:-1], halves[1:]]


def to_slots(slot_mapping: Tensor, spacing: int) -> Tensor:
    """vLLM marks padding with -1. Here it goes to block 0, which belongs to no request."""
    slots = slot_mapping.clamp(min=0).int()
    return slots if spacing == 1 else slots + slots // BLOCK_SIZE * BLOCK_SIZE


def write(key: Tensor, value: Tensor, caches: list[Tensor], slots: Tensor) -> None:
    """key, value: [tokens, heads, size]. slots: [tokens], from `to_slots`."""
    torch_npu.npu_scatter_pa_kv_cache(
        key.contiguous(), value.contiguous(), *caches, slots, cache_mode="Norm"
    )


@dataclasses.dataclass
class Batch(AllDecodes):
    """One step's attention metadata. The operator takes its lengths as lists, not tensors."""

    query_ends: list[int]
    seq_lens: list[int]
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool = True
    # The rows of pictures whose tokens see each other, and the batch in which they do.
    pictures: "tuple[Tensor, Batch] | None" = None

    def attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
        **more: Any,
    ) -> Tensor:
        """query: [tokens, heads, size]. keys, values: from `split_cache`. A window of 0 is none."""
        masking: dict[str, Any] = {"sparse_mode": CAUSAL, "atten_mask": causal_mask(query.device)}
        if window:
            # A window counts the query's own token, and `pre_tokens` only those before it.
            masking |= {"sparse_mode": BAND, "pre_tokens": window - 1, "next_tokens": 0}
            if not self.causal:
                masking["next_tokens"] = window - 1
        elif not self.causal or (len(query) == len(self.seq_lens) and sinks is None):
            # One token a request sees every key, and CANN's decoding kernel takes no mask.
            masking = {"sparse_mode": UNMASKED}
        operator, names = torch_npu.npu_fused_infer_attention_score, NAMES
        if sinks is not None:
            operator, names = torch_npu.npu_fused_infer_attention_score_v2, NAMES_WITH_SINKS
            more["learnable_sink"] = sinks.bfloat16()
        graphs.follow_lengths(names[-1], self.seq_lens)
        sizes = scale, query.shape[1], self.query_ends, self.seq_lens
        out, _ = operator(
            query.contiguous(),
            keys.flatten(2),
            values.flatten(2),
            input_layout="TND",
            num_key_value_heads=keys.shape[2],
            block_table=self.block_table,
            block_size=BLOCK_SIZE,
            **dict(zip(names, sizes, strict=True)),
            **masking,
            **more,
        )
        return out


class BatchBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    # From one block's keys to the next one's, in blocks. See `split_cache`.
    spacing = 2

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        settings = self.vllm_config.scheduler_config
        count = settings.max_num_batched_tokens + settings.max_num_seqs
        # These are rewritten in place, since the graphs of this builder's layers read them.
        self.slots = torch.zeros(count, dtype=torch.int32, device=self.device)
        self.seq_lens: list[int] = []
        self.table: Tensor | None = None
        causal_mask(self.slots.device)  # It is copied to the device, which a capture forbids.

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Batch:
        common = common_attn_metadata
        # A request that only pads a graph has no tokens or length, but the graph has room for it.
        rows = np.diff(common.query_start_loc_cpu.numpy())
        rows[rows == 0] = common.max_query_len
        # On this backend the upper bound is exact: see `runner.py`. DFlash captures without one.
        bound = common.seq_lens_cpu_upper_bound
        lengths = rows if bound is None else bound.numpy()[: len(rows)]
        self.seq_lens[:] = np.maximum(lengths, rows).tolist()
        slots = self.slots[: len(common.slot_mapping)]
        slots.copy_(to_slots(common.slot_mapping, self.spacing))
        blocks = common.block_table_tensor
        if self.table is None:
            count = self.vllm_config.scheduler_config.max_num_seqs
            self.table = blocks.new_zeros(count, blocks.shape[1])
        table = torch.mul(blocks, self.spacing, out=self.table[: len(blocks)])
        batch = Batch(rows.cumsum().tolist(), self.seq_lens, table, slots, common.causal)
        if found := Pictures.of(common):
            places, requests = (async_tensor_h2d(it, self.device) for it in found[:2])
            lengths = found.counts.cumsum().tolist(), found.seq_lens.tolist()
            batch.pictures = places, Batch(*lengths, table[requests], slots[places], causal=False)
        return batch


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


class AscendAttention(PagedAttention):
    limits = limits

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The config was checked already, but a model may give a layer sizes of its own.
        limits.enforce(limits.of_soft_cap(self.soft_cap))
        limits.enforce(limits.of_heads(self.num_heads, self.num_kv_heads, self.head_size))
        limits.enforce(limits.of_sinks(self.sinks is not None, self.head_size))
        if self.window >= get_current_vllm_config().model_config.max_model_len:
            self.window = 0  # It hides nothing, and would rule out CANN's decoding kernels.

    def attend(
        self, out: Tensor, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, batch: Batch
    ) -> None:
        if self.owns_cache:
            write(key, value, split_cache(cache), batch.slot_mapping)
        self.read(out, query, cache, batch)

    def read(self, out: Tensor, query: Tensor, cache: Tensor, batch: Batch) -> None:
        keys, values = split_cache(cache)
        out.copy_(batch.attend(query, keys, values, self.scale, self.window, self.sinks))

    def fresh_cache(self, key: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
        lengths, spacing = np.diff([0, *batch.query_ends]), BatchBuilder.spacing
        blocks = fresh_blocks(lengths, BLOCK_SIZE)
        cache = key.new_zeros(blocks[0].max() + 1, key.shape[1], BLOCK_SIZE, 2 * key.shape[2])
        table, slots = (async_tensor_h2d(it, key.device) for it in blocks)
        places = table * spacing, to_slots(slots, spacing)
        return cache, Batch(batch.query_ends, lengths.tolist(), *places, causal=False)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        write(key, value, split_cache(kv_cache), to_slots(slot_mapping, BatchBuilder.spacing))
