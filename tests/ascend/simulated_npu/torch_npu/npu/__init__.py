"""`torch.npu`. Each public name here must be one of the real module's, with the same arguments."""

import contextlib
import os
import types

import torch

from torch_npu import device as _device
from torch_npu.graphs import (  # noqa: F401
    Event,
    ExternalEvent,
    NPUGraph,
    Stream,
    graph,
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
    is_current_stream_capturing,
)
from torch_npu.npu import utils  # noqa: F401

config = types.SimpleNamespace(allow_internal_format=False)


def is_available():
    return device_count() > 0


def is_initialized():
    return True


def device_count():
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    return 8 if visible is None else len([number for number in visible.split(",") if number])


def current_device():
    return _device.current.value


def set_device(device):
    assert 0 <= device.index < device_count()
    _device.current.value = device.index


def get_device_name(device_name=None):
    return "Ascend910B3"


def memory_allocated(device=None):
    return torch.accelerator.memory_allocated(device)


def memory_reserved(device=None):
    return torch.accelerator.memory_reserved(device)


def max_memory_allocated(device=None):
    return torch.accelerator.max_memory_allocated(device)


def reset_peak_memory_stats(device=None):
    torch.accelerator.reset_peak_memory_stats()


def memory_stats(device=None):
    return torch.accelerator.memory_stats()


def mem_get_info(device=None):
    return torch.accelerator.get_memory_info()


def get_soc_version():
    return 223  # The 910B3.


def synchronize(device=None):
    torch.accelerator.synchronize()


def empty_cache():
    pass


def manual_seed_all(seed):
    pass


def _is_in_bad_fork():
    return False


def current_stream(device=None):
    return Stream()


def default_stream(device=None):
    return Stream()


def set_stream(stream):
    pass


def stream(stream):
    return contextlib.nullcontext()


def graph_pool_handle():
    return 0, 1
