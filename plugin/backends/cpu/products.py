"""Packed matrices as things to call. `backends.quantization.products` says what it expects here."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ...ops.cpu import arguments, kernels, library
from ...ops.cpu.arguments import packed_shape
from ...ops.cpu.memory import allocate_together
from ...ops.cpu.packing import pack, pack_quantized, quantize
from ...ops.linear import Packed
from ...ops.weight_formats import Quantized
from ..base.quantization.products import QuantizedLinear

__all__ = ["Product", "Stack", "linear", "plain", "quantize", "stack"]


class Product:
    def __init__(self, packed: Packed, outputs: int) -> None:
        self.packed, self.outputs = packed, outputs
        # What the matrix was last checked against, and the kernel's argument that came of it.
        self._checked: tuple[Packed | None, object, library.Linear | None] = None, None, None

    def __call__(self, rows: Tensor, bias: Tensor | None, in_float32: bool = False) -> Tensor:
        """in_float32: whether to give the sums as they are, and not in the dtype of `rows`."""
        out = rows.new_empty(len(rows), self.outputs, dtype=torch.float32 if in_float32 else None)
        library.call("linear", *self.arguments(out, rows, bias))
        return out

    def arguments(self, out: Tensor, rows: Tensor, bias: Tensor | None) -> tuple[object, ...]:
        (count, inputs), dtype, width = rows.shape, rows.dtype, self.outputs
        call = dtype, inputs, None if bias is None else bias.data_ptr()
        if self._checked[0] is not self.packed or self._checked[1] != call:
            layer = arguments.linear(self.packed, bias, dtype, inputs, width)
            self._checked = self.packed, call, layer
        return (
            library.Rows(out.data_ptr(), library.DTYPES[out.dtype], count, width, width),
            arguments.rows("x", rows, dtype, count, inputs),
            self._checked[2],
        )


class Stack:
    """Matrices of one shape. See `ops.grouped_linear`."""

    def __init__(self, packed: Packed, outputs: int) -> None:
        self.packed, self.outputs = packed, outputs
        self.matrices = [packed.at(index) for index in range(len(packed.weights))]

    @classmethod
    def of(cls, matrices: Tensor) -> "Stack":
        """From [matrices, outputs, inputs]."""
        shape = len(matrices), *packed_shape(matrices.shape[1], matrices.shape[2], matrices.dtype)
        (weights,) = allocate_together([shape], matrices.dtype)
        for pair in zip(matrices, weights, strict=True):
            pack(*pair)
        return cls(Packed(weights), matrices.shape[1])

    def __call__(self, x: Tensor, starts: Tensor) -> Tensor:
        out = x.new_empty(len(x), self.outputs)
        kernels.grouped_linear(out, x, starts, *self.packed)
        return out

    def by_head(self, x: Tensor) -> Tensor:
        """From [rows, heads, inputs] to [rows, heads, outputs], with a matrix for each head."""
        rows, heads, _ = x.shape
        out = self(x.transpose(0, 1).contiguous().flatten(0, 1), torch.arange(heads + 1) * rows)
        return out.unflatten(0, (heads, rows)).transpose(0, 1)


def linear(matrix: Quantized, dtype: torch.dtype) -> Product:
    return Product(pack_quantized(matrix), len(matrix.codes))


def plain(weight: Tensor) -> Product:
    return Product(pack(weight.contiguous()), len(weight))


def stack(
    experts: Iterable[Sequence[Quantized]], dtype: torch.dtype
) -> Callable[[Tensor, Tensor], Tensor]:
    products = [[linear(part, dtype) for part in parts] for parts in experts]
    packed = [part.packed for parts in products for part in parts]
    outputs = sum(part.outputs for part in products[0])
    layouts = {(*it[3:], *((part.shape, part.dtype) for part in it.tensors)) for it in packed}
    if len(packed) == len(products) and len(layouts) == 1:
        columns = zip(*(it.tensors for it in packed), strict=True)
        return Stack(packed[0].map(lambda _: _stacked(next(columns))), outputs)

    def one_by_one(x: Tensor, starts: Tensor) -> Tensor:
        """Activation order can give each expert's share of the inputs another padded size."""
        out = x.new_empty(len(x), outputs)
        for parts, (begin, end) in zip(products, itertools.pairwise(starts.tolist()), strict=True):
            if begin < end:
                out[begin:end] = QuantizedLinear(parts).apply(None, x[begin:end])
        return out

    return one_by_one


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    (out,) = allocate_together([(len(tensors), *tensors[0].shape)], tensors[0].dtype)
    return torch.stack(list(tensors), out=out)
