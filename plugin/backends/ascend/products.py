"""Quantized matrices on torch_npu's integer products, which take their inputs in 8 bits too.

Each matrix has one scale an output, and no zero points. See `base.quantization.products`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch_npu import npu

from ...ops.weight_formats import INT4, Quantized, joined
from ..base.quantization.products import Product
from .experts import grouped_product
from .limits import MAX_QUANTIZED_SIZE, SPLIT, limits

# The blocked layout that the cube cores read without converting.
FRACTAL_NZ = 29


def _for_the_cubes(matrices: Tensor, *, blocked: bool = True) -> Tensor:
    if max(matrices.shape[-2:]) > MAX_QUANTIZED_SIZE:
        limits.refuse(f"a quantized matrix with a side above {MAX_QUANTIZED_SIZE}", SPLIT)
    npu.config.allow_internal_format = True  # Otherwise the cast does nothing.
    matrices = matrices.contiguous()
    return torch_npu.npu_format_cast(matrices, FRACTAL_NZ) if blocked else matrices


def _signed(matrix: Quantized) -> Tensor:
    """int8 [inputs, outputs], on the device. There a transposition takes no time to speak of."""
    codes = matrix.codes.to("npu")
    return (
        codes.view(torch.int8) - 8 if matrix.format == INT4 else (codes ^ 128).view(torch.int8)
    ).T


def _as_bits(scales: Tensor) -> Tensor:
    """Some products take a float32 scale in the low half of an int64."""
    return scales.contiguous().view(torch.int32).long()


class Dynamic:
    """W8A8, with a scale for each row of inputs."""

    def __init__(self, matrix: Quantized) -> None:
        self.outputs = len(matrix.codes)
        self.weight = _for_the_cubes(_signed(matrix))
        self.scales = matrix.scales[:, 0].contiguous().to("npu")

    def __call__(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        rounded, row_scales = torch_npu.npu_dynamic_quant(rows)
        out = torch_npu.npu_quant_matmul(
            rounded, self.weight, self.scales, pertoken_scale=row_scales, output_dtype=rows.dtype
        )
        return out if bias is None else out.add_(bias)


class Static:
    """W8A8, with a calibrated scale and offset for all inputs."""

    def __init__(self, matrix: Quantized, dtype: torch.dtype) -> None:
        assert matrix.static_input is not None
        (scale, offset), weight = matrix.static_input, _signed(matrix)
        inputs, self.outputs = weight.shape
        # The operator takes these in the dtype of the inputs, so the scales undo the rounded one.
        inverse = torch.full([inputs], 1 / scale, dtype=dtype)
        scales = matrix.scales[:, 0] / float(inverse[0])
        integer_bias = -offset * weight.sum(0, dtype=torch.int32).cpu().long()
        self.has_bias = matrix.bias is not None
        if matrix.bias is not None:
            integer_bias += (matrix.bias / scales).nan_to_num().round().long()
        self.weight, self.bias = _for_the_cubes(weight), integer_bias.int().to("npu")
        self.rounding = inverse.to("npu"), torch.full_like(inverse, offset).to("npu")
        self.scales = (_as_bits(scales) if dtype == torch.float16 else scales).to("npu")

    def __call__(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        rounded = torch_npu.npu_quantize(rows, *self.rounding, torch.qint8, -1, False)
        out = torch_npu.npu_quant_matmul(
            rounded, self.weight, self.scales, bias=self.bias, output_dtype=rows.dtype
        )
        return out if bias is None or self.has_bias else out.add_(bias)


class Stack:
    """W8A8 or W4A8 for experts, with a scale for each row of inputs."""

    def __init__(self, matrices: Iterable[Quantized], dtype: torch.dtype) -> None:
        weights, each, sums, formats = [], [], [], set()
        for matrix in matrices:
            weight = _signed(matrix)
            formats.add(matrix.format)
            each.append(matrix.scales[:, 0])
            if matrix.format == INT4:
                sums.append(weight.sum(0, dtype=torch.int32))
                weight = (weight[:, ::2] & 15) + 16 * weight[:, 1::2]
            weights.append(weight)
        if len(formats) > 1:
            limits.refuse("experts of one layer in different formats", "Quantize them alike")
        stacked, scales = torch.stack(weights), torch.stack(each)
        inputs, self.outputs = stacked.shape[1], scales.shape[1]
        if formats == {INT4}:
            if self.outputs % 8:
                limits.refuse("4-bit outputs that do not come in eights", "Use fewer ranks")
            blocked = inputs % 16 == self.outputs % 64 == 0
            self.weights = _for_the_cubes(stacked, blocked=blocked).view(torch.int32)
            # The operator splits an input into two 4-bit halves, which leaves it 8 too low.
            bias = 8 * torch.stack(sums).cpu() * scales
            extras = {"scale": _as_bits(scales[:, None]), "bias": bias}
        else:
            self.weights = _for_the_cubes(stacked)
            extras = {"scale": scales.bfloat16() if dtype == torch.bfloat16 else scales}
        self.extras: dict[str, Any] = {name: [it.to("npu")] for name, it in extras.items()}

    def __call__(self, rows: Tensor, counts: Tensor) -> Tensor:
        rounded, row_scales = torch_npu.npu_dynamic_quant(rows)
        more = {"per_token_scale": [row_scales], "output_dtype": rows.dtype}
        return grouped_product(rounded, self.weights, counts, **self.extras, **more)


class FourBits:
    """W4A8. Only the grouped product takes it, so a dense layer is one group."""

    def __init__(self, matrix: Quantized, dtype: torch.dtype) -> None:
        self.stack, self.outputs = Stack([matrix], dtype), len(matrix.codes)

    def __call__(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        out = self.stack(rows, rows.new_full([1], len(rows), dtype=torch.int64))
        return out if bias is None else out.add_(bias)


def linear(matrix: Quantized, dtype: torch.dtype) -> Product:
    if matrix.format == INT4:
        return FourBits(matrix, dtype)
    return Static(matrix, dtype) if matrix.static_input else Dynamic(matrix)


class Plain:
    def __init__(self, weight: Tensor) -> None:
        self.weight, self.outputs = weight.contiguous().to("npu"), len(weight)

    def __call__(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        return torch.nn.functional.linear(rows, self.weight, bias)


plain = Plain


def stack(experts: Iterable[Sequence[Quantized]], dtype: torch.dtype) -> Stack:
    """One product cannot round each expert's inputs by its own calibration, so it goes unused."""

    def whole(parts: Sequence[Quantized]) -> Quantized:
        first, *others = joined(it._replace(static_input=None, bias=None) for it in parts)
        if others:
            limits.refuse("experts of one layer in different formats", "Quantize them alike")
        return first

    return Stack(map(whole, experts), dtype)
