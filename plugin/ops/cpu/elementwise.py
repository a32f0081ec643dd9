"""Describes torch's commonest ops to `csrc/cpu/elementwise.cpp`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .library import DTYPES, Elementwise, Operand

aten = torch.ops.aten

# `Operation` in csrc/cpu/api.h.
COPY, NEGATE, ADD, SUBTRACT, MULTIPLY = range(5)
ARITHMETIC = {
    aten.neg.default: NEGATE,
    aten.add.Tensor: ADD,
    aten.add_.Tensor: ADD,
    aten.sub.Tensor: SUBTRACT,
    aten.mul.Tensor: MULTIPLY,
    aten.mul_.Tensor: MULTIPLY,
}
NUM_AXES = 4


def describe(
    op: Any, out: Tensor, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Elementwise] | None:
    """The calls that write the op's result to `out`, or None if only torch can."""
    if op in (aten.clone.default, aten._to_copy.default):
        calls = [_call(COPY, out, args[0])]
    elif op == aten.copy_.default:
        calls = [_call(COPY, out, args[1])]
    elif op == aten.cat.default and all(it.ndim == out.ndim for it in args[0]):
        axis = args[1] if args[1:] else kwargs.get("dim", 0)
        places = out.split([it.shape[axis] for it in args[0]], axis)
        calls = [_call(COPY, *pair) for pair in zip(places, args[0], strict=True)]
    elif op in ARITHMETIC and not kwargs:
        is_alike = all(isinstance(it, Tensor) and it.dtype == out.dtype for it in args)
        calls = [_call(ARITHMETIC[op], out, *args) if is_alike else None]
    else:
        return None
    described = [it for it in calls if it is not None]
    return described if len(described) == len(calls) else None


def _call(operation: int, out: Tensor, a: Tensor, b: Tensor | None = None) -> Elementwise | None:
    if not 0 < out.ndim <= NUM_AXES:
        return None
    shape, operands = (1,) * (NUM_AXES - out.ndim) + out.shape, []
    for tensor in (out, a, a if b is None else b):
        *strides, last = tensor.expand(shape).stride()
        if last != 1 or tensor.dtype not in DTYPES:
            return None
        operands.append(Operand(tensor.data_ptr(), DTYPES[tensor.dtype], tuple(strides)))
    return Elementwise(operation, shape, *operands)
