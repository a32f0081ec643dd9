"""Turns tensors into the kernels' arguments, refusing any that a kernel would misread.

The results hold bare addresses, so the caller keeps the tensors alive.
"""

from collections.abc import Sequence
from ctypes import Array

import torch
from torch import Tensor

from ..linear import BLOCK, SLOTS, Packed
from ..weight_formats import FORMATS, ORIGINAL
from . import library
from .library import DTYPES, Batch, Cache, Linear, LowRank, Rows, StateBatch, active

# The widest vector of keys must not straddle two blocks.
BLOCK_MULTIPLE = 16


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(f"A CPU kernel was called wrongly: {problem}.")


def _check(name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], ok: bool) -> None:
    if not (ok and tensor.is_cpu and tensor.dtype == dtype and tensor.shape == shape):
        require(
            False,
            f"{name} must be {dtype} {list(shape)} on the CPU with contiguous rows, but is "
            f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}, strides {tensor.stride()}",
        )


def address(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
    _check(name, tensor, dtype, shape, tensor.is_contiguous())
    return tensor.data_ptr()


def rows(name: str, tensor: Tensor, dtype: torch.dtype, count: int, width: int) -> Rows:
    require(dtype in DTYPES, "use float32, bfloat16 or float16")
    _check(name, tensor, dtype, (count, width), width > 0 and tensor.stride(-1) == 1)
    return Rows(tensor.data_ptr(), DTYPES[dtype], count, width, tensor.stride(0))


def packed_shape(outputs: int, inputs: int, dtype: torch.dtype) -> tuple[int, int, int, int, int]:
    """The shape of unquantized `Packed.weights`. It depends on the CPU and the instruction set."""
    require(dtype in DTYPES, "use float32, bfloat16 or float16")
    width, together = active().volley_panel_width(), active().volley_inputs_together(DTYPES[dtype])
    streams, padded = library.num_streams(), inputs + -inputs % (2 * SLOTS)
    return streams, -(-outputs // width), padded // (streams * together), width, together


def linear(
    packed: Packed, bias: Tensor | None, dtype: torch.dtype, inputs: int, outputs: int
) -> Linear:
    weights, scales, order, name, group_size = packed
    streams, panels, _, width, _ = shape = packed_shape(outputs, inputs, dtype)
    weight_format, number = FORMATS[name], list(FORMATS).index(name)
    common = None if bias is None else address("bias", bias, dtype, outputs), number, outputs
    if weight_format == ORIGINAL:
        require(scales is None and order is None, "original weights take no scales or order")
        return Linear(address("weights", weights, dtype, *shape), *common, streams)
    require(scales is not None, f"{name} weights need scales")
    require(group_size > 0 and group_size % BLOCK == 0, f"a group must be blocks of {BLOCK}")
    assert scales is not None
    blocks = -(-(inputs if order is None else len(order)) // BLOCK)
    depth, groups = blocks * weight_format.bits // SLOTS, -(-blocks * BLOCK // group_size)
    has_zeros = scales.dtype != torch.bfloat16
    kind = torch.int32 if has_zeros else torch.bfloat16
    return Linear(
        address("weights", weights, torch.int32, SLOTS, panels, depth, width, 1),
        *common,
        SLOTS,
        address("scales", scales, kind, panels, groups, width),
        None if order is None else address("order", order, torch.int32, blocks * BLOCK),
        blocks,
        group_size // BLOCK,
        has_zeros,
    )


def low_rank(
    downs: Sequence[Tensor], ups: Sequence[Tensor], dtype: torch.dtype, inputs: int, outputs: int
) -> Array[LowRank]:
    require(len(downs) in (0, len(ups)), "each part needs both of its factors")
    parts, first = (LowRank * len(ups))(), 0
    for index, up in enumerate(ups):
        slots, rank, width = len(ups[0]), up.shape[1] if downs else inputs, up.shape[2]
        down = address("down", downs[index], dtype, slots, inputs, rank) if downs else None
        factors = down, address("up", up, dtype, slots, rank, width)
        parts[index] = LowRank(*factors, slots, rank, first, width)
        first += width
    require(first == outputs or not ups, "the parts must fill the outputs")
    return parts


def cache(tensor: Tensor, dtype: torch.dtype) -> Cache:
    blocks, heads, block_size, pair = tensor.shape
    require(block_size % BLOCK_MULTIPLE == 0, f"the block size must divide by {BLOCK_MULTIPLE}")
    require(tensor.numel() > 0, "the cache is empty")
    data = address("a cache block", tensor[0], dtype, heads, block_size, pair // 2 * 2)
    return Cache(data, blocks, heads, block_size, pair // 2, tensor.stride(0))


def batch(query_start_loc: Tensor, seq_lens: Tensor, block_table: Tensor) -> Batch:
    count, width = block_table.shape
    _check("block_table", block_table, torch.int32, (count, width), block_table.stride(1) == 1)
    return Batch(
        address("query_start_loc", query_start_loc, torch.int32, count + 1),
        address("seq_lens", seq_lens, torch.int32, count),
        block_table.data_ptr(),
        count,
        width,
        block_table.stride(0),
    )


def states(tensor: Tensor, dtype: torch.dtype) -> Rows:
    """A row for each block. The blocks may lie apart, between those of other states."""
    require(len(tensor) > 0 and tensor[0].is_contiguous(), "each state must be contiguous")
    return rows("states", tensor.flatten(1), dtype, len(tensor), tensor.shape[1:].numel())


def state_batch(starts: Tensor, blocks: Tensor, resumes: Tensor, num_saved: Tensor) -> StateBatch:
    count, width = blocks.shape
    require(width > 0, "each request needs a block")
    return StateBatch(
        address("query_start_loc", starts, torch.int32, count + 1),
        address("blocks", blocks, torch.int32, count, width),
        address("resumes", resumes, torch.int32, count),
        address("num_saved", num_saved, torch.int32, count),
        count,
        width,
    )


def rotary_table(cos_sin: Tensor, dtype: torch.dtype, head_size: int) -> Rows:
    length, rotary_dim = cos_sin.shape
    require(
        rotary_dim % 2 == 0 and rotary_dim <= head_size,
        "the rotary table does not fit an attention head",
    )
    return rows("cos_sin", cos_sin, dtype, length, rotary_dim)


def check_query_width(width: int, pages: Cache) -> None:
    group, rest = divmod(width, pages.num_heads * pages.head_size)
    require(group > 0 and rest == 0, "the query heads must divide among the KV heads")
