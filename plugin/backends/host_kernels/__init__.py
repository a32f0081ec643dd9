"""NumPy twins of the Triton kernels that vLLM's runner launches, for tensors in host memory.

Each takes its kernel's arguments by position. `patch.contract` checks that they have not moved.
"""

import functools

from vllm.triton_utils.dispatcher import register_kernels

from . import (  # noqa: F401
    batch,
    block_tables,
    eagle,
    logits,
    logprobs,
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
