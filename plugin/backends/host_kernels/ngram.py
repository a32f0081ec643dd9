"""Drafts from a request's own text: what followed the latest, longest repeat of its ending.

vLLM scores a repeat of n tokens at position p as n * (max_model_len + 1) + p + 1.
"""

from typing import Any

import numpy as np

from .twin import Array, replaces


@replaces("gpu.spec_decode.ngram.speculator._ngram_scan_kernel")
def find_repeats(
    grid: Any,
    all_token_ids: Array,
    _tokens_stride: int,
    req_indices: Array,
    total_lens: Array,
    num_sampled: Array,
    scores: Array,
    _scores_stride: int,
    max_model_len: int,
    shortest: int,
    longest: int,
    *_sizes: int,
    **_: Any,
) -> None:
    """vLLM's kernel gives a best score for each block of the text. This puts all in block 0."""
    scores[: len(req_indices)] = 0
    for i in np.flatnonzero(num_sampled > 0):
        text = all_token_ids[req_indices[i], : total_lens[req_indices[i]]]
        ends = np.arange(1, len(text))
        for n in range(1, min(longest, len(text)) + 1):
            ends = ends[ends >= n]
            ends = ends[text[ends - n] == text[-n]]
            if n >= shortest and len(ends):
                scores[i, 0] = n * (max_model_len + 1) + ends[-1] - n + 1


@replaces("gpu.spec_decode.ngram.speculator._ngram_finalize_kernel")
def copy_continuations(
    grid: Any,
    all_token_ids: Array,
    _tokens_stride: int,
    req_indices: Array,
    total_lens: Array,
    _num_sampled: Array,
    last_sampled: Array,
    scores: Array,
    _scores_stride: int,
    drafts: Array,
    max_model_len: int,
    *_sizes: int,
    **_: Any,
) -> None:
    for req_index, score, row in zip(req_indices, scores.max(axis=1), drafts, strict=False):
        row[:] = last_sampled[req_index]
        if score:
            start = sum(divmod(score - 1, max_model_len + 1))
            following = all_token_ids[req_index, start : total_lens[req_index]][: len(row)]
            row[: len(following)] = following
