"""Packs weight matrices for `ops.linear`."""

import torch
from torch import Tensor

from ..linear import CHUNK, Packed
from . import arguments
from .arguments import packed_shape
from .library import call


def pack(weight: Tensor, into: Tensor | None = None, *, int8: bool = False) -> Packed:
    """Packs [outputs, inputs], into a tensor of `packed_shape` if one is given."""
    (outputs, inputs), weight = weight.shape, weight.contiguous()
    stored = torch.int8 if int8 else weight.dtype
    streams, panels, _, width, _ = shape = packed_shape(outputs, inputs, stored)
    if into is None:
        into = torch.empty(shape, dtype=stored)
    scales = torch.empty(panels, -(-inputs // CHUNK), width, dtype=torch.float32) if int8 else None
    layer = arguments.linear(into, scales, None, weight.dtype, inputs, outputs)
    matrix = arguments.rows("weight", weight, weight.dtype, outputs, inputs)
    call("pack", layer.weights, layer.scales, matrix, streams)
    return Packed(into, scales)
