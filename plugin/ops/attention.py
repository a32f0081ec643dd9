"""Causal attention over a paged KV cache.

The cache has vLLM's shape, [blocks, kv_heads, block_size, 2 * head_size]. Inside it, each
(block, head) page holds its keys as [head_size, block_size] and then its values as
[block_size, head_size]. Queries, keys, values and outputs are [tokens, heads * head_size].
"""

import torch
from torch import Tensor

from .registry import op


def _keys_and_values(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Two views of the cache, each [blocks, block_size, kv_heads, head_size]."""
    block_size = cache.shape[2]
    keys, values = cache.flatten(2).chunk(2, dim=2)
    return (
        keys.unflatten(2, (-1, block_size)).permute(0, 3, 1, 2),
        values.unflatten(2, (block_size, -1)).permute(0, 2, 1, 3),
    )


@op("cache")
def write_kv(cache: Tensor, key: Tensor, value: Tensor, slot_mapping: Tensor) -> None:
    """Stores each token at its slot, block * block_size + offset. Negative slots are skipped."""
    real = slot_mapping >= 0
    blocks, offsets = slot_mapping[real] // cache.shape[2], slot_mapping[real] % cache.shape[2]
    for stored, new in zip(_keys_and_values(cache), (key, value), strict=True):
        stored[blocks, offsets] = new[real].unflatten(1, stored.shape[2:])


@op("out")
def paged_attention(
    out: Tensor,
    query: Tensor,
    cache: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    scale: float,
    soft_cap: float,
    window: int,
    causal: bool = True,
    sinks: Tensor | None = None,
) -> None:
    """Attends from the last tokens of each request, whose own keys are already in the cache.

    query_start_loc: [requests + 1] int32, where each request's tokens start.
    seq_lens: [requests] int32, the length of each request with those tokens.
    block_table: [requests, width] int32.
    soft_cap: scores become soft_cap * tanh(score / soft_cap); 0 for none.
    window: how many tokens each query sees, itself included; 0 for all.
    causal: if false, a query also sees the tokens after it, as far as the window reaches.
    sinks: [heads] float32, a score that takes its share of each softmax, and has no value.

    A key or value that a query does not see has no effect on it, even if it is infinite or NaN.
    """
    _, kv_heads, block_size, _ = cache.shape
    keys, values = _keys_and_values(cache)
    starts = query_start_loc.tolist()
    for table, length, begin, end in zip(
        block_table, seq_lens.tolist(), starts[:-1], starts[1:], strict=True
    ):
        first = length - (end - begin)
        oldest = max(0, first + 1 - window) if window else 0
        positions = torch.arange(oldest, length)
        slots = table[positions // block_size], positions % block_size
        # Each is [kv_heads, positions, head_size].
        key, value = (stored[slots].float().transpose(0, 1) for stored in (keys, values))
        # A token at a time: a mask would multiply a later token's infinity by zero, giving NaN.
        for row, stop in enumerate(range(first + 1 - oldest, length + 1 - oldest), begin):
            seen = slice(max(0, stop - window) if window else 0, stop)
            if not causal:
                seen = slice(seen.start, stop + window - 1 if window else None)
            scores = query[row].float().view(kv_heads, -1, key.shape[-1]) @ key[:, seen].mT * scale
            if soft_cap:
                scores = soft_cap * torch.tanh(scores / soft_cap)
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(kv_heads, -1, 1)], -1)
            weights = scores.softmax(-1)[..., : key[:, seen].shape[1]]
            out[row] = (weights @ value[:, seen]).flatten()
