"""The ops on CUDA: the kernels from `csrc/cuda/` if they can run, and otherwise Triton's."""

import functools
from importlib.util import find_spec
from typing import Any

from ... import ops
from .native import Library


def load() -> tuple[Any, str | None]:
    """The implementations, and why they are Triton's if they are."""
    if (spec := find_spec(f"{__name__}._kernels")) is None:
        problem = "the package was installed without a working nvcc"
    else:
        try:
            library = Library(str(spec.origin))
            library.probe()
            return library, None
        except (OSError, RuntimeError) as error:
            problem = f"the compiled ones cannot run here ({error})"
    from .. import triton_kernels

    return triton_kernels, problem


@functools.cache
def install() -> str | None:
    """Makes the ops run on CUDA tensors. Returns why they fall back to Triton, if they do."""
    implementations, problem = load()
    for op in (ops.batch_memcpy, ops.lay_out_draft, ops.verify):
        op.add_implementation("CUDA", getattr(implementations, op.name))
    return problem
