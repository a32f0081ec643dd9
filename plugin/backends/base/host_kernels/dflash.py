"""The inputs of a DFlash or DSpark head: the target's tokens as context, and a block of queries."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.utils import PAD_SLOT_ID

from .implementation import replaces, requests_of_tokens


@replaces(
    "gpu.spec_decode.dflash.speculator.prepare_dflash_inputs",
    in_torch=True,
    ignores="cp_rank cp_size cp_interleave max_num_reqs max_num_tokens",
)
def prepare_inputs(
    input_buffers: Any,
    query_slot_mapping: Tensor,
    context_positions: Tensor,
    context_slot_mapping: Tensor,
    sample_indices: Tensor,
    sample_pos: Tensor,
    sample_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    input_batch: Any,
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    input_temperature: Tensor,
    input_seeds: Tensor,
    block_table: Tensor,
    block_size: int,
    block_stride: int,
    parallel_drafting_token_id: int,
    num_query_per_req: int,
    num_speculative_steps: int,
    max_model_len: int,
    sample_from_anchor: bool = False,
    num_reqs_override: int | None = None,
) -> None:
    """width: the queries in a request's block, of which the first is its newest token."""
    count, device = num_reqs_override or input_batch.num_reqs, block_table.device
    req_indices, size = input_batch.idx_mapping[:count], int(input_batch.query_start_loc_np[count])

    def slots(request: Tensor, positions: Tensor, is_wanted: Tensor) -> Tensor:
        blocks = block_table[request, positions // block_size].long()
        # Block 0 stands for one that has left a sliding window.
        found = blocks * block_stride + positions % block_size
        return torch.where(is_wanted & (blocks != 0), found, PAD_SLOT_ID)

    rows, request = requests_of_tokens(input_batch.query_start_loc[: count + 1], size)
    last = input_batch.query_start_loc[1 : count + 1] - 1 - num_rejected[:count]
    is_kept = rows <= last[request]
    context_positions[:size] = input_batch.positions[:size] * is_kept
    context_slot_mapping[:size] = slots(request, context_positions[:size], is_kept)

    queries = torch.arange(count * num_query_per_req, device=device).view(count, num_query_per_req)
    positions = input_batch.positions[last, None] + 1 + queries[:1]
    inside = positions.clamp(max=max_model_len - 1)
    newest = torch.where(
        num_sampled[:count] > 0, last_sampled[req_indices, 0], next_prefill_tokens[0, req_indices]
    )
    sampled = slice(num_query_per_req - num_speculative_steps, None)
    for buffer, values, spare in (
        (
            input_buffers.input_ids,
            torch.where(queries[:1] == 0, newest[:, None], parallel_drafting_token_id),
            0,
        ),
        (input_buffers.positions, inside, 0),
        (input_buffers.is_padding, queries < 0, True),
        (input_buffers.query_start_loc, queries[:, 0], count * num_query_per_req),
        (input_buffers.seq_lens, inside[:, -1] + 1, 0),
        (
            query_slot_mapping,
            slots(queries // num_query_per_req, inside, positions == inside),
            PAD_SLOT_ID,
        ),
        (sample_indices, queries[:, sampled], 0),
        (sample_pos, positions[:, sampled] + int(sample_from_anchor), 0),
        (sample_idx_mapping, req_indices[:, None].expand(count, num_speculative_steps), -1),
    ):
        buffer[: values.numel()] = values.flatten()
        buffer[values.numel() :].fill_(spare)
    temperature[req_indices] = input_temperature[req_indices]
    seeds[req_indices] = input_seeds[req_indices]
