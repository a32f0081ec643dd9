"""Latent attention on the same operator, which takes the rotary parts separately."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from vllm.utils.math_utils import next_power_of_2

from ..latent import LatentAttention
from .attention import AscendAttentionBackend, Batch, split_cache, to_slots, write
from .limits import LATENT_SIZES, limits


def attend(batch: Batch, query: tuple[Tensor, ...], caches: list[Tensor], scale: float) -> Tensor:
    """query: its latent and its rotary part, each [rows, heads, size]. caches: the same two."""
    (latents, rotary_keys), heads = caches, query[0].shape[1]
    if spare := next_power_of_2(heads) - heads:  # The operator takes no other count.
        query = tuple(F.pad(part, (0, 0, 0, spare)) for part in query)
    rotary: dict[str, Any] = {
        "query_rope": query[1].contiguous(),
        "key_rope": rotary_keys.flatten(2),
    }
    return batch.attend(query[0], latents, latents, scale=scale, **rotary)[:, :heads].contiguous()


class AscendLatentBackend(AscendAttentionBackend):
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
        write(latent[:, None], rotary_key, split_cache(cache, LATENT_SIZES), to_slots(slot_mapping))

    def forward_mqa(
        self, query: tuple[Tensor, Tensor], cache: Tensor, batch: Batch, layer: Any
    ) -> tuple[Tensor, None]:
        return attend(batch, query, split_cache(cache, LATENT_SIZES), self.scale), None
