"""What the CPU and Ascend attention layers share."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor
from vllm.v1.attention.backend import AttentionImpl, CommonAttentionMetadata

from .limits import Limits


def fresh_blocks(lengths: np.ndarray, block_size: int) -> tuple[np.ndarray, np.ndarray]:
    """For texts in a cache of their own: the block table, and each token's slot."""
    counts = -(-lengths // block_size)
    firsts = counts.cumsum() - counts
    table = np.minimum(firsts[:, None] + np.arange(counts.max()), counts.sum() - 1)
    gaps = firsts * block_size - (lengths.cumsum() - lengths)
    return table.astype(np.int32), np.arange(lengths.sum()) + gaps.repeat(lengths)


class Pictures(NamedTuple):
    """Those in a step whose tokens see each other, as Gemma's do. Each counts as a request."""

    rows: np.ndarray
    # For each: its request, its number of rows, and the length of the text up to its end.
    requests: np.ndarray
    counts: np.ndarray
    seq_lens: np.ndarray

    @classmethod
    def of(cls, common: CommonAttentionMetadata) -> "Pictures | None":
        found = []
        for request, spans in (common.mm_req_doc_ranges or {}).items():
            for first, last in spans:
                start, stop = common.query_start_loc_cpu[request : request + 2].tolist()
                length = int(common.seq_lens_cpu_upper_bound[request])
                begin, end = max(first, length - (stop - start)), min(last + 1, length)
                if begin < end:
                    found.append((np.arange(begin, end) + stop - length, request, end - begin, end))
        if not found:
            return None
        rows, *columns = zip(*found, strict=True)
        return cls(np.concatenate(rows), *map(np.array, columns))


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
        self.is_encoder = attn_type == "encoder_only"

    def attend(
        self, out: Tensor, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, batch: Any
    ) -> None:
        """Writes the KV cache, then attends. The first four are [tokens, heads, head_size]."""
        raise NotImplementedError

    def read(self, out: Tensor, query: Tensor, cache: Tensor, batch: Any) -> None:
        """Only attends."""
        raise NotImplementedError

    def fresh_cache(self, key: Tensor, batch: Any) -> tuple[Tensor, Any]:
        """An encoder keeps none. Returns one for this layer's pass, and the batch that uses it."""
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
        if self.is_encoder:
            kv_cache, attn_metadata = self.fresh_cache(key, attn_metadata)
        self.attend(out, query, key, value, kv_cache, attn_metadata)
        if attn_metadata.pictures:
            rows, batch = attn_metadata.pictures
            self.read(
                again := query.new_empty(len(rows), *out.shape[1:]), query[rows], kv_cache, batch
            )
            out[rows] = again
        return output
