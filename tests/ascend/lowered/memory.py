"""The memory of a lowered kernel: its tensors, and the buffers on the chip."""

import ctypes
from dataclasses import dataclass, replace

import numpy as np
import torch

# NumPy has no bfloat16, so such values are float32 everywhere but in a tensor.
DTYPES = {"i1": np.bool_, "index": np.int64, "bf16": np.float32}
DTYPES |= {f"i{bits}": getattr(np, f"int{bits}") for bits in (8, 16, 32, 64)}
DTYPES |= {f"f{bits}": getattr(np, f"float{bits}") for bits in (16, 32)}


class UnsafeAccess(AssertionError):
    pass


def garbage(shape, element):
    """What a buffer holds before it is written: NaN, or an index that no tensor has."""
    dtype = DTYPES[element]
    value = np.nan if "f" in element else True if element == "i1" else np.iinfo(dtype).max // 3
    return np.full(shape, value, dtype)


@dataclass(frozen=True)
class Extent:
    """The bytes from a tensor's first element to its last."""

    name: str
    start: int
    end: int

    @classmethod
    def of(cls, name, tensor):
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        start = torch._C.TensorBase.data_ptr(tensor)
        return cls(name, start, start + (last + 1) * tensor.itemsize * bool(tensor.numel()))


@dataclass(frozen=True)
class Window:
    """A memref into the device's memory. It may point anywhere until it is read or written.

    extents: the one tensor that it came from, or for a raw address every tensor that gave one out.
    """

    extents: tuple[Extent, ...]
    address: int
    element: str
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    @property
    def stored(self):
        return np.dtype(np.uint16 if self.element == "bf16" else DTYPES[self.element])

    def moved(self, offset, shape, strides):
        address = self.address + offset * self.stored.itemsize
        return replace(self, address=address, shape=tuple(shape), strides=tuple(strides))

    def _array(self, verb):
        if min(self.shape) < 0:
            raise UnsafeAccess(f"it {verb} {self.shape} elements of {self.extents[0].name}")
        if 0 in self.shape:
            return np.empty(self.shape, self.stored)
        size = self.stored.itemsize
        steps = [stride * size for stride in self.strides]
        length = size + sum((n - 1) * step for n, step in zip(self.shape, steps, strict=True))
        if not any(it.start <= self.address <= it.end - length for it in self.extents):
            it = min(self.extents, key=lambda it: abs(it.start - self.address))
            first, count = (self.address - it.start) // size, (it.end - it.start) // size
            span = f"{first} to {first + length // size - 1}"
            raise UnsafeAccess(f"it {verb} elements {span} of {it.name}, which has {count}")
        memory = (ctypes.c_char * length).from_address(self.address)
        return np.ndarray(self.shape, self.stored, memory, strides=steps)

    def read(self):
        values = self._array("reads")
        if self.element == "bf16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.copy()

    def write(self, values):
        if self.element == "bf16":
            values = np.ascontiguousarray(values).view(np.uint32) >> 16
        self._array("writes")[...] = values

    def rows(self):
        """The range of addresses of each run of consecutive elements."""
        size, run = self.stored.itemsize, self.strides[-1] == 1
        for index in np.ndindex(self.shape[:-1] if run else self.shape):
            start = self.address + size * sum(map(int.__mul__, index, self.strides))
            yield start, start + size * (self.shape[-1] if run else 1)
