"""A step's inputs, and the requests' state after it.

`states` maps a request's place in the batch to its row in the runner's per-request tensors.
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
    states: Array,
    query_start_loc: Array,
    all_token_ids: Array,
    _tokens_stride: int,
    prefill_lens: Array,
    num_computed: Array,
    **_: Any,
) -> None:
    for state, rows in zip(states, spans(query_start_loc, len(states)), strict=True):
        begin = num_computed[state]
        if begin >= prefill_lens[state]:
            continue
        end = begin + rows.stop - rows.start
        input_ids[rows] = all_token_ids[state, begin:end]
        ahead = all_token_ids[state, end : min(end + num_lookahead, prefill_lens[state])]
        next_tokens[:, state] = 0
        next_tokens[: len(ahead), state] = ahead


@replaces("gpu.input_batch._prepare_pos_seq_lens_kernel")
def prepare_pos_seq_lens(
    grid: Any,
    positions: Array,
    seq_lens: Array,
    states: Array,
    query_start_loc: Array,
    num_computed: Array,
    _max_num_reqs: int,
    **_: Any,
) -> None:
    starts = query_start_loc[: len(states) + 1]
    lengths, computed = np.diff(starts), num_computed[states]
    seq_lens[: len(states)] = computed + lengths
    seq_lens[len(states) :] = 0
    rows = np.arange(starts[0], starts[-1])
    positions[rows] = rows + np.repeat(computed - starts[:-1], lengths)


@replaces("gpu.input_batch._combine_sampled_and_draft_tokens_kernel")
def combine_sampled_and_draft_tokens(
    grid: Any,
    input_ids: Array,
    states: Array,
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
    for i, logits in enumerate(spans(cu_num_logits, len(states))):
        state, end, count = states[i], query_start_loc[i + 1], logits.stop - logits.start
        logits_indices[logits] = np.arange(end - count, end)
        num_generated = seq_lens[i] - prefill_lens[state]
        if num_generated <= 0:
            continue
        if NUM_NEW_SAMPLED_TOKENS and num_generated >= count:
            input_ids[end - count] = last_sampled[state, 0]
        num_drafts = count - NUM_NEW_SAMPLED_TOKENS
        input_ids[end - num_drafts : end] = draft_tokens[state, :num_drafts]


@replaces("gpu.input_batch._expand_idx_mapping_kernel")
def expand_idx_mapping(
    grid: Any, states: Array, row_states: Array, depths: Array, cu_num_logits: Array, **_: Any
) -> None:
    counts = np.diff(cu_num_logits)
    row_states[:] = np.repeat(states, counts)
    depths[:] = np.arange(len(depths)) - np.repeat(cu_num_logits[:-1], counts)


@replaces("gpu.input_batch._get_num_sampled_and_rejected_kernel")
def get_num_sampled_and_rejected(
    grid: Any,
    num_sampled: Array,
    num_rejected: Array,
    seq_lens: Array,
    cu_num_logits: Array,
    states: Array,
    prefill_lens: Array,
) -> None:
    prompt_done = seq_lens[: len(states)] >= prefill_lens[states]
    num_sampled *= prompt_done
    num_rejected[:] = (np.diff(cu_num_logits) - num_sampled) * prompt_done


@replaces("gpu.input_batch._post_update_kernel")
def post_update(
    grid: Any,
    states: Array,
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
    for i, state in enumerate(states.tolist()):
        if state < 0:
            continue
        if new_drafts is not None:
            draft_tokens[state] = new_drafts[i]
        tokens = sampled[i, : num_sampled[i]]
        if len(tokens):
            last_sampled[state] = tokens[-1]
            room = all_token_ids[state, total_lens[state] :][: len(tokens)]
            room[:] = tokens[: len(room)]
            total_lens[state] += len(tokens)
            if output_counts is not None:
                np.add.at(output_counts[state], tokens, 1)
        num_rows = 0 if query_start_loc is None else query_start_loc[i + 1] - query_start_loc[i]
        num_computed[state] += num_rows - num_rejected[i]
