"""Latent attention on the same operator, which takes the rotary parts separately."""

from typing import Any

from torch import Tensor

from ..latent import LatentAttention
from .attention import AscendAttentionBackend, Batch, split_cache, write
from .limits import LATENT_SIZES, limits


class AscendLatentBackend(AscendAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return AscendLatentAttention

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return spec


class AscendLatentAttention(LatentAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        sizes = self.latent_size, self.head_size - self.latent_size
        limits.enforce(limits.of_latent_heads(self.num_heads, sizes))

    def do_kv_cache_update(
        self, latent: Tensor, rotary_key: Tensor, cache: Tensor, slot_mapping: Tensor, *_: Any
    ) -> None:
        caches = split_cache(cache, LATENT_SIZES)
        write(latent[:, None], rotary_key, caches, slot_mapping.clamp(min=0))

    def forward_mqa(
        self, query: tuple[Tensor, Tensor], cache: Tensor, batch: Batch, layer: Any
    ) -> tuple[Tensor, None]:
        latents, rotary_keys = split_cache(cache, LATENT_SIZES)
        rotary = {"query_rope": query[1].contiguous(), "key_rope": rotary_keys.flatten(2)}
        return batch.attend(query[0], latents, latents, scale=self.scale, **rotary), None
