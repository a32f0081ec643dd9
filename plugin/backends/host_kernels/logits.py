"""The sampling options that change logits in place.

`req_indices` gives each row's request. A row's depth is how many of this step's drafts precede
the token that it predicts. Those drafts are the inputs of the last `depth` rows, its own included.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .twin import Array, replaces


def drafts_before(row: int, inputs: Array, depths: Array) -> Array:
    return inputs[row + 1 - depths[row] : row + 1]


def _bits(words: Array, count: int) -> Array:
    return np.unpackbits(words.view(np.uint8), count=count, bitorder="little").view(bool)


@replaces("gpu.sample.gumbel._temperature_kernel")
def temperature(
    grid: Any,
    logits: Tensor,
    _stride: int,
    req_indices: Array,
    values: Tensor,
    _vocab: int,
    **_: Any,
) -> None:
    chosen = values[req_indices, None]
    logits /= torch.where(chosen == 0, 1, chosen)


@replaces("gpu.sample.min_p._min_p_kernel")
def min_p(
    grid: Any,
    logits: Tensor,
    _stride: int,
    req_indices: Array,
    values: Tensor,
    _vocab: int,
    **_: Any,
) -> None:
    floor = logits.amax(dim=1, keepdim=True) + values[req_indices, None].log()
    logits.masked_fill_(logits < floor, -math.inf)


@replaces("vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p")
def top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None, **_: Any) -> Tensor:
    """vLLM's torch version sorts every row with its indices, which takes as long as drafting.

    It also applies top-p to rows that did not ask for it, where rounding can remove tokens.
    """
    if k is None and p is None:
        return logits
    count, vocab_size = logits.shape
    limits = [vocab_size] * count if k is None else k.tolist()
    shares = [1.0] * count if p is None else p.tolist()
    for scores, limit, share in zip(logits.numpy(), limits, shares, strict=True):
        if limit < vocab_size:
            scores[scores < np.partition(scores, -limit)[-limit]] = -math.inf
        if share < 1 and len(ranked := np.sort(scores[np.isfinite(scores)])[::-1]):
            mass = np.exp(ranked - ranked[0]).cumsum(dtype=np.float64)
            kept = ranked[: 1 + np.searchsorted(mass, share * mass[-1])]
            # Of the tokens tied at the edge, only as many stay as the share needs.
            tied = np.flatnonzero(scores == kept[-1])
            scores[tied[: len(tied) - np.count_nonzero(kept == kept[-1])]] = -math.inf
            scores[scores < kept[-1]] = -math.inf
    return logits


@replaces("gpu.sample.penalties._bincount_kernel")
def bincount(
    grid: Any,
    req_indices: Array,
    all_token_ids: Array,
    _tokens_stride: int,
    prompt_lens: Array,
    prefill_lens: Array,
    prompt_masks: Array,
    _masks_stride: int,
    output_counts: Array,
    _counts_stride: int,
    **_: Any,
) -> None:
    for req_index in req_indices:
        prompt, output = np.split(
            all_token_ids[req_index, : prefill_lens[req_index]], [prompt_lens[req_index]]
        )
        np.bitwise_or.at(prompt_masks[req_index], prompt // 32, np.int32(1) << prompt % 32)
        np.add.at(output_counts[req_index], output, 1)


@replaces("gpu.sample.penalties._penalties_kernel")
def penalties(
    grid: Any,
    logits: Tensor,
    _stride: int,
    req_indices: Array,
    inputs: Array,
    depths: Array,
    repetition: Tensor,
    frequency: Tensor,
    presence: Tensor,
    prompt_masks: Array,
    _masks_stride: int,
    output_counts: Array,
    _counts_stride: int,
    vocab_size: int,
    **_: Any,
) -> None:
    for row, (scores, req_index) in enumerate(zip(logits.numpy(), req_indices, strict=True)):
        scale, per_use, if_used = (p.numpy()[req_index] for p in (repetition, frequency, presence))
        if (scale, per_use, if_used) == (1, 0, 0):
            continue
        counts = output_counts[req_index].astype(np.float32)
        drafts = drafts_before(row, inputs, depths)
        np.add.at(counts, drafts[drafts >= 0], 1)
        seen = np.flatnonzero(_bits(prompt_masks[req_index], vocab_size) | (counts > 0))
        scores[seen] *= np.where(scores[seen] > 0, 1 / scale, scale)
        scores -= per_use * counts
        scores -= if_used * (counts > 0)


@replaces("gpu.sample.logit_bias._bias_kernel")
def bias(
    grid: Any,
    logits: Tensor,
    _stride: int,
    _vocab: int,
    req_indices: Array,
    num_allowed: Array,
    allowed_ids: Array,
    _allowed_stride: int,
    num_biased: Array,
    biased_ids: Array,
    _biased_stride: int,
    biases: Tensor,
    _biases_stride: int,
    positions: Array,
    min_lens: Array,
    num_stops: Array,
    may_stop_if_stuck: Array,
    stop_ids: Array,
    _stops_stride: int,
    **_: Any,
) -> None:
    for scores, req_index, position in zip(logits.numpy(), req_indices, positions, strict=True):
        if len(allowed := allowed_ids[req_index, : num_allowed[req_index]]):
            kept = scores[allowed]
            scores[:] = -math.inf
            scores[allowed] = kept
        count = num_biased[req_index]
        scores[biased_ids[req_index, :count]] += biases.numpy()[req_index, :count]
        if position + 1 < min_lens[req_index]:
            stops = stop_ids[req_index, : num_stops[req_index]]
            kept = scores[stops]
            scores[stops] = -math.inf
            if may_stop_if_stuck[req_index] and scores.max() == -math.inf:
                scores[stops] = np.where(np.isfinite(kept), kept, -math.inf)


@replaces("gpu.sample.bad_words._bad_words_kernel")
def bad_words(
    grid: Any,
    logits: Tensor,
    _stride: int,
    req_indices: Array,
    word_tokens: Array,
    _words_stride: int,
    word_starts: Array,
    _starts_stride: int,
    num_words: Array,
    all_token_ids: Array,
    _tokens_stride: int,
    prompt_lens: Array,
    total_lens: Array,
    inputs: Array,
    depths: Array,
) -> None:
    for row, req_index in enumerate(req_indices):
        if not num_words[req_index]:
            continue
        longest = np.diff(word_starts[req_index, : num_words[req_index] + 1]).max()
        output = all_token_ids[req_index, prompt_lens[req_index] : total_lens[req_index]][-longest:]
        text = np.append(output, drafts_before(row, inputs, depths))
        for word in np.split(
            word_tokens[req_index], word_starts[req_index, 1 : num_words[req_index] + 1]
        )[:-1]:
            if np.array_equal(word[:-1], text[max(0, len(text) + 1 - len(word)) :]):
                logits[row, word[-1]] = -math.inf


@replaces("gpu.structured_outputs._apply_grammar_bitmask_kernel")
def apply_grammar_bitmask(
    grid: Any,
    logits: Tensor,
    _stride: int,
    places: Array,
    cu_num_logits: Array,
    masks: Array,
    _masks_stride: int,
    vocab_size: int,
    MASK_STRIDE: int,
    **_: Any,
) -> None:
    for mask, place in zip(masks, places, strict=True):
        request, depth = divmod(place, MASK_STRIDE)
        row = cu_num_logits[request] + depth
        if row < cu_num_logits[request + 1]:
            logits[row].masked_fill_(torch.from_numpy(~_bits(mask, vocab_size)), -math.inf)
