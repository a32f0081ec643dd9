"""Top-k and top-p in one fused operator, in place of vLLM's Triton kernels."""

import functools

import torch_npu
from torch import Tensor
from vllm.triton_utils.dispatcher import register_kernels


def top_k_top_p(
    logits: Tensor, k: Tensor | None, p: Tensor | None, has_topp_only_rows: bool = True
) -> Tensor:
    """logits: [rows, vocabulary], and p: [rows], both float32. k: [rows], int32.

    For a row with no top-k, vLLM passes the vocabulary's size. The operator's docs allow no k above
    1,024, but vllm-ascend passes such rows as they are.
    """
    if k is None and p is None:
        return logits
    return torch_npu.npu_top_k_top_p(logits, p=p, k=k)


REPLACEMENTS = {"vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p": top_k_top_p}


@functools.cache
def install() -> None:
    register_kernels(REPLACEMENTS)
