"""Latent attention on the same operator, which takes the rotary parts separately."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from vllm.utils.math_utils import next_power_of_2

from ..base.latent import LatentAttention
from .attention import AscendAttentionBackend, Batch, BatchBuilder, to_slots, write
from .limits import BLOCK_SIZE, LATENT_SIZES, limits


def split_cache(cache: Tensor) -> list[Tensor]:
    """All the latent parts and then all the rotary ones, since each must be contiguous.

    A block is then not where vLLM thinks. That is safe with one cache group, which the platform
    ensures for all but hybrids: only with several does vLLM copy or clear blocks.
    """
    count = cache.numel() // sum(LATENT_SIZES)
    parts = cache.view(-1).split([count * size for size in LATENT_SIZES])
    return [part.view(len(cache), BLOCK_SIZE, 1, -1) for part in parts]


def attend(batch: Batch, query: tuple[Tensor, ...], caches: list[Tensor], scale: float) -> Tensor:
    """query: its latent and its rotary part, each [tokens, heads, size]. caches: the same two."""
    (latents, rotary_keys), heads = caches, query[0].shape[1]
    if spare := next_power_of_2(heads) - heads:  # The operator takes no other count.
        query = tuple(F.pad(part, (0, 0, 0, spare)) for part in query)
    rotary: dict[str, Any] = {
        "query_rope": query[1].contiguous(),
        "key_rope": rotary_keys.flatten(2),
    }
    return batch.attend(query[0], latents, latents, scale, **rotary)[:, :heads].contiguous()


class LatentBuilder(BatchBuilder):
    spacing = 1


class AscendLatentBackend(AscendAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return LatentBuilder

    @staticmethod
    def get_impl_cls() -> type:
        return AscendLatentAttention

    @classmethod
    def is_mla(cls) -> bool:
        return True


class AscendLatentAttention(LatentAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        sizes = self.latent_size, self.head_size - self.latent_size
        limits.enforce(limits.of_latent_heads(self.num_heads, sizes))

    def do_kv_cache_update(
        self, latent: Tensor, rotary_key: Tensor, cache: Tensor, slot_mapping: Tensor, *_: Any
    ) -> None:
        write(latent[:, None], rotary_key, split_cache(cache), to_slots(slot_mapping, 1))

    def forward_mqa(
        self, query: tuple[Tensor, Tensor], cache: Tensor, batch: Batch, layer: Any
    ) -> tuple[Tensor, None]:
        return attend(batch, query, split_cache(cache), self.scale), None
