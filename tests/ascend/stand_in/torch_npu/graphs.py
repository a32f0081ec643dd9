"""Graphs. A replay repeats the captured calls on the captured tensors, and nothing else."""

import contextlib
import functools
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from torch_npu import device

_captured = []
num_updates = 0


class Stream(torch.Stream):
    def __new__(cls, device=None):
        return super().__new__(cls, "npu")


def as_one_task(function):
    """For work that torch does not dispatch. Its results must be written into its arguments."""

    @functools.wraps(function)
    def run(*args, **kwargs):
        if not _captured:
            return function(*args, **kwargs)
        _captured[-1].tasks.append((function, args, kwargs, None))
        with _on_the_device():
            return function(*args, **kwargs)

    return run


@contextlib.contextmanager
def _on_the_device():
    before, device.capturing.value = device.capturing.value, 0
    try:
        with _disable_current_modes():
            yield
    finally:
        device.capturing.value = before


class _Capture(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function.namespace == "vllm":  # A Python function, whose own calls are the tasks.
            with self:
                keys = torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1)
                return function.redispatch(keys, *args, **kwargs)
        with _on_the_device() if function.namespace == "npu" else contextlib.nullcontext():
            results = function(*args, **kwargs)
        tensors = [it for it in tree_leaves((args, results)) if isinstance(it, torch.Tensor)]
        if not all(tensor.is_cpu for tensor in tensors):
            _captured[-1].tasks.append((function, args, kwargs, results))
        return results


class NPUGraph:
    def __init__(self):
        self.tasks, self.auto_dispatch_capture, self.is_waiting = [], False, False
        self.graph_dispatch_mode = SimpleNamespace(update_stream=Stream())

    def replay(self):
        """Under auto dispatch, attention waits for its update, so nothing is ready until then."""
        assert not self.is_waiting, "a replay was never updated, and the device would hang"
        self.is_waiting = self.auto_dispatch_capture
        if not self.is_waiting:
            self._run()

    def update(self, cpu_update_input):
        global num_updates
        assert self.auto_dispatch_capture
        assert self.is_waiting, "only an update after its replay is emulated"
        (changes,), self.is_waiting = cpu_update_input, False
        for _, _, kwargs, _ in self.tasks:
            kwargs.update({name: value for name, value in changes.items() if name in kwargs})
        num_updates += 1
        self._run()

    @torch.inference_mode()
    def _run(self):
        for function, args, kwargs, captured in self.tasks:
            results = function(*args, **kwargs)
            for old, new in zip(tree_leaves(captured), tree_leaves(results), strict=False):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextlib.contextmanager
def graph(npu_graph, pool=None, stream=None, auto_dispatch_capture=False):
    npu_graph.auto_dispatch_capture = auto_dispatch_capture
    _captured.append(npu_graph)
    device.capturing.value = 1
    try:
        with _Capture():
            yield
    finally:
        device.capturing.value = 0
        _captured.pop()
