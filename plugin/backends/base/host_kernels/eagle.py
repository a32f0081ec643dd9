"""The inputs of each pass of an EAGLE head, or of an MTP head with one module."""

from typing import Any

import torch
from torch import Tensor

from .implementation import replaces, requests_of_tokens

MODULE = "gpu.spec_decode.target_dependent_ar.speculator"


@replaces(f"{MODULE}._prepare_prefill_inputs_kernel", in_torch=True, ignores="max_num_reqs")
def prepare_first_pass(
    grid: tuple[int],
    last_token_indices: Tensor,
    draft_current_step: Tensor,
    draft_input_ids: Tensor,
    draft_positions: Tensor,
    draft_query_start_loc: Tensor,
    draft_seq_lens: Tensor,
    target_input_ids: Tensor,
    target_positions: Tensor,
    idx_mapping: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
) -> None:
    (count,), size = grid, len(target_input_ids)
    rows, request = requests_of_tokens(query_start_loc[: count + 1], size)
    last = query_start_loc[1 : count + 1] - 1 - num_rejected
    newest = torch.where(
        num_sampled > 0, last_sampled[idx_mapping, 0], next_prefill_tokens[0, idx_mapping]
    )
    following = torch.where(rows == last[request], newest[request], target_input_ids.roll(-1))
    is_kept = rows <= last[request]
    draft_input_ids[:size] = torch.where(is_kept, following, draft_input_ids[:size])
    draft_positions[:size] = torch.where(is_kept, target_positions[:size], draft_positions[:size])
    draft_query_start_loc[:count], draft_seq_lens[:count] = (
        query_start_loc[:count],
        seq_lens[:count],
    )
    draft_query_start_loc[count:], last_token_indices[:count] = query_start_loc[count], last
    for spare in (draft_seq_lens[count:], last_token_indices[count:], draft_current_step):
        spare.zero_()


def _advance(positions: Tensor, seq_lens: Tensor, by: Tensor | int, limit: Any) -> None:
    positions.add_(by).clamp_(max=limit - 1)
    seq_lens.add_(by).clamp_(max=limit)


@replaces(f"{MODULE}._prepare_decode_inputs_kernel", in_torch=True, ignores="max_num_reqs")
def prepare_second_pass(
    grid: Any,
    draft_tokens: Tensor,
    target_seq_lens: Tensor,
    num_rejected: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    sample_src_positions: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    max_model_len: int,
    ADVANCE_DRAFT_POSITIONS: bool,
) -> None:
    count = len(draft_tokens)
    input_ids[:count] = draft_tokens
    sample_src_positions[:count] += 1
    query_start_loc[:] = torch.arange(len(query_start_loc), device=draft_tokens.device).clamp(
        max=count
    )
    seq_lens[:count] = target_seq_lens[:count] - num_rejected[:count]
    seq_lens[count:].zero_()
    if ADVANCE_DRAFT_POSITIONS:
        _advance(positions[:count], seq_lens[:count], 1, max_model_len)


@replaces(f"{MODULE}._update_draft_inputs_kernel", in_torch=True, ignores="hidden_size")
def prepare_next_pass(
    grid: tuple[int],
    output_draft_tokens: Tensor,
    next_input_hidden_states: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    sample_src_positions: Tensor,
    seq_lens: Tensor,
    draft_tokens: Tensor,
    current_draft_step: Tensor,
    hidden_states: Tensor,
    max_model_len: Tensor,
    num_speculative_steps: int,
    ADVANCE_DRAFT_POSITIONS: bool,
) -> None:
    (count,), goes_on = grid, current_draft_step < num_speculative_steps - 1
    output_draft_tokens[:count].index_copy_(
        1, current_draft_step.view(1), draft_tokens[:count, None]
    )
    input_ids[:count] = torch.where(goes_on, draft_tokens[:count], input_ids[:count])
    next_input_hidden_states[:count] = torch.where(
        goes_on, hidden_states[:count], next_input_hidden_states[:count]
    )
    sample_src_positions[:count] += goes_on
    if ADVANCE_DRAFT_POSITIONS:
        _advance(positions[:count], seq_lens[:count], goes_on, max_model_len)
