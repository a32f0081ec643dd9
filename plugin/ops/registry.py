"""Registers ops and their device implementations with `torch.library`."""

from collections.abc import Callable
from typing import Generic, ParamSpec

import torch

P = ParamSpec("P")

_library = torch.library.Library("volley", "DEF")


class Op(Generic[P]):
    """`torch.ops.volley.<name>`, dispatched on the device of its tensors."""

    def __init__(self, reference: Callable[P, None], writes: tuple[str, ...]) -> None:
        self.name = reference.__name__
        self.reference = reference
        self.writes = writes
        self.has_implementation = False
        _library.define(self.name + torch.library.infer_schema(reference, mutates_args=writes))
        _library.impl(self.name, reference, "CompositeExplicitAutograd")
        torch.library.register_fake(f"volley::{self.name}", lambda *_, **__: None, lib=_library)
        self.overload = getattr(torch.ops.volley, self.name).default

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> None:
        self.overload(*args, **kwargs)

    def add_implementation(self, dispatch_key: str, implementation: Callable[P, None]) -> None:
        _library.impl(self.name, implementation, dispatch_key)
        self.has_implementation = True


def op(*writes: str) -> Callable[[Callable[P, None]], Op[P]]:
    """Makes an op of a reference that writes into the named arguments."""
    return lambda reference: Op(reference, writes)
