"""Lets a plain function be launched as a Triton kernel is."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = np.ndarray[Any, Any]

# By the qualified name of the kernel replaced.
TWINS: dict[str, "Twin"] = {}


class Twin:
    """`twin[grid](*args, **constants)` calls `function(grid, *args, **constants)`.

    Integer and boolean tensors arrive as NumPy views, which index many times faster; floating ones
    stay tensors. Both know their own strides, so a twin ignores the strides that it is passed.

    in_torch: all stay tensors, and the twin reads no value on the host, so any device can run it.
    """

    def __init__(self, function: Callable[..., Any], in_torch: bool) -> None:
        self.function, self.in_torch = function, in_torch

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        if self.in_torch:
            return functools.partial(self.function, grid)
        return lambda *args, **constants: self.function(grid, *map(_view, args), **constants)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A twin of a function that launches kernels takes its arguments as they are."""
        return self.function(*args, **kwargs)


def _view(argument: object) -> object:
    if isinstance(argument, Tensor) and not argument.is_floating_point():
        return argument.numpy()
    return argument


def replaces(kernel: str, *, in_torch: bool = False) -> Callable[[Callable[..., Any]], None]:
    """Declares the twin of `kernel`, named in full or from `vllm.v1.worker`."""
    name = kernel if kernel.startswith("vllm.") else f"vllm.v1.worker.{kernel}"
    return lambda function: TWINS.__setitem__(name, Twin(function, in_torch))


def spans(starts: Array, count: int) -> list[slice]:
    """The rows of each of `count` requests, from their cumulative starts."""
    bounds = starts[: count + 1].tolist()
    return list(map(slice, bounds, bounds[1:]))


def requests_of_rows(starts: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    """Each row's number, and its request's. Rows past the last request count as its own."""
    rows = torch.arange(num_rows, dtype=starts.dtype, device=starts.device)
    return rows, torch.searchsorted(starts[1:], rows, right=True).clamp(max=len(starts) - 2)
