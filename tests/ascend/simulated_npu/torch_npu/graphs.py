"""Graphs. A replay repeats the captured calls on the captured tensors, and nothing else."""

import contextlib
import functools
import os
import weakref
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from torch_npu import device
from torch_npu.rules import VLLM_ASCEND, rules_of

# The graph being captured, and the graph and number of the task being updated.
_captured, _updated = [], []
num_updates = 0
STREAMS = 2048
# For each live graph, the streams that it holds.
streams = weakref.WeakKeyDictionary()


class Stream(torch.Stream):
    def __new__(cls, device=None):
        return super().__new__(cls, "npu")


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False):
        return super().__new__(cls, "npu")


class ExternalEvent:
    """A replay stops where its capture waited for one, until the host records it."""

    def wait(self, stream=None):
        self.graph = _captured[-1]
        self.graph.num_events += 1

    def reset(self, stream=None):
        pass

    def record(self, stream=None):
        assert self.graph.num_awaited, "only an update after its replay is emulated"
        self.graph.num_awaited -= 1
        if not self.graph.num_awaited:
            self.graph._run_updated()


def is_current_stream_capturing():
    return bool(_captured)


def graph_task_group_begin(stream):
    assert _captured


def graph_task_group_end(stream):
    return _captured[-1], len(_captured[-1]._calls) - 1


def graph_task_update_begin(stream, handle):
    _updated.append(handle)


def graph_task_update_end(stream):
    _updated.pop()


def as_one_task(function):
    """For work that torch does not dispatch. Its results must be written into its arguments."""

    @functools.wraps(function)
    def run(*args, **kwargs):
        if _updated:
            npu_graph, number = _updated[-1]
            assert npu_graph._calls[number][0] is function, "an update calls another operator"
            npu_graph._calls[number] = function, args, kwargs, None
            return None
        if not _captured or not device.capturing.value:
            return function(*args, **kwargs)
        _captured[-1]._calls.append((function, args, kwargs, None))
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
            _captured[-1]._calls.append((function, args, kwargs, results))
        return results


class NPUGraph:
    def __init__(self):
        self._calls, self.auto_dispatch_capture = [], False
        # The updates that each replay waits for, and those that the last one still does.
        self.num_events = self.num_awaited = 0
        self.graph_dispatch_mode = SimpleNamespace(update_stream=Stream())

    def capture_begin(self, pool=None, capture_error_mode="global"):
        require = rules_of("torch_npu", "libtorch_npu.so")
        require(os.environ.get("TASK_QUEUE_ENABLE") != "2", "task queue")
        options = os.environ.get("PYTORCH_NPU_ALLOC_CONF", "")
        require("pin_memory_expandable_segments:True" not in options, "pinned segments")
        _captured.append(self)
        device.capturing.value = 1
        self.mode = _Capture().__enter__()

    def capture_end(self):
        self.mode.__exit__(None, None, None)
        device.capturing.value = 0
        _take_streams(_captured.pop())

    def replay(self):
        """Attention waits for its update, so nothing is ready until then."""
        assert not self.num_awaited, "a replay was never updated, and the device would hang"
        self.num_awaited = self.num_events + self.auto_dispatch_capture
        if not self.num_awaited:
            self._run()

    def update(self, cpu_update_input):
        assert self.auto_dispatch_capture
        assert self.num_awaited, "only an update after its replay is emulated"
        calls = [kwargs for function, _, kwargs, _ in self._calls if "attention" in str(function)]
        changes = cpu_update_input * len(calls) if len(cpu_update_input) == 1 else cpu_update_input
        require = rules_of("torch_npu", "npu/graphs.py, update_capture_record")
        require(len(changes) == len(calls), "one update for all attention calls, or one for each")
        for kwargs, change in zip(calls, changes, strict=True):
            kwargs.update({name: list(value) for name, value in change.items() if name in kwargs})
        self.num_awaited = 0
        self._run_updated()

    def _run_updated(self):
        global num_updates
        num_updates += 1
        self._run()

    @torch.inference_mode()
    def _run(self):
        for function, args, kwargs, captured in self._calls:
            results = function(*args, **kwargs)
            for old, new in zip(tree_leaves(captured), tree_leaves(results), strict=False):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def _take_streams(npu_graph):
    """One for the graph, and one or two for each process group that it uses."""
    arguments = (it for _, args, _, _ in npu_graph._calls for it in args)
    groups = {id(it) for it in arguments if isinstance(it, torch.distributed.ProcessGroup)}
    needed = 1 + len(groups) * (1 if os.environ.get("HCCL_OP_EXPANSION_MODE") == "AIV" else 2)
    require = rules_of(VLLM_ASCEND, "update_aclgraph_sizes in 0.11, and compilation/acl_graph.py")
    require(sum(streams.values()) + needed <= STREAMS, "error code is 207008: no stream is left")
    streams[npu_graph] = needed


@contextlib.contextmanager
def graph(npu_graph, pool=None, stream=None, auto_dispatch_capture=False):
    npu_graph.auto_dispatch_capture = auto_dispatch_capture
    npu_graph.capture_begin(pool)
    try:
        yield
    finally:
        npu_graph.capture_end()
