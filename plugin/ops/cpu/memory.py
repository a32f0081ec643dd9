"""Memory for packed weights."""

import contextlib
import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor


def allocate_together(shapes: Sequence[tuple[int, ...]], dtype: torch.dtype) -> list[Tensor]:
    """One tensor for each shape, end to end in huge pages that take memory once written.

    A decoding step reads every weight once, so with small pages it misses the TLB every 4 KiB.
    """
    sizes = [torch.Size(shape).numel() for shape in shapes]
    if not sizes:
        return []
    region = mmap.mmap(-1, sum(sizes) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # Linux can be built without huge pages.
        region.madvise(mmap.MADV_HUGEPAGE)
    pieces = torch.frombuffer(region, dtype=dtype).split(sizes)
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def release_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MiB, the size of many a weight matrix, for itself."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
