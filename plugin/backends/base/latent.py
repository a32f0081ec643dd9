"""Latent attention (MLA) in its absorbed form, which serves prompts as well as decoding.

Queries are projected into the latent space and attend to the cache as one shared head. Expanding a
prompt's keys takes less arithmetic, but a second kernel: Ascend's `latent_layer` does that.
"""

from typing import Any

from torch import Tensor
from vllm.v1.attention.backend import MLAAttentionImpl
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend


class AllDecodes:
    """Mixed into attention metadata, it sends every token down vLLM's absorbed path."""

    slot_mapping: Tensor
    # vLLM asks only that these are there.
    num_decodes, num_prefills, decode = 1, 0, True

    @property
    def num_actual_tokens(self) -> int:
        return len(self.slot_mapping)

    num_decode_tokens = num_actual_tokens


class LatentAttention(MLAAttentionImpl):
    def __init__(
        self, num_heads: int, head_size: int, scale: float, *, kv_lora_rank: int, **_: Any
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.latent_size = kv_lora_rank


class NoPrefill(MLAPrefillBackend):
    """vLLM wants a backend for expanded keys, though no token reaches it."""

    @staticmethod
    def get_name() -> str:
        return "ABSORBED"

    def run_prefill_new_tokens(self, *args: Any, **kwargs: Any) -> Tensor:
        raise NotImplementedError

    run_prefill_context_chunk = run_prefill_new_tokens
