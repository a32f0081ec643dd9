"""Lets a plain function be launched as a Triton kernel is."""

import functools
import pkgutil
import re
from collections.abc import Callable, Mapping
from inspect import Parameter, signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.triton_utils import dispatcher

from .... import releases

Array = np.ndarray[Any, Any]

# By the qualified name of the kernel replaced.
IMPLEMENTATIONS: dict[str, "Implementation"] = {}
# Parameters that a function need not take: arrays know their strides, and need no tiling.
LAYOUT = re.compile(r"\w+_stride(_\d)?|BLOCK_SIZE")


class Implementation:
    """`it[grid](...)` calls `function(grid, ...)` with the arguments that `function` names.

    A parameter has the kernel's name for it, less any `_ptr`. Integer and boolean tensors arrive
    as NumPy views, which index many times faster; floating ones stay tensors.

    in_torch: all stay tensors, and `function` reads no value on the host, so any device can run it.
    ignores: the kernel's other parameters. They repeat a shape, tune a launch, or belong to a
        feature that start-up refuses.
    """

    def __init__(
        self, kernel: str, function: Callable[..., Any], in_torch: bool, ignores: str = ""
    ) -> None:
        self.kernel, self.function, self.in_torch = kernel, function, in_torch
        self.taken, self.ignored = dict(signature(function).parameters), ignores.split()
        self.taken.pop("grid", None)

    @functools.cached_property
    def offered(self) -> list[str]:
        return _parameters_of_original(self.kernel)

    def misfits(self) -> list[str]:
        """The kernel's parameters that `function` does not know, and the reverse."""
        known = {*self.taken, *self.ignored}
        unknown = [it for it in self.offered if it not in known and not LAYOUT.fullmatch(it)]
        needed = [name for name, it in self.taken.items() if it.default is Parameter.empty]
        return unknown + [it for it in needed if it not in self.offered]

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, **kwargs: Any) -> None:
            arguments = self._by_name(args, kwargs)
            if not self.in_torch:
                arguments = {name: _view(value) for name, value in arguments.items()}
            self.function(grid, **arguments)

        return launch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """An implementation of a function that launches kernels gets tensors, and no grid."""
        return self.function(**self._by_name(args, kwargs))

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = (
            *zip(self.offered, args, strict=False),
            *((_plain(k), v) for k, v in kwargs.items()),
        )
        return {name: value for name, value in given if name in self.taken}


def _view(argument: object) -> object:
    if isinstance(argument, Tensor) and not argument.is_floating_point():
        return argument.numpy()
    return argument


def _plain(parameter: str) -> str:
    return parameter.removesuffix("_ptr")


def _parameters(kernel: Any) -> list[str]:
    return [_plain(name) for name in dispatcher._kernel_arg_names(kernel)]


def _parameters_of_original(kernel: str) -> list[str]:
    replaced = dispatcher._registry.get(kernel)
    return _parameters(replaced[0] if replaced else pkgutil.resolve_name(kernel))


def replaces(
    kernel: str, *, in_torch: bool = False, ignores: str = ""
) -> Callable[[Callable[..., Any]], None]:
    """Declares the implementation of `kernel`, named in full or from `vllm.v1.worker`."""
    name = kernel if kernel.startswith("vllm.") else f"vllm.v1.worker.{kernel}"
    return lambda function: IMPLEMENTATIONS.__setitem__(
        name, Implementation(name, function, in_torch, ignores)
    )


def register(replacements: Mapping[str, Any]) -> None:
    """Stops start-up unless every replacement fits, since a misfit could change the text."""
    for kernel, ours in replacements.items():
        try:
            theirs = _parameters_of_original(kernel)
        except (ImportError, AttributeError):
            raise releases.misfit(f"replacement for {kernel}", "it does not exist") from None
        if isinstance(ours, Implementation):
            if names := ours.misfits():
                problem = f"only one of them takes {', '.join(names)}"
                raise releases.misfit(f"replacement for {kernel}", problem)
        # Triton calls one of its own functions by position. A launcher passes on what it is given.
        elif callable(ours) and _parameters(ours) != theirs:
            problem = f"it takes {theirs} instead of {_parameters(ours)}"
            raise releases.misfit(f"replacement for {kernel}", problem)
    dispatcher.register_kernels(replacements)


def spans(starts: Array, count: int) -> list[slice]:
    """The tokens of each of `count` requests, from their cumulative starts."""
    bounds = starts[: count + 1].tolist()
    return list(map(slice, bounds, bounds[1:]))


def requests_of_tokens(starts: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    """Each token's number, and its request's. Tokens past the last request count as its own."""
    rows = torch.arange(num_rows, dtype=starts.dtype, device=starts.device)
    return rows, torch.searchsorted(starts[1:], rows, right=True).clamp(max=len(starts) - 2)
