"""Quantizes and packs weight matrices for `ops.linear`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..linear import BLOCK, CHUNK, SLOTS, Packed
from ..weight_formats import FINE_INT8, INT8, Quantized, Rounding
from . import arguments, library
from .arguments import packed_shape
from .library import call


def pack(weight: Tensor, into: Tensor | None = None) -> Packed:
    """Packs [outputs, inputs] in its own dtype, into a tensor of `packed_shape` if one is given."""
    (outputs, inputs), weight = weight.shape, weight.contiguous()
    if into is None:
        into = torch.empty(packed_shape(outputs, inputs, weight.dtype), dtype=weight.dtype)
    layer = arguments.linear(Packed(into), None, weight.dtype, inputs, outputs)
    matrix = arguments.rows("weight", weight, weight.dtype, outputs, inputs)
    call("pack", layer.weights, matrix, layer.streams)
    return Packed(into)


def quantize(weight: Tensor, rounding: Rounding) -> Quantized:
    (outputs, inputs), weight = weight.shape, weight.contiguous()
    weight_format, size, has_zeros = rounding
    arguments.require(0 < size <= CHUNK, f"a group has at most {CHUNK} inputs")
    codes = torch.empty(outputs, inputs, dtype=torch.uint8)
    scales = torch.empty(outputs, -(-inputs // size), dtype=torch.float32)
    zeros = torch.empty_like(scales) if has_zeros else None
    results = (None if it is None else it.data_ptr() for it in (codes, scales, zeros))
    matrix = arguments.rows("weight", weight, weight.dtype, outputs, inputs)
    call("quantize", *results, matrix, weight_format.bits, size)
    return Quantized(weight_format, codes, scales, zeros, torch.arange(inputs) // size)


def pack_quantized(matrix: Quantized) -> Packed:
    order, groups, group_size = _in_whole_blocks(matrix.groups)
    # Whatever codes fill the padding, they meet inputs of 0.
    codes = matrix.codes if order is None else matrix.codes[:, order]
    if spare := -codes.shape[1] % BLOCK:
        codes = F.pad(codes, (0, spare))
    words = codes.contiguous().view(torch.int32)
    if matrix.format.bits == 4:
        words = words[:, ::2] | words[:, 1::2] << 4
    streams = _in_panels(words).unflatten(1, (-1, SLOTS)).permute(2, 0, 1, 3)
    scales = _in_panels(_with_zeros(matrix)[:, groups]).contiguous()
    # A longer group may have been cut into runs of a block. Its inputs keep their precision.
    is_fine = order is None and group_size == matrix.groups.bincount().max() == BLOCK
    name = (FINE_INT8 if is_fine and matrix.format == INT8 else matrix.format).name
    return Packed(streams[..., None].contiguous(), scales, order, name, group_size)


def _in_whole_blocks(groups: Tensor) -> tuple[Tensor | None, Tensor, int]:
    """Sorts inputs by their group, and pads each group to whole blocks.

    Returns the order, and the group and the size of the equal runs that it then falls into.
    Activation order needs this, and so does a rank whose share of the inputs cuts through a group.
    """
    (sorted_groups, inputs), counts = groups.sort(stable=True), groups.bincount()
    padded = counts + -counts % BLOCK
    # The last run may be short.
    size = math.gcd(*padded[:-1].tolist()) or -(-len(groups) // CHUNK) * CHUNK
    padding = padded - counts
    places = torch.arange(len(groups)) + (padding.cumsum(0) - padding)[sorted_groups]
    runs = torch.arange(len(padded)).repeat_interleave(padded)[::size]
    if places.equal(inputs):
        return None, runs, size
    order = torch.full([int(padded.sum())], -1, dtype=torch.int32)
    return order.index_put_((places,), inputs.int()), runs, size


def _with_zeros(matrix: Quantized) -> Tensor:
    """Either form of `Packed.scales`. The longer keeps 16 bits of a scale: all of a float16's."""
    bits = matrix.scales.contiguous().view(torch.int32)
    if matrix.zeros is None and not (bits & 0xFFFF).any():
        return matrix.scales.bfloat16()
    zeros = torch.tensor(matrix.format.zero) if matrix.zeros is None else matrix.zeros
    return (bits + 128) & -256 | (zeros * 2 ** (8 - matrix.format.bits)).int()


def _in_panels(rows: Tensor) -> Tensor:
    """From [outputs, columns] to [panels, columns, panel width]."""
    width = library.active().volley_panel_width()
    if spare := -len(rows) % width:
        rows = F.pad(rows, (0, 0, 0, spare))
    return rows.unflatten(0, (-1, width)).mT
