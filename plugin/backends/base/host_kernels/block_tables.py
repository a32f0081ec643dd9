"""Block tables, slots and staged writes. vLLM passes these kernels bare addresses."""

import ctypes
from typing import Any

import numpy as np

from .implementation import Array, replaces, spans


def _int32_at(address: int, offset: int, count: int) -> Array:
    buffer = (ctypes.c_int32 * int(count)).from_address(int(address) + 4 * int(offset))
    return np.frombuffer(memoryview(buffer), dtype=np.int32)


@replaces("gpu.buffer_utils._apply_write_kernel")
def apply_write(
    grid: Any,
    output: Any,
    output_stride: Any,
    write_indices: Array,
    write_starts: Array,
    write_contents: Any,
    write_cu_lens: Array,
    write_group_ids: Array,
    MULTI_GROUP: bool,
) -> None:
    """With MULTI_GROUP, `output` and `output_stride` hold each group's address and stride."""
    for i, piece in enumerate(spans(np.append(0, write_cu_lens), len(write_cu_lens))):
        row, column, values = int(write_indices[i]), int(write_starts[i]), write_contents[piece]
        if MULTI_GROUP:
            _int32_at(
                output[write_group_ids[i]],
                row * output_stride[write_group_ids[i]] + column,
                len(values),
            )[:] = values
        else:
            output.reshape(-1)[row * output_stride + column :][: len(values)] = values


@replaces("gpu.block_table._gather_block_tables_kernel")
def gather_block_tables(
    grid: tuple[int, int],
    batch_idx_to_req_idx: Array,
    src_block_table_ptrs: Array,
    dst_block_table_ptrs: Array,
    block_table_strides: Array,
    num_blocks: Array,
    num_reqs: int,
    num_computed_tokens: Array,
    sliding_window_reach: Array,
    block_sizes: Array,
    MASK_SLIDING_WINDOW: bool,
) -> None:
    num_rows = grid[1]
    for group, width in enumerate(block_table_strides.tolist()):
        table = _int32_at(dst_block_table_ptrs[group], 0, num_rows * width).reshape(num_rows, width)
        table[num_reqs:] = 0
        for row, req_index in zip(table, batch_idx_to_req_idx.tolist(), strict=False):
            count = num_blocks[group, req_index]
            row[:count] = _int32_at(src_block_table_ptrs[group], req_index * width, count)
            if MASK_SLIDING_WINDOW and sliding_window_reach[group] > 0:
                behind = max(0, num_computed_tokens[req_index] - sliding_window_reach[group])
                row[: min(count, behind // block_sizes[group])] = 0


@replaces(
    "gpu.block_table._compute_slot_mappings_kernel",
    ignores="max_num_tokens dcp_sharded cp_rank CP_INTERLEAVE TRITON_BLOCK_SIZE",
)
def compute_slot_mappings(
    grid: Any,
    idx_mapping: Array,
    query_start_loc: Array,
    pos: Array,
    block_table_ptrs: Array,
    block_table_strides: Array,
    block_sizes: Array,
    slot_mapping_enabled: Array,
    slot_mappings: Array,
    CP_SIZE: int,
    PAD_ID: int,
) -> None:
    if CP_SIZE != 1:
        raise NotImplementedError("Slots under context parallelism are not implemented.")
    slot_mappings[:] = PAD_ID
    for group in np.flatnonzero(slot_mapping_enabled):
        width, size = block_table_strides[group], block_sizes[group]
        for req_index, rows in zip(
            idx_mapping, spans(query_start_loc, len(idx_mapping)), strict=True
        ):
            if req_index >= 0:
                blocks = _int32_at(block_table_ptrs[group], req_index * width, width)[
                    pos[rows] // size
                ]
                slot_mappings[group, rows] = blocks.astype(np.int64) * size + pos[rows] % size


@replaces("utils._zero_kv_blocks_kernel")
def zero_kv_blocks(
    grid: Any, seg_addrs: Array, seg_block_strides: Array, seg_page_sizes: Array, block_ids: Array
) -> None:
    for address, stride, size in zip(seg_addrs, seg_block_strides, seg_page_sizes, strict=True):
        for block in block_ids:
            _int32_at(address, block * stride, size)[:] = 0
