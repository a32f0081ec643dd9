"""Block tables, slots and staged writes. vLLM passes these kernels bare addresses."""

import ctypes
from typing import Any

import numpy as np

from .twin import Array, replaces, spans


def _int32_at(address: int, offset: int, count: int) -> Array:
    buffer = (ctypes.c_int32 * int(count)).from_address(int(address) + 4 * int(offset))
    return np.frombuffer(memoryview(buffer), dtype=np.int32)


@replaces("gpu.buffer_utils._apply_write_kernel")
def apply_write(
    grid: Any,
    output: Any,
    stride: Any,
    rows: Array,
    columns: Array,
    contents: Any,
    ends: Array,
    groups: Array,
    MULTI_GROUP: bool,
    **_: Any,
) -> None:
    """With MULTI_GROUP, `output` and `stride` hold an address and a stride for each group."""
    for i, piece in enumerate(spans(np.append(0, ends), len(ends))):
        row, column, values = int(rows[i]), int(columns[i]), contents[piece]
        if MULTI_GROUP:
            _int32_at(output[groups[i]], row * stride[groups[i]] + column, len(values))[:] = values
        else:
            output.reshape(-1)[row * stride + column :][: len(values)] = values


@replaces("gpu.block_table._gather_block_tables_kernel")
def gather_block_tables(
    grid: tuple[int, int],
    req_indices: Array,
    sources: Array,
    destinations: Array,
    widths: Array,
    num_blocks: Array,
    _blocks_stride: int,
    num_reqs: int,
    num_computed: Array,
    window_reaches: Array,
    block_sizes: Array,
    MASK_SLIDING_WINDOW: bool,
    **_: Any,
) -> None:
    num_rows = grid[1]
    for group, width in enumerate(widths.tolist()):
        table = _int32_at(destinations[group], 0, num_rows * width).reshape(num_rows, width)
        table[num_reqs:] = 0
        for row, req_index in zip(table, req_indices.tolist(), strict=False):
            count = num_blocks[group, req_index]
            row[:count] = _int32_at(sources[group], req_index * width, count)
            if MASK_SLIDING_WINDOW and window_reaches[group] > 0:
                behind = max(0, num_computed[req_index] - window_reaches[group])
                row[: min(count, behind // block_sizes[group])] = 0


@replaces("gpu.block_table._compute_slot_mappings_kernel")
def compute_slot_mappings(
    grid: Any,
    _max_num_tokens: int,
    req_indices: Array,
    query_start_loc: Array,
    positions: Array,
    tables: Array,
    widths: Array,
    block_sizes: Array,
    enabled: Array,
    _sharded: Array,
    slot_mappings: Array,
    _slots_stride: int,
    _cp_rank: int,
    CP_SIZE: int,
    PAD_ID: int,
    **_: Any,
) -> None:
    if CP_SIZE != 1:
        raise NotImplementedError("Slots under context parallelism have no twin.")
    slot_mappings[:] = PAD_ID
    for group in np.flatnonzero(enabled):
        width, size = widths[group], block_sizes[group]
        for req_index, rows in zip(
            req_indices, spans(query_start_loc, len(req_indices)), strict=True
        ):
            if req_index >= 0:
                blocks = _int32_at(tables[group], req_index * width, width)[positions[rows] // size]
                slot_mappings[group, rows] = blocks.astype(np.int64) * size + positions[rows] % size


@replaces("utils._zero_kv_blocks_kernel")
def zero_kv_blocks(
    grid: Any, addresses: Array, strides: Array, sizes: Array, blocks: Array, **_: Any
) -> None:
    for address, stride, size in zip(addresses, strides, sizes, strict=True):
        for block in blocks:
            _int32_at(address, block * stride, size)[:] = 0
