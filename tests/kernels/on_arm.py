"""A pytest plugin that sends each call of a CPU kernel to an aarch64 build under qemu-user.

There is no Arm Python here, so only the kernels run in the emulator. All the memory that a call's
arguments lead to is copied into a file that both sides map, its pointers are rewritten to match,
and it is copied back afterwards. `emulation/call_server.cpp` is the other side.
"""

import ctypes
import mmap
import os
import struct
import subprocess
import tempfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from vllm_volley.ops.cpu import library

# Where the server maps the file.
ADDRESS, SIZE = 1 << 40, 1 << 28
# The oldest cores that Arm servers have, so that no later instruction slips in.
QEMU = ["qemu-aarch64", "-cpu", "cortex-a57", "-L", "/usr/aarch64-linux-gnu"]


def bytes_at(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class Emulator:
    def __init__(self, server, kernels):
        self.file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.file.truncate(SIZE)
        self.shared = np.frombuffer(mmap.mmap(self.file.fileno(), SIZE), np.uint8)
        command = [*QEMU, server, kernels, self.file.name, str(ADDRESS), str(SIZE)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        # By address: the size, whether it may hold pointers, and the object that owns it.
        self.regions = {}
        self.called = set()

    def note_tensor(self, tensor):
        storage = tensor.untyped_storage()
        self.regions[storage.data_ptr()] = storage.nbytes(), tensor.dtype == torch.int64, storage
        return torch._C.TensorBase.data_ptr(tensor)

    def note_structure(self, structure, addressof=ctypes.addressof):
        whole = structure if structure._b_base_ is None else structure._b_base_
        self.regions[addressof(whole)] = ctypes.sizeof(whole), True, whole
        return addressof(structure)

    def call(self, name, returns, *arguments):
        self.called.add(name)
        numbers = [it for it in arguments if isinstance(it, float)]
        words = [
            it or 0 if it is None or isinstance(it, int) else self.note_structure(it)
            for it in arguments
            if not isinstance(it, float)
        ]
        starts, copies, end = np.array([0, *sorted(self.regions)]), {}, 0

        def moved(word):
            """If it points into a known region, its place in the copy. Otherwise itself."""
            nonlocal end
            start = int(starts[starts.searchsorted(max(word, 0), "right") - 1])
            size, has_pointers, _ = self.regions.get(start, (0, False, None))
            if not start <= word < start + size:
                return word
            if start not in copies:
                copies[start], end = end + start % 64, end + size // 64 * 64 + 128
                copy = self.shared[copies[start] :][:size]
                copy[:] = bytes_at(start, size)
                if has_pointers:
                    copy.view(np.int64)[:] = list(map(moved, copy.view(np.int64).tolist()))
            return ADDRESS + copies[start] + word - start

        words = [*map(moved, words), *[0] * (8 - len(words))]
        self.process.stdin.write(
            struct.pack("32s8qd", f"volley_{name}".encode(), *words, sum(numbers))
        )
        self.process.stdin.write(struct.pack("q", returns is ctypes.c_char_p))
        self.process.stdin.flush()
        result, text = struct.unpack("q128s", self.process.stdout.read(136))
        for start, offset in copies.items():
            size, has_pointers, _ = self.regions[start]
            if not has_pointers:  # No kernel writes to int64 tensors or to structures.
                bytes_at(start, size)[:] = self.shared[offset : offset + size]
        return {None: None, ctypes.c_char_p: text.rstrip(b"\0"), ctypes.c_int64: result}[returns]


emulator = Emulator(os.environ["ARM_SERVER"], os.environ["ARM_KERNELS"])
remote = {
    f"volley_{name}": partial(emulator.call, name, returns)
    for name, (returns, _) in library._SIGNATURES.items()
}
library._load = lambda _: SimpleNamespace(**remote)
torch.Tensor.data_ptr = lambda tensor: emulator.note_tensor(tensor)
ctypes.addressof = emulator.note_structure


@pytest.fixture(autouse=True)
def _forget_earlier_memory():
    emulator.regions.clear()


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"ran on Arm: {' '.join(sorted(emulator.called))}")


def pytest_unconfigure():
    emulator.process.communicate()
