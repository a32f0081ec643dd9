"""Twins of the Triton kernels that vLLM's runner launches, for tensors in host memory."""

import functools

from vllm.triton_utils import HAS_TRITON
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.sample.ops import topk_topp_sampler

from . import (  # noqa: F401
    batch,
    block_tables,
    eagle,
    logits,
    logprobs,
    ngram,
    recurrent,
    sampling,
    speculation,
    thinking,
)
from .twin import TWINS


@functools.cache
def install() -> None:
    overrides: dict[str, object] = dict(TWINS)
    if HAS_TRITON:  # The host turns to its own torch version only when Triton is absent.
        overrides[f"{topk_topp_sampler.__name__}.apply_top_k_top_p_triton"] = (
            lambda scores, k, p, **_: topk_topp_sampler.apply_top_k_top_p_pytorch(scores, k, p)
        )
    register_kernels(overrides)
