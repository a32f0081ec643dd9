"""Implementations of the Triton kernels that vLLM's runner launches.

Most are in NumPy, for tensors in host memory. Those of its speculators are in torch, and Ascend
runs them too. Each takes its kernel's arguments by name: see `implementation.py`.
"""

import functools

from . import (  # noqa: F401
    batch,
    block_tables,
    dflash,
    eagle,
    logits,
    logprobs,
    mtp,
    ngram,
    recurrent,
    rejection,
    sampling,
    speculation,
    thinking,
)
from .implementation import IMPLEMENTATIONS, register


@functools.cache
def install() -> None:
    register(IMPLEMENTATIONS)
