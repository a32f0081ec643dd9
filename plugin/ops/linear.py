"""The matrix product of a linear layer, and the packed layout that its weights are kept in."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import op

# These two are kStreams and kChunk in csrc/cpu/linear.cpp.
STREAMS = 4
CHUNK = 128
# The outputs that are packed at a time, so that they stay in cache.
BATCH = 64


class Packed(NamedTuple):
    """A weight matrix in panels of outputs, padded with zeros.

    weights: [streams, panels, inputs / streams, panel width]. Inputs are dealt to the streams in
        turn. In int8 they are dealt in pairs, and an output's two weights sit side by side. In
        bfloat16, each output of a panel's first half sits beside its place in the second.
    scales: [panels, chunks of 128 inputs, panel width] in float32 for int8, otherwise None.
    """

    weights: Tensor
    scales: Tensor | None


def shape_for(outputs: int, inputs: int, width: int) -> tuple[int, int, int, int]:
    """width: the outputs in a panel, which the kernel decides."""
    return STREAMS, -(-outputs // width), 2 * -(-inputs // (2 * STREAMS)), width


def _in_order(weights: Tensor) -> Tensor:
    """A view that flattens to [outputs, inputs]: three axes for the one, three for the other."""
    streams, panels, depth, width = weights.shape
    halves, pair = 1 + (weights.dtype == torch.bfloat16), 1 + (weights.dtype == torch.int8)
    stored = weights.view(streams, panels, depth // pair, width // halves, halves, pair)
    return stored.permute(1, 4, 3, 2, 0, 5)


def pack(weight: Tensor, into: Tensor) -> Packed:
    """Packs [outputs, inputs] `into` a tensor of `shape_for` it, of the same dtype or int8."""
    _, panels, depth, width = into.shape
    scales, places, step = None, _in_order(into), BATCH // width
    if into.dtype == torch.int8:
        scales = torch.empty(panels, -(-STREAMS * depth // CHUNK), width, dtype=torch.float32)
    for index, rows in enumerate(weight.split(BATCH)):
        part = slice(index * step, (index + 1) * step)
        padding = 0, STREAMS * depth - rows.shape[1], 0, -len(rows) % width
        rows = F.pad(rows, padding) if any(padding) else rows
        if scales is not None:
            rows, units = _round_chunks(rows, 127)
            scales[part] = units.unflatten(0, (-1, width)).mT
        places[part] = rows.reshape(places[part].shape)
    return Packed(into, scales)


def _round_chunks(rows: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Whole numbers up to `most`, and the scale of each chunk of them."""
    inputs = rows.shape[1]
    chunks = F.pad(rows.float(), (0, -inputs % CHUNK)).unflatten(1, (-1, CHUNK))
    scales = chunks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / most
    return (chunks / scales).round().flatten(1)[:, :inputs], scales[..., 0]


def _scaled(rows: Tensor, scales: Tensor) -> Tensor:
    return rows * scales.repeat_interleave(CHUNK, dim=1)[:, : rows.shape[1]]


def unpack(weights: Tensor, scales: Tensor | None) -> Tensor:
    """The float32 matrix, padding included, that a `Packed` stands for."""
    values = _in_order(weights).flatten(3).flatten(0, 2).float()
    return values if scales is None else _scaled(values, scales.mT.flatten(0, 1))


@op("out")
def linear(
    out: Tensor, x: Tensor, weights: Tensor, scales: Tensor | None, bias: Tensor | None
) -> None:
    """out[rows, outputs] = x[rows, inputs] @ W.T + bias[outputs], summed in float32.

    With int8 weights, each chunk of a row of x is first rounded to 16 bits.
    """
    matrix = unpack(weights, scales)[: out.shape[1], : x.shape[1]]
    if scales is not None:
        x = _scaled(*_round_chunks(x, 32767))
    out.copy_(F.linear(x.float(), matrix, None if bias is None else bias.float()))


@op("out")
def grouped_linear(out: Tensor, x: Tensor, weights: Tensor, starts: Tensor) -> None:
    """`linear` on each group of rows, with a matrix of its own.

    weights: packed matrices in the dtype of x, stacked on a first axis.
    starts: [groups + 1] int64, where each group's rows start. A group may have none.
    """
    for matrix, (begin, end) in zip(weights, itertools.pairwise(starts.tolist()), strict=True):
        linear.reference(out[begin:end], x[begin:end], matrix, None, None)
