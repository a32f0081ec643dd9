"""The inputs of each pass of an EAGLE head, or of an MTP head with one module."""

from typing import Any

import torch
from torch import Tensor

from .twin import replaces, requests_of_rows

MODULE = "gpu.spec_decode.target_dependent_ar.speculator"


@replaces(f"{MODULE}._prepare_prefill_inputs_kernel", in_torch=True)
def prepare_first_pass(
    grid: tuple[int],
    last_rows: Tensor,
    step: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    target_ids: Tensor,
    target_positions: Tensor,
    req_indices: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    target_start_loc: Tensor,
    target_seq_lens: Tensor,
    _max_num_reqs: int,
    **_: Any,
) -> None:
    (count,), size = grid, len(target_ids)
    rows, request = requests_of_rows(target_start_loc[: count + 1], size)
    last = target_start_loc[1 : count + 1] - 1 - num_rejected
    newest = torch.where(
        num_sampled > 0, last_sampled[req_indices, 0], next_prefill_tokens[0, req_indices]
    )
    following = torch.where(rows == last[request], newest[request], target_ids.roll(-1))
    is_kept = rows <= last[request]
    input_ids[:size] = torch.where(is_kept, following, input_ids[:size])
    positions[:size] = torch.where(is_kept, target_positions[:size], positions[:size])
    query_start_loc[:count], seq_lens[:count] = target_start_loc[:count], target_seq_lens[:count]
    query_start_loc[count:], last_rows[:count] = target_start_loc[count], last
    for spare in (seq_lens[count:], last_rows[count:], step):
        spare.zero_()


def _advance(positions: Tensor, seq_lens: Tensor, by: Tensor | int, limit: Any) -> None:
    positions.add_(by).clamp_(max=limit - 1)
    seq_lens.add_(by).clamp_(max=limit)


@replaces(f"{MODULE}._prepare_decode_inputs_kernel", in_torch=True)
def prepare_second_pass(
    grid: Any,
    drafts: Tensor,
    _stride: int,
    target_seq_lens: Tensor,
    num_rejected: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    sample_positions: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    max_model_len: int,
    _max_num_reqs: int,
    ADVANCE_DRAFT_POSITIONS: bool,
    **_: Any,
) -> None:
    count = len(drafts)
    input_ids[:count] = drafts
    sample_positions[:count] += 1
    query_start_loc[:] = torch.arange(len(query_start_loc), device=drafts.device).clamp(max=count)
    seq_lens[:count] = target_seq_lens[:count] - num_rejected[:count]
    seq_lens[count:].zero_()
    if ADVANCE_DRAFT_POSITIONS:
        _advance(positions[:count], seq_lens[:count], 1, max_model_len)


@replaces(f"{MODULE}._update_draft_inputs_kernel", in_torch=True)
def prepare_next_pass(
    grid: tuple[int],
    all_drafts: Tensor,
    _drafts_stride: int,
    next_hidden: Tensor,
    _next_stride: int,
    input_ids: Tensor,
    positions: Tensor,
    sample_positions: Tensor,
    seq_lens: Tensor,
    drafts: Tensor,
    step: Tensor,
    hidden: Tensor,
    _hidden_stride: int,
    _hidden_size: int,
    max_model_len: Tensor,
    num_steps: int,
    ADVANCE_DRAFT_POSITIONS: bool,
    **_: Any,
) -> None:
    (count,), goes_on = grid, step < num_steps - 1
    all_drafts[:count].index_copy_(1, step.view(1), drafts[:count, None])
    input_ids[:count] = torch.where(goes_on, drafts[:count], input_ids[:count])
    next_hidden[:count] = torch.where(goes_on, hidden[:count], next_hidden[:count])
    sample_positions[:count] += goes_on
    if ADVANCE_DRAFT_POSITIONS:
        _advance(positions[:count], seq_lens[:count], goes_on, max_model_len)
