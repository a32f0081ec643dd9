"""The sampling options that change logits in place.

`states` gives each row's request. A row at depth d follows d drafts, which are the inputs of the d
rows up to and including itself.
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
    grid: Any, logits: Tensor, _stride: int, states: Array, values: Tensor, _vocab: int, **_: Any
) -> None:
    chosen = values[states, None]
    logits /= torch.where(chosen == 0, 1, chosen)


@replaces("gpu.sample.min_p._min_p_kernel")
def min_p(
    grid: Any, logits: Tensor, _stride: int, states: Array, values: Tensor, _vocab: int, **_: Any
) -> None:
    floor = logits.amax(dim=1, keepdim=True) + values[states, None].log()
    logits.masked_fill_(logits < floor, -math.inf)


@replaces("vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p")
def top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None, **_: Any) -> Tensor:
    """The host's torch version sorts every row with its indices, for as long as a draft takes.

    It also lets one request's top_p touch the others' rows.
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
    states: Array,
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
    for state in states:
        prompt, output = np.split(all_token_ids[state, : prefill_lens[state]], [prompt_lens[state]])
        np.bitwise_or.at(prompt_masks[state], prompt // 32, np.int32(1) << prompt % 32)
        np.add.at(output_counts[state], output, 1)


@replaces("gpu.sample.penalties._penalties_kernel")
def penalties(
    grid: Any,
    logits: Tensor,
    _stride: int,
    states: Array,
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
    for row, (scores, state) in enumerate(zip(logits.numpy(), states, strict=True)):
        scale, per_use, once = (p.numpy()[state] for p in (repetition, frequency, presence))
        if (scale, per_use, once) == (1, 0, 0):
            continue
        counts = output_counts[state].astype(np.float32)
        drafts = drafts_before(row, inputs, depths)
        np.add.at(counts, drafts[drafts >= 0], 1)
        seen = np.flatnonzero(_bits(prompt_masks[state], vocab_size) | (counts > 0))
        scores[seen] *= np.where(scores[seen] > 0, 1 / scale, scale)
        scores -= per_use * counts
        scores -= once * (counts > 0)


@replaces("gpu.sample.logit_bias._bias_kernel")
def bias(
    grid: Any,
    logits: Tensor,
    _stride: int,
    _vocab: int,
    states: Array,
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
    for scores, state, position in zip(logits.numpy(), states, positions, strict=True):
        if len(allowed := allowed_ids[state, : num_allowed[state]]):
            kept = scores[allowed]
            scores[:] = -math.inf
            scores[allowed] = kept
        count = num_biased[state]
        scores[biased_ids[state, :count]] += biases.numpy()[state, :count]
        if position + 1 < min_lens[state]:
            stops = stop_ids[state, : num_stops[state]]
            kept = scores[stops]
            scores[stops] = -math.inf
            if may_stop_if_stuck[state] and scores.max() == -math.inf:
                scores[stops] = np.where(np.isfinite(kept), kept, -math.inf)


@replaces("gpu.sample.bad_words._bad_words_kernel")
def bad_words(
    grid: Any,
    logits: Tensor,
    _stride: int,
    states: Array,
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
    for row, state in enumerate(states):
        if not num_words[state]:
            continue
        longest = np.diff(word_starts[state, : num_words[state] + 1]).max()
        output = all_token_ids[state, prompt_lens[state] : total_lens[state]][-longest:]
        text = np.append(output, drafts_before(row, inputs, depths))
        for word in np.split(word_tokens[state], word_starts[state, 1 : num_words[state] + 1])[:-1]:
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
