"""The sampling options that change logits in place.

`expanded_idx_mapping` gives each row's request. `expanded_local_pos` gives its depth: how many of
this step's drafts precede the token that it predicts. Those drafts are the inputs of the last
`depth` rows, its own included.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .implementation import Array, replaces


def drafts_before(row: int, inputs: Array, depths: Array) -> Array:
    return inputs[row + 1 - depths[row] : row + 1]


def _bits(words: Array, count: int) -> Array:
    return np.unpackbits(words.view(np.uint8), count=count, bitorder="little").view(bool)


@replaces("gpu.sample.gumbel._temperature_kernel", ignores="vocab_size")
def temperature(
    grid: Any,
    logits: Tensor,
    expanded_idx_mapping: Array,
    temperature: Tensor,
) -> None:
    chosen = temperature[expanded_idx_mapping, None]
    logits /= torch.where(chosen == 0, 1, chosen)


@replaces("gpu.sample.min_p._min_p_kernel", ignores="vocab_size")
def min_p(
    grid: Any,
    logits: Tensor,
    expanded_idx_mapping: Array,
    min_p: Tensor,
) -> None:
    floor = logits.amax(dim=1, keepdim=True) + min_p[expanded_idx_mapping, None].log()
    logits.masked_fill_(logits < floor, -math.inf)


@replaces("vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p", ignores="has_topp_only_rows")
def top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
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
    expanded_idx_mapping: Array,
    all_token_ids: Array,
    prompt_len: Array,
    prefill_len: Array,
    prompt_bin_mask: Array,
    output_bin_counts: Array,
) -> None:
    for req_index in expanded_idx_mapping:
        prompt, output = np.split(
            all_token_ids[req_index, : prefill_len[req_index]], [prompt_len[req_index]]
        )
        np.bitwise_or.at(prompt_bin_mask[req_index], prompt // 32, np.int32(1) << prompt % 32)
        np.add.at(output_bin_counts[req_index], output, 1)


@replaces("gpu.sample.penalties._penalties_kernel")
def penalties(
    grid: Any,
    logits: Tensor,
    expanded_idx_mapping: Array,
    token_ids: Array,
    expanded_local_pos: Array,
    repetition_penalty: Tensor,
    frequency_penalty: Tensor,
    presence_penalty: Tensor,
    prompt_bin_mask: Array,
    output_bin_counts: Array,
    vocab_size: int,
) -> None:
    for row, (scores, req_index) in enumerate(
        zip(logits.numpy(), expanded_idx_mapping, strict=True)
    ):
        scale, per_use, if_used = (
            p.numpy()[req_index] for p in (repetition_penalty, frequency_penalty, presence_penalty)
        )
        if (scale, per_use, if_used) == (1, 0, 0):
            continue
        counts = output_bin_counts[req_index].astype(np.float32)
        drafts = drafts_before(row, token_ids, expanded_local_pos)
        np.add.at(counts, drafts[drafts >= 0], 1)
        seen = np.flatnonzero(_bits(prompt_bin_mask[req_index], vocab_size) | (counts > 0))
        scores[seen] *= np.where(scores[seen] > 0, 1 / scale, scale)
        scores -= per_use * counts
        scores -= if_used * (counts > 0)


@replaces(
    "gpu.sample.logit_bias._bias_kernel",
    ignores="vocab_size LOGITS_BLOCK_SIZE CHECK_ALL_MASKED_ROWS",
)
def bias(
    grid: Any,
    logits: Tensor,
    expanded_idx_mapping: Array,
    num_allowed_token_ids: Array,
    allowed_token_ids: Array,
    num_logit_bias: Array,
    bias_token_ids: Array,
    bias: Tensor,
    pos: Array,
    min_lens: Array,
    num_stop_token_ids: Array,
    restore_when_all_masked: Array,
    stop_token_ids: Array,
) -> None:
    for scores, req_index, position in zip(logits.numpy(), expanded_idx_mapping, pos, strict=True):
        if len(allowed := allowed_token_ids[req_index, : num_allowed_token_ids[req_index]]):
            kept = scores[allowed]
            scores[:] = -math.inf
            scores[allowed] = kept
        count = num_logit_bias[req_index]
        scores[bias_token_ids[req_index, :count]] += bias.numpy()[req_index, :count]
        if position + 1 < min_lens[req_index]:
            stops = stop_token_ids[req_index, : num_stop_token_ids[req_index]]
            kept = scores[stops]
            scores[stops] = -math.inf
            if restore_when_all_masked[req_index] and scores.max() == -math.inf:
                scores[stops] = np.where(np.isfinite(kept), kept, -math.inf)


@replaces("gpu.sample.bad_words._bad_words_kernel")
def bad_words(
    grid: Any,
    logits: Tensor,
    expanded_idx_mapping: Array,
    bad_word_token_ids: Array,
    bad_word_offsets: Array,
    num_bad_words: Array,
    all_token_ids: Array,
    prompt_len: Array,
    total_len: Array,
    input_ids: Array,
    expanded_local_pos: Array,
) -> None:
    for row, req_index in enumerate(expanded_idx_mapping):
        if not num_bad_words[req_index]:
            continue
        longest = np.diff(bad_word_offsets[req_index, : num_bad_words[req_index] + 1]).max()
        output = all_token_ids[req_index, prompt_len[req_index] : total_len[req_index]][-longest:]
        text = np.append(output, drafts_before(row, input_ids, expanded_local_pos))
        for word in np.split(
            bad_word_token_ids[req_index],
            bad_word_offsets[req_index, 1 : num_bad_words[req_index] + 1],
        )[:-1]:
            if np.array_equal(word[:-1], text[max(0, len(text) + 1 - len(word)) :]):
                logits[row, word[-1]] = -math.inf


@replaces("gpu.structured_outputs._apply_grammar_bitmask_kernel")
def apply_grammar_bitmask(
    grid: Any,
    logits: Tensor,
    logits_indices: Array,
    cu_num_logits: Array,
    bitmask: Array,
    vocab_size: int,
    MASK_STRIDE: int,
) -> None:
    for mask, place in zip(bitmask, logits_indices, strict=True):
        request, depth = divmod(place, MASK_STRIDE)
        row = cu_num_logits[request] + depth
        if row < cu_num_logits[request + 1]:
            logits[row].masked_fill_(torch.from_numpy(~_bits(mask, vocab_size)), -math.inf)
