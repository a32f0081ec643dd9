"""Drafts from a request's own text: what followed the latest, longest repeat of its ending.

vLLM scores a repeat of n tokens at position p as n * (max_model_len + 1) + p + 1.
"""

from typing import Any

import numpy as np

from .implementation import Array, replaces


@replaces("gpu.spec_decode.ngram.speculator._ngram_scan_kernel", ignores="MAX_N_PO2 BLOCK_L")
def find_repeats(
    grid: Any,
    token_ids: Array,
    idx_mapping: Array,
    total_len: Array,
    num_sampled: Array,
    scratch: Array,
    L: int,
    MIN_N: int,
    MAX_N: int,
) -> None:
    """vLLM's kernel gives a best score for each block of the text. This puts all in block 0."""
    scratch[: len(idx_mapping)] = 0
    for i in np.flatnonzero(num_sampled > 0):
        text = token_ids[idx_mapping[i], : total_len[idx_mapping[i]]]
        ends = np.arange(1, len(text))
        for n in range(1, min(MAX_N, len(text)) + 1):
            ends = ends[ends >= n]
            ends = ends[text[ends - n] == text[-n]]
            if n >= MIN_N and len(ends):
                scratch[i, 0] = n * (L + 1) + ends[-1] - n + 1


@replaces(
    "gpu.spec_decode.ngram.speculator._ngram_finalize_kernel",
    ignores="num_sampled N_BLOCKS K K_PO2 N_BLOCKS_PO2",
)
def copy_continuations(
    grid: Any,
    token_ids: Array,
    idx_mapping: Array,
    total_len: Array,
    last_sampled: Array,
    scratch: Array,
    drafts: Array,
    L: int,
) -> None:
    for req_index, score, row in zip(idx_mapping, scratch.max(axis=1), drafts, strict=False):
        row[:] = last_sampled[req_index]
        if score:
            start = sum(divmod(score - 1, L + 1))
            following = token_ids[req_index, start : total_len[req_index]][: len(row)]
            row[: len(following)] = following
