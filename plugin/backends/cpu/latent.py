"""Latent attention on the paged kernel.

A token's latent vector and rotary key serve as both its key and its value. The kernel wants keys
transposed, so the cache holds them twice.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..base.latent import AllDecodes, LatentAttention
from .attention import BatchBuilder, CpuAttentionBackend, PagedBatch


class LatentBatch(PagedBatch, AllDecodes):
    pass


class LatentBatchBuilder(BatchBuilder):
    batch_class = LatentBatch


class CpuLatentBackend(CpuAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return CpuLatentAttention

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return LatentBatchBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        size = 2 * spec.head_size * spec.dtype.itemsize
        return dataclasses.replace(spec, state_content_bytes=size)


class CpuLatentAttention(LatentAttention):
    def do_kv_cache_update(
        self, latent: Tensor, rotary_key: Tensor, cache: Tensor, slot_mapping: Tensor, *_: Any
    ) -> None:
        key = torch.cat([latent, rotary_key.flatten(1)], dim=1)
        ops.write_kv(cache[:, None], key, key, slot_mapping)

    def forward_mqa(
        self, parts: tuple[Tensor, Tensor], cache: Tensor, batch: PagedBatch, layer: Any
    ) -> tuple[Tensor, None]:
        query = torch.cat(parts, dim=2)
        out = torch.zeros_like(query)
        tables = batch.query_start_loc, batch.seq_lens, batch.block_table
        ops.paged_attention(
            out.flatten(1), query.flatten(1), cache[:, None], *tables, self.scale, 0.0, 0
        )
        return out[..., : self.latent_size], None
