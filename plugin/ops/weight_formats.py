"""The formats that weights are held in, and a matrix in one of them, whatever its checkpoint."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class WeightFormat(NamedTuple):
    name: str
    bits: int
    # What a CPU rounds the inputs to, so that it can sum integers. 0 if it leaves them as floats.
    input_bits: int = 0
    # The code that stands for 0, unless a matrix has zero points of its own.
    zero: int = 0

    def values(self, codes: Tensor) -> Tensor:
        """In float32, before the zero point and the scale."""
        if self == FLOAT8:
            return codes.view(torch.float8_e4m3fn).float()
        if self == FLOAT4:
            sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32)
            return torch.cat([sizes, -sizes])[codes.int()]
        return codes.float()


# The dtype of the activations, whatever its precision.
ORIGINAL = WeightFormat("original", 0)
INT8 = WeightFormat("int8", 8, input_bits=16, zero=128)
INT4 = WeightFormat("int4", 4, input_bits=8, zero=8)
# E4M3, and the E2M1 of MXFP4.
FLOAT8 = WeightFormat("float8", 8)
FLOAT4 = WeightFormat("float4", 4, input_bits=8)
# How a CPU packs INT8 that has a scale for each 32 inputs. Such short groups leave room for the
# error of narrower inputs.
FINE_INT8 = INT8._replace(name="fine_int8", input_bits=8)

FORMATS = {it.name: it for it in (ORIGINAL, INT8, INT4, FLOAT8, FLOAT4, FINE_INT8)}


class Rounding(NamedTuple):
    """How to quantize a matrix of floats."""

    format: WeightFormat
    # The inputs that share a scale.
    group_size: int
    has_zeros: bool = False


# For a target's head.
TO_INT8 = Rounding(INT8, 128)
# Narrower inputs are multiplied faster, and a drafter's errors never reach the text.
FOR_DRAFTERS = Rounding(FINE_INT8, 128)


class StaticInput(NamedTuple):
    """A calibrated rounding of a layer's inputs, to the int8 x / scale + offset."""

    scale: float
    offset: int


class Quantized(NamedTuple):
    """weight[n, k] = scales[n, g] * (the value of codes[n, k] - zeros[n, g]), for g = groups[k]."""

    format: WeightFormat
    # uint8 [outputs, inputs]
    codes: Tensor
    # float32 [outputs, groups], both. With no zeros, each is the format's.
    scales: Tensor
    zeros: Tensor | None
    # int64 [inputs]. GPTQ's activation order scatters a group's inputs.
    groups: Tensor
    static_input: StaticInput | None = None
    # float32 [outputs], where a checkpoint has folded the layer's bias into its integers.
    bias: Tensor | None = None

    def values(self) -> Tensor:
        zeros = self.format.zero if self.zeros is None else self.zeros[:, self.groups]
        return (self.format.values(self.codes) - zeros) * self.scales[:, self.groups]

    def part(self, outputs: slice | Tensor, inputs: slice) -> Quantized:
        """Of the parts that split the inputs, only the first has the bias."""
        return self._replace(
            codes=self.codes[outputs, inputs],
            scales=self.scales[outputs],
            zeros=None if self.zeros is None else self.zeros[outputs],
            groups=self.groups[inputs],
            bias=None if self.bias is None else self.bias[outputs] * (not inputs.start),
        )


def joined(matrices: Iterable[Quantized]) -> list[Quantized]:
    """Stacks the outputs of neighbours that treat their inputs alike, as q, k and v mostly do."""
    runs: list[list[Quantized]] = []
    for matrix in matrices:
        if not (runs and _are_alike(runs[-1][0], matrix)):
            runs.append([])
        runs[-1].append(matrix)
    return [_stacked(run) if run[1:] else run[0] for run in runs]


def _stacked(run: list[Quantized]) -> Quantized:
    def field(name: str) -> Any:
        parts = [getattr(it, name) for it in run]
        return None if parts[0] is None else torch.cat(parts)

    return run[0]._replace(**{name: field(name) for name in ("codes", "scales", "zeros", "bias")})


def _are_alike(one: Quantized, other: Quantized) -> bool:
    first, second = (
        (it.format, it.static_input, it.zeros is None, it.bias is None, it.scales.shape[1])
        for it in (one, other)
    )
    return first == second and one.groups.equal(other.groups)
