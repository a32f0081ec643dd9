"""The inputs of one drafter pass."""

import torch
from torch import Tensor

from .registry import op


@op("input_ids", "positions", "source_rows", "slot_mapping", "seq_lens", "sample_indices")
def lay_out_draft(
    input_ids: Tensor,
    positions: Tensor,
    source_rows: Tensor,
    slot_mapping: Tensor,
    seq_lens: Tensor,
    sample_indices: Tensor,
    query_start_loc: Tensor,
    first_positions: Tensor,
    source_ids: Tensor,
    source_starts: Tensor,
    num_kept: Tensor,
    next_tokens: Tensor,
    mask_token_id: int,
    shift: int,
    block_table: Tensor,
    block_size: int,
) -> None:
    """Fills each request's rows with its kept tokens, its next token, and then masks.

    How many rows a request has is fixed beforehand, so nothing here waits for the device.

    Written:
        input_ids, positions, slot_mapping: [rows].
        source_rows: [rows], the kept row of the source at each row's position, otherwise -1.
        seq_lens: [requests], the position after each request's last row.
        sample_indices: [requests, drafts], the next token's row and those after it. Where a
            request runs out of rows, its last row is repeated.
    Read:
        query_start_loc: [requests + 1], where each request's rows start. Each has at least one.
        first_positions: [requests], the position of each request's first row.
        source_ids: the tokens to keep are `num_kept` of these, from `source_starts`.
        source_starts, num_kept, next_tokens: [requests].
        shift: 1 to give each position the token after its own, as EAGLE does; otherwise 0.
        block_table: [requests, width], in blocks of `block_size`.
    """
    starts, ends = query_start_loc[:-1], query_start_loc[1:]
    rows = torch.arange(len(input_ids), dtype=ends.dtype, device=ends.device)
    request = torch.searchsorted(ends, rows, right=True)
    offset = rows - starts[request]
    source, next_offsets = source_starts[request] + offset, num_kept - shift
    source_rows.copy_(torch.where(offset < num_kept[request], source, -1))

    old = source_ids[(source + shift).clamp(max=len(source_ids) - 1)]
    new = torch.where(offset == next_offsets[request], next_tokens[request], mask_token_id)
    input_ids.copy_(torch.where(offset < next_offsets[request], old, new))
    positions.copy_(first_positions[request] + offset)
    blocks = block_table[request, positions // block_size]
    torch.add(positions % block_size, blocks, alpha=block_size, out=slot_mapping)
    seq_lens.copy_(first_positions + ends - starts)
    depth = torch.arange(sample_indices.shape[1], device=ends.device)
    torch.minimum((starts + next_offsets)[:, None] + depth, ends[:, None] - 1, out=sample_indices)
