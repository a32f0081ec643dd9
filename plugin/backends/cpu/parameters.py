"""Parameters whose values live in packed matrices, and the way back to plain ones."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from ...ops.cpu.memory import release_freed_memory
from ...ops.cpu.packing import pack
from ...ops.linear import Packed, unpack

T = TypeVar("T")
# Gives views of a parameter's matrices, each [outputs, inputs].
Split = Callable[[Tensor], Iterable[Tensor]]


class PackedParameter:
    """Takes over `layer.<name>`, of which `matrices` are the packed form, and frees its memory.

    The layer is left with an empty parameter, though its `state_dict` still gives the values.
    keep: leave the plain parameter too, since an embedding reads it.
    """

    def __init__(
        self, layer: Any, name: str, matrices: Sequence[Packed], split: Split, keep: bool = False
    ) -> None:
        self.layer, self.name, self.matrices, self.split = layer, name, matrices, split
        self.shape, self.keep = self.plain.shape, keep
        self.key = ""  # Its latest name in a `state_dict`.
        vars(layer).setdefault("packed_parameters", []).append(self)
        if not keep:
            # A new parameter, because a drafter's layer may share the old one.
            setattr(layer, name, nn.Parameter(self.plain.new_empty(0), requires_grad=False))
            release_freed_memory()
            layer.register_state_dict_post_hook(functools.partial(self._add_to_state))

    @property
    def plain(self) -> nn.Parameter:
        return getattr(self.layer, self.name)

    @property
    def freed_bytes(self) -> int:
        return (self.shape.numel() - self.plain.numel()) * self.plain.element_size()

    def values(self) -> Tensor:
        if not self.freed_bytes:
            return self.plain.data
        values = self.plain.new_empty(self.shape)
        for matrix, packed in zip(self.split(values), self.matrices, strict=True):
            matrix.copy_(unpack(packed)[: len(matrix), : matrix.shape[1]])
        return values

    def _add_to_state(self, _: Any, state: dict[str, Tensor], prefix: str, __: Any) -> None:
        # A layer may be listed under several names. They must share a tensor, or vLLM would save
        # each of them, and then fail to load all but one.
        key = prefix + self.name
        state[key] = state[self.key] if self.key != key and self.key in state else self.values()
        self.key = key

    def repack(self) -> None:
        """In place, so that the matrices stay together in their huge pages."""
        for matrix, packed in zip(self.split(self.plain.data), self.matrices, strict=True):
            pack(matrix, packed.weights)
        if not self.keep:
            self.plain.data = self.plain.new_empty(0)


class derived(functools.cached_property[T]):
    """A property of a module that holds copies or addresses of its parameters."""


def forget_derived(model: nn.Module) -> None:
    for layer in model.modules():
        for name in list(vars(layer)):
            if isinstance(getattr(type(layer), name, None), derived):
                delattr(layer, name)


def packed_parameters(model: nn.Module) -> list[PackedParameter]:
    return [it for layer in model.modules() for it in vars(layer).get("packed_parameters", ())]


@contextlib.contextmanager
def unpacked(model: nn.Module) -> Iterator[None]:
    """Within it, a target has plain parameters. What is written to them is packed afterwards."""
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(release_freed_memory)
        for parameter in packed_parameters(model):
            parameter.plain.data = parameter.values()
            afterwards.callback(parameter.repack)
        yield
