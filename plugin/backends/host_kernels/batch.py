"""A step's inputs, and the requests' state after it.

`req_indices` maps a request's place in the batch to its row in the runner's per-request tensors.
"""

from typing import Any

import numpy as np

from .twin import Array, replaces, spans


@replaces("gpu.input_batch._prepare_prefill_inputs_kernel")
def prepare_prefill_inputs(
    grid: Any,
    input_ids: Array,
    next_tokens: Array,
    _next_stride: int,
    num_lookahead: int,
    req_indices: Array,
    query_start_loc: Array,
    all_token_ids: Array,
    _tokens_stride: int,
    prefill_lens: Array,
    num_computed: Array,
    **_: Any,
) -> None:
    for req_index, rows in zip(req_indices, spans(query_start_loc, len(req_indices)), strict=True):
        begin = num_computed[req_index]
        if begin >= prefill_lens[req_index]:
            continue
        end = begin + rows.stop - rows.start
        input_ids[rows] = all_token_ids[req_index, begin:end]
        ahead = all_token_ids[req_index, end : min(end + num_lookahead, prefill_lens[req_index])]
        next_tokens[:, req_index] = 0
        next_tokens[: len(ahead), req_index] = ahead


@replaces("gpu.input_batch._prepare_pos_seq_lens_kernel")
def prepare_pos_seq_lens(
    grid: Any,
    positions: Array,
    seq_lens: Array,
    req_indices: Array,
    query_start_loc: Array,
    num_computed: Array,
    _max_num_reqs: int,
    **_: Any,
) -> None:
    starts = query_start_loc[: len(req_indices) + 1]
    lengths, computed = np.diff(starts), num_computed[req_indices]
    seq_lens[: len(req_indices)] = computed + lengths
    seq_lens[len(req_indices) :] = 0
    rows = np.arange(starts[0], starts[-1])
    positions[rows] = rows + np.repeat(computed - starts[:-1], lengths)


@replaces("gpu.input_batch._combine_sampled_and_draft_tokens_kernel")
def combine_sampled_and_draft_tokens(
    grid: Any,
    input_ids: Array,
    req_indices: Array,
    last_sampled: Array,
    query_start_loc: Array,
    seq_lens: Array,
    prefill_lens: Array,
    draft_tokens: Array,
    _draft_stride: int,
    cu_num_logits: Array,
    logits_indices: Array,
    NUM_NEW_SAMPLED_TOKENS: int,
    **_: Any,
) -> None:
    for i, logits in enumerate(spans(cu_num_logits, len(req_indices))):
        req_index, end, count = req_indices[i], query_start_loc[i + 1], logits.stop - logits.start
        logits_indices[logits] = np.arange(end - count, end)
        num_generated = seq_lens[i] - prefill_lens[req_index]
        if num_generated <= 0:
            continue
        if NUM_NEW_SAMPLED_TOKENS and num_generated >= count:
            input_ids[end - count] = last_sampled[req_index, 0]
        num_drafts = count - NUM_NEW_SAMPLED_TOKENS
        input_ids[end - num_drafts : end] = draft_tokens[req_index, :num_drafts]


@replaces("gpu.input_batch._expand_idx_mapping_kernel")
def expand_idx_mapping(
    grid: Any,
    req_indices: Array,
    row_req_indices: Array,
    depths: Array,
    cu_num_logits: Array,
    **_: Any,
) -> None:
    counts = np.diff(cu_num_logits)
    row_req_indices[:] = np.repeat(req_indices, counts)
    depths[:] = np.arange(len(depths)) - np.repeat(cu_num_logits[:-1], counts)


@replaces("gpu.input_batch._get_num_sampled_and_rejected_kernel")
def get_num_sampled_and_rejected(
    grid: Any,
    num_sampled: Array,
    num_rejected: Array,
    seq_lens: Array,
    cu_num_logits: Array,
    req_indices: Array,
    prefill_lens: Array,
) -> None:
    prompt_done = seq_lens[: len(req_indices)] >= prefill_lens[req_indices]
    num_sampled *= prompt_done
    num_rejected[:] = (np.diff(cu_num_logits) - num_sampled) * prompt_done


@replaces("gpu.input_batch._post_update_kernel")
def post_update(
    grid: Any,
    req_indices: Array,
    num_computed: Array,
    last_sampled: Array,
    output_counts: Array | None,
    _counts_stride: int,
    sampled: Array,
    _sampled_stride: int,
    num_sampled: Array,
    num_rejected: Array,
    query_start_loc: Array | None,
    all_token_ids: Array,
    _tokens_stride: int,
    total_lens: Array,
    new_drafts: Array | None,
    draft_tokens: Array,
    _num_drafts: int,
    **_: Any,
) -> None:
    for i, req_index in enumerate(req_indices.tolist()):
        if req_index < 0:
            continue
        if new_drafts is not None:
            draft_tokens[req_index] = new_drafts[i]
        tokens = sampled[i, : num_sampled[i]]
        if len(tokens):
            last_sampled[req_index] = tokens[-1]
            room = all_token_ids[req_index, total_lens[req_index] :][: len(tokens)]
            room[:] = tokens[: len(room)]
            total_lens[req_index] += len(tokens)
            if output_counts is not None:
                np.add.at(output_counts[req_index], tokens, 1)
        num_rows = 0 if query_start_loc is None else query_start_loc[i + 1] - query_start_loc[i]
        num_computed[req_index] += num_rows - num_rejected[i]
