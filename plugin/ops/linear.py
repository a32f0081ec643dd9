"""The matrix product of a linear layer, and the packed layout that its weights are kept in."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import op

# These two are kPanel and kChunk in csrc/cpu/linear.cpp.
PANEL = 64
CHUNK = 128


class Packed(NamedTuple):
    """A weight matrix in panels of 64 outputs, padded with zeros to a whole panel.

    weights: [panels, inputs, 64]. In bfloat16, output j of a panel sits beside output j + 32.
    scales: [panels, chunks of 128 inputs, 64] in float32 for int8 weights, otherwise None.
    """

    weights: Tensor
    scales: Tensor | None


def packed_shape(weight: Tensor) -> tuple[int, int, int]:
    outputs, inputs = weight.shape
    return -(-outputs // PANEL), inputs, PANEL


def pack(weight: Tensor, into: Tensor) -> Packed:
    """Packs [outputs, inputs] `into` a tensor of `packed_shape`, of the same dtype or int8."""
    panels, inputs, _ = into.shape
    scales = None
    if into.dtype == torch.int8:
        scales = torch.empty(panels, -(-inputs // CHUNK), PANEL, dtype=torch.float32)
    for index, rows in enumerate(weight.split(PANEL)):  # A panel at a time stays in cache.
        rows = F.pad(rows, (0, 0, 0, PANEL - len(rows)))
        if scales is not None:
            rows, scales[index] = _quantize(rows)
        elif into.dtype == torch.bfloat16:
            rows = rows.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)
        into[index] = rows.T
    return Packed(into, scales)


def _quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    inputs = rows.shape[1]
    chunks = F.pad(rows.float(), (0, -inputs % CHUNK)).unflatten(1, (-1, CHUNK))
    scales = chunks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return (chunks / scales).round().flatten(1)[:, :inputs].to(torch.int8), scales[..., 0].T


def unpack(weights: Tensor, scales: Tensor | None) -> Tensor:
    """The float32 matrix, padding included, that a `Packed` stands for."""
    values = weights.float()
    if scales is not None:
        values = values * scales.repeat_interleave(CHUNK, dim=1)[:, : weights.shape[1]]
    elif weights.dtype == torch.bfloat16:
        values = torch.cat([values[..., 0::2], values[..., 1::2]], dim=-1)
    return values.transpose(1, 2).flatten(0, 1)


@op("out")
def linear(
    out: Tensor, x: Tensor, weights: Tensor, scales: Tensor | None, bias: Tensor | None
) -> None:
    """out[rows, outputs] = x[rows, inputs] @ W.T + bias[outputs], summed in float32."""
    matrix = unpack(weights, scales)[: out.shape[1]]
    out.copy_(F.linear(x.float(), matrix, None if bias is None else bias.float()))


@op("out")
def grouped_linear(out: Tensor, x: Tensor, weights: Tensor, starts: Tensor) -> None:
    """`linear` on each group of rows, with a matrix of its own.

    weights: [groups, panels, inputs, 64], in the dtype of x.
    starts: [groups + 1] int64, where each group's rows start. A group may have none.
    """
    for matrix, (begin, end) in zip(weights, itertools.pairwise(starts.tolist()), strict=True):
        linear.reference(out[begin:end], x[begin:end], matrix, None, None)
