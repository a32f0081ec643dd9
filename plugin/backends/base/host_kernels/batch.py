"""A step's inputs, and the requests' state after it.

`idx_mapping` maps a request's place in the batch to its row in the runner's per-request tensors.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .implementation import Array, replaces, requests_of_tokens, spans


@replaces("gpu.input_batch._prepare_prefill_inputs_kernel", ignores="LOOKAHEAD_BLOCK")
def prepare_prefill_inputs(
    grid: Any,
    input_ids: Array,
    next_prefill_tokens: Array,
    num_lookahead: int,
    idx_mapping: Array,
    query_start_loc: Array,
    all_token_ids: Array,
    prefill_lens: Array,
    num_computed_tokens: Array,
) -> None:
    for req_index, rows in zip(idx_mapping, spans(query_start_loc, len(idx_mapping)), strict=True):
        begin = num_computed_tokens[req_index]
        if begin >= prefill_lens[req_index]:
            continue
        end = begin + rows.stop - rows.start
        input_ids[rows] = all_token_ids[req_index, begin:end]
        ahead = all_token_ids[req_index, end : min(end + num_lookahead, prefill_lens[req_index])]
        next_prefill_tokens[:, req_index] = 0
        next_prefill_tokens[: len(ahead), req_index] = ahead


@replaces("gpu.input_batch._prepare_pos_seq_lens_kernel", ignores="max_num_reqs")
def prepare_pos_seq_lens(
    grid: Any,
    pos: Array,
    seq_lens: Array,
    idx_mapping: Array,
    query_start_loc: Array,
    num_computed_tokens: Array,
) -> None:
    starts = query_start_loc[: len(idx_mapping) + 1]
    lengths, computed = np.diff(starts), num_computed_tokens[idx_mapping]
    seq_lens[: len(idx_mapping)] = computed + lengths
    seq_lens[len(idx_mapping) :] = 0
    rows = np.arange(starts[0], starts[-1])
    pos[rows] = rows + np.repeat(computed - starts[:-1], lengths)


@replaces("gpu.input_batch._combine_sampled_and_draft_tokens_kernel")
def combine_sampled_and_draft_tokens(
    grid: Any,
    input_ids: Array,
    idx_mapping: Array,
    last_sampled_tokens: Array,
    query_start_loc: Array,
    seq_lens: Array,
    prefill_len: Array,
    draft_tokens: Array,
    cu_num_logits: Array,
    logits_indices: Array,
    NUM_NEW_SAMPLED_TOKENS: int,
) -> None:
    for i, logits in enumerate(spans(cu_num_logits, len(idx_mapping))):
        req_index, end, count = idx_mapping[i], query_start_loc[i + 1], logits.stop - logits.start
        logits_indices[logits] = np.arange(end - count, end)
        num_generated = seq_lens[i] - prefill_len[req_index]
        if num_generated <= 0:
            continue
        if NUM_NEW_SAMPLED_TOKENS and num_generated >= count:
            input_ids[end - count] = last_sampled_tokens[req_index, 0]
        num_drafts = count - NUM_NEW_SAMPLED_TOKENS
        input_ids[end - num_drafts : end] = draft_tokens[req_index, :num_drafts]


@replaces("gpu.input_batch._expand_idx_mapping_kernel")
def expand_idx_mapping(
    grid: Any,
    idx_mapping: Array,
    expanded_idx_mapping: Array,
    expanded_local_pos: Array,
    cu_num_logits: Array,
) -> None:
    counts = np.diff(cu_num_logits)
    expanded_idx_mapping[:] = np.repeat(idx_mapping, counts)
    expanded_local_pos[:] = np.arange(len(expanded_local_pos)) - np.repeat(
        cu_num_logits[:-1], counts
    )


@replaces("gpu.input_batch._get_num_sampled_and_rejected_kernel")
def get_num_sampled_and_rejected(
    grid: Any,
    num_sampled: Array,
    num_rejected: Array,
    seq_lens: Array,
    cu_num_logits: Array,
    idx_mapping: Array,
    prefill_len: Array,
    IS_SINGLE_TOKEN: bool = False,
) -> None:
    """With IS_SINGLE_TOKEN, `num_sampled` arrives uninitialised."""
    prompt_done = seq_lens[: len(idx_mapping)] >= prefill_len[idx_mapping]
    num_sampled[:] = prompt_done * (1 if IS_SINGLE_TOKEN else num_sampled)
    num_rejected[:] = (np.diff(cu_num_logits) - num_sampled) * prompt_done


@replaces("gpu.input_batch._post_update_kernel", ignores="num_draft_tokens")
def post_update(
    grid: Any,
    idx_mapping: Array,
    num_computed_tokens: Array,
    last_sampled_tokens: Array,
    output_bin_counts: Array | None,
    sampled_tokens: Array,
    num_sampled: Array,
    num_rejected: Array,
    query_start_loc: Array | None,
    all_token_ids: Array,
    total_len: Array,
    draft_tokens: Array | None,
    draft_tokens_out: Array,
) -> None:
    for i, req_index in enumerate(idx_mapping.tolist()):
        if req_index < 0:
            continue
        if draft_tokens is not None:
            draft_tokens_out[req_index] = draft_tokens[i]
        tokens = sampled_tokens[i, : num_sampled[i]]
        if len(tokens):
            last_sampled_tokens[req_index] = tokens[-1]
            room = all_token_ids[req_index, total_len[req_index] :][: len(tokens)]
            room[:] = tokens[: len(room)]
            total_len[req_index] += len(tokens)
            if output_bin_counts is not None:
                np.add.at(output_bin_counts[req_index], tokens, 1)
        num_rows = 0 if query_start_loc is None else query_start_loc[i + 1] - query_start_loc[i]
        num_computed_tokens[req_index] += num_rows - num_rejected[i]


@replaces("gpu.input_batch._post_update_num_computed_tokens_kernel", in_torch=True)
def post_update_num_computed_tokens(
    grid: Any, idx_mapping: Tensor, num_computed_tokens: Tensor, query_start_loc: Tensor
) -> None:
    """Where nothing is sampled: in a pooling model, or an earlier stage of a pipeline."""
    num_computed_tokens[idx_mapping] += query_start_loc[: len(idx_mapping) + 1].diff()


@replaces(
    "gpu.mm.rope._prepare_rope_positions_kernel",
    in_torch=True,
    ignores="prefill_positions_stride0 prefill_positions_stride1",
)
def prepare_rope_positions(
    grid: Any,
    positions: Tensor,
    prefill_positions: Tensor,
    prefill_delta: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    input_positions: Tensor,
    NUM_DIMS: int,
) -> None:
    """M-RoPE. A prompt has its own position on each axis, and its answer counts on from those."""
    starts, count = query_start_loc[: len(idx_mapping) + 1], len(input_positions)
    rows, requests = requests_of_tokens(starts, count)
    indices = idx_mapping[requests].long()
    axes = indices * NUM_DIMS + torch.arange(NUM_DIMS, device=rows.device)[:, None]
    of_prompt = prefill_positions[axes, input_positions.clamp(0, prefill_positions.shape[1] - 1)]
    is_prompt = input_positions < prefill_lens[indices]
    new = torch.where(is_prompt, of_prompt, input_positions + prefill_delta[indices])
    positions[:, :count] = torch.where(rows < starts[-1], new, positions[:, :count])
