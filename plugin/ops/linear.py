"""The matrix product of a linear layer, and the packed layout that its weights are kept in."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import op
from .weight_formats import FINE_INT8, FORMATS, ORIGINAL

# These three are kSlots, kChunk and kBlock in csrc/cpu/packed.h.
SLOTS, CHUNK, BLOCK = 4, 128, 32


class Packed(NamedTuple):
    """A weight matrix in panels of outputs, padded with zeros.

    A panel is as many outputs as the kernel sums in registers at once. A stream is one run of
    memory: some CPUs read faster from several at once.

    weights: [streams, panels, depth, panel width, 1 or 2 inputs]. Inputs, or pairs of them, go to
        the streams in rotation. In bfloat16 without pairs, the panel's two halves are interleaved,
        so that a shift and a mask widen them to float32.
        Codes lie in int32 words, which take the place of inputs. A word has four inputs' bytes, or
        four inputs in the low halves of its bytes and the next four in the high halves.
    scales: [panels, groups, panel width], for codes. They are bfloat16 with the format's zero
        point, or the int32 bits of a float32 whose lowest byte is the zero point, in sixteenths for
        4-bit codes.
    order: int32, where codes are not in the order of the inputs: the input of each, or -1.
    """

    weights: Tensor
    scales: Tensor | None = None
    order: Tensor | None = None
    weight_format: str = ORIGINAL.name
    group_size: int = 0

    @property
    def tensors(self) -> list[Tensor]:
        return [it for it in self if isinstance(it, Tensor)]

    def map(self, change: Callable[[Tensor], Tensor]) -> Packed:
        fields: list[Any] = [change(it) if isinstance(it, Tensor) else it for it in self]
        return Packed(*fields)

    def at(self, index: int) -> Packed:
        """One of several whose tensors are stacked on a first axis."""
        return self.map(lambda stacked: stacked[index])


def unpack(packed: Packed) -> Tensor:
    """The matrix that it stands for, padding included, in `order`. Quantized, it is float32."""
    weights, scales, _, name, group_size = packed
    halves = 1 + (weights.dtype == torch.bfloat16 and weights.shape[-1] == 1)
    stored = weights.unflatten(3, (-1, halves))
    values = stored.permute(1, 4, 3, 2, 0, 5).flatten(3).flatten(0, 2)
    if scales is None:
        return values
    weight_format = FORMATS[name]
    codes = values.contiguous().view(torch.uint8).unflatten(1, (-1, 4))
    if weight_format.bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], 2)
    values = weight_format.values(codes.flatten(1))
    scales = scales.mT.flatten(0, 1)[:, torch.arange(values.shape[1]) // group_size]
    if scales.dtype == torch.bfloat16:
        return (values - weight_format.zero) * scales
    return (values - (scales & 255) / 2 ** (8 - weight_format.bits)) * (scales & -256).view(
        torch.float32
    )


def _rounded(x: Tensor, bits: int, span: int, in_pairs: bool) -> Tensor:
    """in_pairs: whether each two neighbours' sum must fit too, for AVX2's byte product."""
    inputs = x.shape[1]
    spans = F.pad(x, (0, -inputs % span)).unflatten(1, (-1, span))
    bounded = torch.cat([spans, spans[..., ::2] + spans[..., 1::2]], -1) if in_pairs else spans
    scales = bounded.abs().amax(-1, keepdim=True).clamp_min(1e-30) / (2 ** (bits - 1) - 1)
    return ((spans / scales).round() * scales).flatten(1)[:, :inputs]


@op("out")
def linear(
    out: Tensor,
    x: Tensor,
    bias: Tensor | None,
    weights: Tensor,
    scales: Tensor | None = None,
    order: Tensor | None = None,
    weight_format: str = "original",
    group_size: int = 0,
) -> None:
    """out[rows, outputs] = x[rows, inputs] @ W.T + bias[outputs], summed in float32.

    The other arguments are a `Packed`. Where its format has `input_bits`, x is first rounded to
    those, with a scale for each row's block of inputs, or for up to a chunk of them at 16 bits.
    With AMX, 8-bit weights are rounded to bfloat16 instead, if x has that dtype.
    """
    x = x.float() if order is None else F.pad(x.float(), (0, 1))[:, order]
    if bits := FORMATS[weight_format].input_bits:
        span = BLOCK if bits == 8 else math.gcd(group_size, CHUNK)
        x = _rounded(x, bits, span, in_pairs=weight_format == FINE_INT8.name)
    matrix = unpack(Packed(weights, scales, order, weight_format, group_size))
    matrix = matrix[: out.shape[1], : x.shape[1]].float()
    out.copy_(F.linear(x, matrix, None if bias is None else bias.float()))


@op("out")
def grouped_linear(
    out: Tensor,
    x: Tensor,
    starts: Tensor,
    weights: Tensor,
    scales: Tensor | None = None,
    order: Tensor | None = None,
    weight_format: str = "original",
    group_size: int = 0,
) -> None:
    """`linear` on each group of rows, with a matrix of its own.

    starts: [groups + 1] int64, where each group's rows start. A group may have none.
    The other arguments are a `Packed` whose tensors are stacked on a first axis.
    """
    stack = Packed(weights, scales, order, weight_format, group_size)
    for group, (begin, end) in enumerate(itertools.pairwise(starts.tolist())):
        linear.reference(out[begin:end], x[begin:end], None, *stack.at(group))
