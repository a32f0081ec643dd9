"""Twins of the Triton kernels that vLLM's runner launches.

Most are in NumPy, for tensors in host memory. Those of its speculators are in torch, and Ascend
runs them too. Each takes its kernel's arguments by position. `patch.contract` checks that they have
not moved.
"""

import functools

from vllm.triton_utils.dispatcher import register_kernels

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
from .twin import TWINS


@functools.cache
def install() -> None:
    register_kernels(TWINS)
