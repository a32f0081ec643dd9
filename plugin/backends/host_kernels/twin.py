"""Lets a plain function be launched as a Triton kernel is."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

Array = np.ndarray[Any, Any]

# By the qualified name of the kernel replaced.
TWINS: dict[str, "Twin"] = {}


class Twin:
    """`twin[grid](*args, **constants)` calls `function(grid, *args, **constants)`.

    Integer and boolean tensors arrive as NumPy views, which index many times faster; floating ones
    stay tensors. Both know their own strides, so a twin ignores the strides that it is passed.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return lambda *args, **constants: self.function(grid, *map(_view, args), **constants)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A twin of a function that launches kernels takes its arguments as they are."""
        return self.function(*args, **kwargs)


def _view(argument: object) -> object:
    if isinstance(argument, Tensor) and not argument.is_floating_point():
        return argument.numpy()
    return argument


def replaces(kernel: str) -> Callable[[Callable[..., Any]], None]:
    """Declares the twin of `kernel`, named in full or from `vllm.v1.worker`."""
    name = kernel if kernel.startswith("vllm.") else f"vllm.v1.worker.{kernel}"
    return lambda function: TWINS.__setitem__(name, Twin(function))


def spans(starts: Array, count: int) -> list[slice]:
    """The rows of each of `count` requests, from their cumulative starts."""
    bounds = starts[: count + 1].tolist()
    return list(map(slice, bounds, bounds[1:]))
