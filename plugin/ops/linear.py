"""The matrix product of a linear layer, and the packed layout that its weights are kept in."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import op
from .weight_formats import format_of

# These two are kSlots and kChunk in csrc/cpu/packed.h.
SLOTS = 4
CHUNK = 128


class Packed(NamedTuple):
    """A weight matrix in panels of outputs, padded with zeros.

    A panel is as many outputs as the kernel sums in registers at once. A stream is one run of
    memory: some CPUs read faster from several at once.

    weights: [streams, panels, depth, panel width, 1 or 2 inputs], in a `WeightFormat`. Inputs, or
        pairs of them, go to the streams in rotation. In bfloat16 without pairs, the panel's two
        halves are interleaved, so that a shift and a mask widen them to float32.
    scales: [panels, chunks of 128 inputs, panel width] float32 if the format is quantized.
    """

    weights: Tensor
    scales: Tensor | None


def unpack(weights: Tensor, scales: Tensor | None) -> Tensor:
    """The matrix, padding included, that a `Packed` stands for. Quantized, it is float32."""
    halves = 1 + (weights.dtype == torch.bfloat16 and weights.shape[-1] == 1)
    stored = weights.unflatten(3, (-1, halves))
    values = stored.permute(1, 4, 3, 2, 0, 5).flatten(3).flatten(0, 2)
    if not format_of(weights).is_quantized:
        return values
    assert scales is not None
    return values * scales.mT.flatten(0, 1).repeat_interleave(CHUNK, dim=1)[:, : values.shape[1]]


def _round_to_16_bits(x: Tensor) -> Tensor:
    inputs = x.shape[1]
    chunks = F.pad(x.float(), (0, -inputs % CHUNK)).unflatten(1, (-1, CHUNK))
    scales = chunks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 32767
    return ((chunks / scales).round() * scales).flatten(1)[:, :inputs]


@op("out")
def linear(
    out: Tensor, x: Tensor, weights: Tensor, scales: Tensor | None, bias: Tensor | None
) -> None:
    """out[rows, outputs] = x[rows, inputs] @ W.T + bias[outputs], summed in float32.

    With quantized weights, each chunk of a row of x is first rounded to 16 bits.
    """
    matrix = unpack(weights, scales)[: out.shape[1], : x.shape[1]]
    if format_of(weights).is_quantized:
        x = _round_to_16_bits(x)
    out.copy_(F.linear(x.float(), matrix.float(), None if bias is None else bias.float()))


@op("out")
def grouped_linear(out: Tensor, x: Tensor, weights: Tensor, starts: Tensor) -> None:
    """`linear` on each group of rows, with a matrix of its own.

    weights: packed matrices in the dtype of x, stacked on a first axis.
    starts: [groups + 1] int64, where each group's rows start. A group may have none.
    """
    for matrix, (begin, end) in zip(weights, itertools.pairwise(starts.tolist()), strict=True):
        linear.reference(out[begin:end], x[begin:end], matrix, None, None)
