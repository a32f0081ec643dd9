"""Records what a pass does to tensors, so that it can be done again with no Python in between.

It is the CPU's counterpart of a GPU's graph. Kernels, and torch's ops that `elementwise` covers,
are replayed in runs of one native call each. Any other op of torch's is called on the same memory.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tag, Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from . import elementwise, library
from .pool import Pool

aten = torch.ops.aten

# Ops that are written in Python, and so can be seen into.
PYTHON_NAMESPACES = "vllm", "volley"
ALLOCATIONS = aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty


class _Run:
    """Kernel calls with nothing between them."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, Sequence[Any]]] = []

    @functools.cached_property
    def table(self) -> Any:
        """It points into `calls`."""
        return (library.Call * len(self.calls))(*(library.encode(*it) for it in self.calls))

    def __call__(self) -> None:
        library.call("replay", self.table, len(self.calls))


class Recording(TorchDispatchMode):
    """While it is `running`, the pass really runs, and its new tensors lie in the pool."""

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self.pool, self.size = pool, 0
        self.steps: list[Callable[[], object]] = []
        # A kernel has only their addresses.
        self.constants: list[Tensor] = []
        # Why a replay could go wrong, if it could.
        self.obstacle = ""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with library.listening(self._add_kernel), self:
            yield

    def replay(self) -> None:
        for step in self.steps:
            step()

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_view(op):
            return op(*args, **kwargs)
        self.obstacle = self.obstacle or _obstacle(op, args)
        if self.obstacle:
            return op(*args, **kwargs)
        if key := _key_of_parts(op):
            with self:
                return op._op_dk(key, *args, **kwargs)
        result = op(*args, **kwargs)
        if op == aten.lift_fresh.default:  # A tensor made from Python's values.
            op = aten.clone.default
            self.constants.append(result)
        if op._schema.is_mutable:
            return self._add_writer(op, result, args, kwargs)
        return self._add_maker(op, result, args, kwargs)

    def _add_writer(self, op: Any, result: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if any(it.alias_info is None for it in op._schema.returns):
            self.obstacle = f"{op} both writes to a tensor and makes one"
        elif not self._add_native(op, args[0] if args else result, args, kwargs):
            self._add_step(self._bound(op, args, kwargs))
        return result

    def _add_maker(self, op: Any, result: Any, args: Sequence[Any], kwargs: Any) -> Any:
        is_single = isinstance(result, Tensor)
        made = [result] if is_single else result
        if not isinstance(made, (list, tuple)) or not all(isinstance(it, Tensor) for it in made):
            self.obstacle = f"{op} gives Python the values in a tensor"
            return result
        places = [self.pool.empty_like(it) for it in made]
        if op.overloadpacket not in ALLOCATIONS:
            for place, tensor in zip(places, made, strict=True):
                place.copy_(tensor)
            if not self._add_native(op, places[0], args, kwargs):
                outs = [self.pool.alias(it) for it in places]
                self._add_step(functools.partial(_write, outs, self._bound(op, args, kwargs)))
        return places[0] if is_single else type(result)(places)

    def _bound(self, op: Any, args: Sequence[Any], kwargs: Any) -> Callable[[], Any]:
        args, kwargs = tree_map_only(Tensor, self.pool.alias, (args, kwargs))
        return functools.partial(op, *args, **kwargs)

    def _add_native(self, op: Any, out: Tensor, args: Sequence[Any], kwargs: Any) -> bool:
        calls = elementwise.describe(op, out, args, kwargs)
        for call in calls or ():
            self._add_kernel("elementwise", [call])
        return calls is not None

    def _add_kernel(self, name: str, args: Sequence[Any]) -> None:
        if name not in library.REPLAYED:
            self.obstacle = f"it calls the kernel {name}"
        if not (self.steps and isinstance(run := self.steps[-1], _Run)):
            self.steps.append(run := _Run())
        run.calls.append((name, args))
        self.size += 1

    def _add_step(self, step: Callable[[], object]) -> None:
        self.steps.append(step)
        self.size += 1


def _write(outs: list[Tensor], op: Callable[[], Any]) -> None:
    made = op()
    for out, tensor in zip(outs, [made] if isinstance(made, Tensor) else made, strict=True):
        out.copy_(tensor)


@functools.cache
def _is_view(op: Any) -> bool:
    """Whether it never does more than give another name to the same memory."""
    if op == aten.lift_fresh.default or _key_of_parts(op):
        return False
    return op.is_view or op in (aten._unsafe_view.default, aten.detach_.default)


@functools.cache
def _key_of_parts(op: Any) -> DispatchKey | None:
    """The key under which it runs other ops or our kernels, if it does nothing else."""
    if op.namespace in PYTHON_NAMESPACES:
        return DispatchKey.CPU
    if op == aten.one_hot.default:  # Its parts read the values, to check them.
        return None
    has = op.has_kernel_for_dispatch_key
    is_composite = has(DispatchKey.CompositeImplicitAutograd) and not has(DispatchKey.CPU)
    return DispatchKey.CompositeImplicitAutograd if is_composite else None


def _obstacle(op: Any, args: Sequence[Any]) -> str:
    if op == aten.index.Tensor:  # Only a mask makes its shape vary.
        is_masked = any(it is not None and it.dtype == torch.bool for it in args[1])
        return "it indexes by a mask" * is_masked
    if op == aten.one_hot.default and args[1:]:  # The number of classes is given.
        return ""
    return _obstacle_in_any_call(op)


@functools.cache
def _obstacle_in_any_call(op: Any) -> str:
    if op.namespace not in ("aten", *PYTHON_NAMESPACES):
        return f"it calls {op}"
    if op == aten.resolve_conj.default:  # `tolist` and `numpy` dispatch nothing else of their own.
        return "Python reads the values in a tensor"
    if Tag.dynamic_output_shape in op.tags or Tag.inplace_view in op.tags:
        return f"{op} changes a shape"
    return ""
