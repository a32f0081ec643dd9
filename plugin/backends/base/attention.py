"""What the CPU and Ascend attention layers share."""

from typing import Any, ClassVar

from torch import Tensor
from vllm.v1.attention.backend import AttentionImpl

from .limits import Limits


class PagedAttention(AttentionImpl):
    limits: ClassVar[Limits]

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **extras: Any,
    ) -> None:
        if alibi_slopes is not None:
            self.limits.refuse("ALiBi attention")
        if unknown := [name for name, value in extras.items() if value is not None]:
            self.limits.refuse(f"attention with {', '.join(unknown)}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.kv_cache_dtype = kv_cache_dtype
        self.scale, self.soft_cap, self.window = scale, logits_soft_cap or 0.0, sliding_window or 0
        self.sinks, self.owns_cache = sinks, kv_sharing_target_layer_name is None

    def attend(
        self, out: Tensor, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, batch: Any
    ) -> None:
        """Writes the KV cache, then attends. The first four are [tokens, heads, head_size]."""
        raise NotImplementedError

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """Only writes them, as a DFlash head does with its context."""
        raise NotImplementedError

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # A dummy run, with no cache.
            return output.zero_()
        out = output
        # vLLM pads a head's pass to the batch of the busiest data-parallel rank.
        if (num_rows := len(attn_metadata.slot_mapping)) < len(query):
            output[num_rows:] = 0
            out, query, key, value = (it[:num_rows] for it in (out, query, key, value))
        self.attend(out, query, key, value, kv_cache, attn_metadata)
        return output
