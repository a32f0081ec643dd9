"""The inputs of a DFlash or DSpark head: the target's rows as context, and a block of queries."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.utils import PAD_SLOT_ID

from .twin import replaces, requests_of_rows


@replaces("gpu.spec_decode.dflash.speculator.prepare_dflash_inputs", in_torch=True)
def prepare_inputs(
    buffers: Any,
    query_slots: Tensor,
    context_positions: Tensor,
    context_slots: Tensor,
    sample_indices: Tensor,
    sample_positions: Tensor,
    sample_req_indices: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    batch: Any,
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    target_temperature: Tensor,
    target_seeds: Tensor,
    block_table: Tensor,
    block_size: int,
    block_stride: int,
    _cp_rank: int,
    _cp_size: int,
    _cp_interleave: int,
    mask_token_id: int,
    width: int,
    num_drafts: int,
    _max_num_reqs: int,
    _max_num_tokens: int,
    max_model_len: int,
    sample_from_anchor: bool = False,
    num_reqs: int | None = None,
) -> None:
    """width: the queries in a request's block, of which the first is its newest token."""
    count, device = num_reqs or batch.num_reqs, block_table.device
    req_indices, size = batch.idx_mapping[:count], int(batch.query_start_loc_np[count])

    def slots(request: Tensor, positions: Tensor, is_wanted: Tensor) -> Tensor:
        blocks = block_table[request, positions // block_size].long()
        # Block 0 stands for one that has left a sliding window.
        found = blocks * block_stride + positions % block_size
        return torch.where(is_wanted & (blocks != 0), found, PAD_SLOT_ID)

    rows, request = requests_of_rows(batch.query_start_loc[: count + 1], size)
    last = batch.query_start_loc[1 : count + 1] - 1 - num_rejected[:count]
    is_kept = rows <= last[request]
    context_positions[:size] = batch.positions[:size] * is_kept
    context_slots[:size] = slots(request, context_positions[:size], is_kept)

    queries = torch.arange(count * width, device=device).view(count, width)
    positions = batch.positions[last, None] + 1 + queries[:1]
    inside = positions.clamp(max=max_model_len - 1)
    newest = torch.where(
        num_sampled[:count] > 0, last_sampled[req_indices, 0], next_prefill_tokens[0, req_indices]
    )
    sampled = slice(width - num_drafts, None)
    for buffer, values, spare in (
        (buffers.input_ids, torch.where(queries[:1] == 0, newest[:, None], mask_token_id), 0),
        (buffers.positions, inside, 0),
        (buffers.is_padding, queries < 0, True),
        (buffers.query_start_loc, queries[:, 0], count * width),
        (buffers.seq_lens, inside[:, -1] + 1, 0),
        (query_slots, slots(queries // width, inside, positions == inside), PAD_SLOT_ID),
        (sample_indices, queries[:, sampled], 0),
        (sample_positions, positions[:, sampled] + int(sample_from_anchor), 0),
        (sample_req_indices, req_indices[:, None].expand(count, num_drafts), -1),
    ):
        buffer[: values.numel()] = values.flatten()
        buffer[values.numel() :].fill_(spare)
    temperature[req_indices] = target_temperature[req_indices]
    seeds[req_indices] = target_seeds[req_indices]
