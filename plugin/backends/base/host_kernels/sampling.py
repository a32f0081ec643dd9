"""Gumbel-max sampling with vLLM's noise, so that a seed means the same on every device.

The noise for a token comes from MurmurHash3 (x86, 32 bits) of the seed, position and token id.
"""

import math
from typing import Any

import numpy as np
from torch import Tensor

from .implementation import Array, replaces

# vLLM's constants: what it adds to a drafter's positions, and its second hash's seed.
DRAFT_SALT = 1 << 30
HIGH_WORD_DOMAIN = 0x9E3779B9


def _rotate(x: Array, by: int) -> Array:
    return x << by | x >> (32 - by)


def _hash(domain: int, seed: int, position: int, vocab_size: int) -> Array:
    prefix = np.array([[word & 0xFFFFFFFF] for word in (seed, seed >> 32, position)], np.uint32)
    digest = np.array([domain], np.uint32)
    for word in (*prefix, np.arange(vocab_size, dtype=np.uint32)):
        digest = _rotate(digest ^ _rotate(word * 0xCC9E2D51, 15) * 0x1B873593, 13) * 5 + 0xE6546B64
    digest ^= 16  # The length of the key in bytes.
    digest = (digest ^ digest >> 16) * 0x85EBCA6B
    digest = (digest ^ digest >> 13) * 0xC2B2AE35
    return digest ^ digest >> 16


def noise(seed: int, position: int, vocab_size: int, double: bool) -> Array:
    bits = _hash(0, seed, position, vocab_size)
    if double:
        high = _hash(HIGH_WORD_DOMAIN, seed, position, vocab_size).astype(np.uint64)
        uniform = (((high << 32 | bits) >> 11) + 0.5) * 2.0**-53
        return -np.log(-np.log(np.minimum(uniform, 1 - 2.0**-53)))
    uniform = (bits.astype(np.float32) + 0.5) * 2.0**-32
    return -np.log(-np.log1p(-np.minimum(uniform, 1 - 2.0**-24)))


@replaces(
    "gpu.sample.gumbel._gumbel_sample_kernel",
    ignores="logits_cache_col logits_cache_source logits_cache_row_mapping PER_TOKEN_COL HAS_BIAS",
)
def gumbel_sample(
    grid: Any,
    local_argmax: Array,
    local_max: Tensor,
    logits_cache: Tensor | None,
    logits: Tensor,
    bias: Tensor | None,
    expanded_idx_mapping: Array,
    seeds: Array,
    pos: Array,
    temp: Tensor,
    vocab_size: int,
    IS_DRAFTING: bool,
    APPLY_TEMPERATURE: bool,
    USE_FP64: bool,
) -> None:
    """vLLM's kernel gives a winner for each block of the vocabulary. Here block 0 has the row's."""
    if logits_cache is not None:
        raise NotImplementedError("Caching draft logits is not implemented.")
    best = local_max.numpy()
    best[:] = -math.inf
    for row, req_index in enumerate(expanded_idx_mapping.tolist()):
        scores = (logits[row] if bias is None else logits[row] + bias[row]).float().numpy()
        if req_index >= 0 and (temperature := temp.numpy()[req_index]):
            if APPLY_TEMPERATURE:
                scores = scores / temperature
            position = int(pos[row]) + DRAFT_SALT * IS_DRAFTING
            scores = scores + noise(int(seeds[req_index]), position, vocab_size, USE_FP64)
        local_argmax[row, 0] = scores.argmax()
        best[row, 0] = scores[local_argmax[row, 0]]


@replaces("gpu.sample.gumbel._gumbel_combine_kernel", ignores="num_blocks PADDED_NUM_BLOCKS")
def gumbel_combine(
    grid: Any,
    local_argmax: Array,
    local_max: Tensor,
    sampled: Array,
) -> None:
    sampled[:] = local_argmax[np.arange(len(sampled)), local_max.numpy().argmax(axis=1)]
