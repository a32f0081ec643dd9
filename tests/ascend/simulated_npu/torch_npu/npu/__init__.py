"""`torch.npu`. Each public name here must be one of the real module's, with the same arguments."""

import contextlib
import os
import types

import torch

from torch_npu import device as _device
from torch_npu.graphs import NPUGraph, Stream, graph
from torch_npu.npu import utils

__all__ = ["NPUGraph", "Stream", "graph", "utils"]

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


def empty_cache():
    pass


def manual_seed_all(seed):
    pass


def _is_in_bad_fork():
    return False


def current_stream(device=None):
    return Stream()


def stream(stream):
    return contextlib.nullcontext()


def graph_pool_handle():
    return 0, 1
