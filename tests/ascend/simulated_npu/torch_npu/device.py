"""The device of `device.cpp`, and the record of what was asked of it."""

import ctypes
import os
import pickle
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

BUILD = Path(os.environ["SIMULATED_NPU_BUILD"])
_library = ctypes.CDLL(BUILD / "libtorch_npu.so")
current, waits, capturing, capacity = (
    ctypes.c_int64.in_dll(_library, name)
    for name in ("current_device", "num_waits", "is_capturing", "capacity")
)
_recorded = set()


def on_cpu(values):
    """The same memory, as CPU tensors."""
    return tree_map_only(torch.Tensor, torch.ops.simulated_npu.on_cpu, values)


def describe(values):
    def meta(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    return tree_map_only(torch.Tensor, meta, values)


def record(kind, key, entry):
    """Once for each key, in a file for each process."""
    if (kind, key) not in _recorded:
        _recorded.add((kind, key))
        with open(BUILD / f"{kind}-{os.getpid()}.record", "ab") as file:
            pickle.dump((key, entry()), file)
