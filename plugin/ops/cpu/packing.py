"""Packs weight matrices for `ops.linear`."""

import torch
from torch import Tensor

from ..linear import CHUNK, Packed
from ..weight_formats import ORIGINAL, WeightFormat
from . import arguments
from .arguments import packed_shape
from .library import call


def pack(
    weight: Tensor, into: Tensor | None = None, *, weight_format: WeightFormat = ORIGINAL
) -> Packed:
    """Packs [outputs, inputs], into a tensor of `packed_shape` if one is given."""
    (outputs, inputs), weight = weight.shape, weight.contiguous()
    stored = weight_format.stored_as(weight.dtype)
    _, panels, _, width, _ = shape = packed_shape(outputs, inputs, stored)
    if into is None:
        into = torch.empty(shape, dtype=stored)
    scales = None
    if weight_format.is_quantized:
        scales = torch.empty(panels, -(-inputs // CHUNK), width, dtype=torch.float32)
    layer = arguments.linear(into, scales, None, weight.dtype, inputs, outputs)
    matrix = arguments.rows("weight", weight, weight.dtype, outputs, inputs)
    call("pack", layer.weights, layer.scales, matrix, layer.streams)
    return Packed(into, scales)
