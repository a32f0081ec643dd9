"""Replacements for those of vLLM's Triton kernels that Ascend's compiler refuses."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from vllm.triton_utils.dispatcher import override_kernel_heuristics, register_kernels
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

SAMPLE = "vllm.v1.worker.gpu.sample"
SMALLEST = tl.constexpr(2.0**-31)


@triton.jit
def _uniform(seed, offset, includes_zero: tl.constexpr):
    """Given a 64-bit offset, this Triton would use 64-bit products, which the device lacks."""
    return tl.maximum(tl.rand(seed, offset.to(tl.int32)), 0.0 if includes_zero else SMALLEST)


@triton.jit
def _token_at(all_token_ids, stride, inputs, first_row, state, known, position):
    """A known token, or else a draft. The host's version returns early, which does not lower."""
    old = tl.load(all_token_ids + state * stride + tl.minimum(position, known - 1))
    new = tl.load(inputs + first_row + tl.maximum(position - known + 1, 0))
    return tl.where(position < known, old, new)


def _top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None, *_: Any, **__: Any) -> Tensor:
    """`npu_top_k_top_p` is no use: its docs allow no k above 1024, and "no limit" is a large k."""
    return apply_top_k_top_p_pytorch(logits, k, p)


def _fill_logprob_token_ids(
    token_ids: Tensor,
    _ids_stride: int,
    valid: Tensor,
    _valid_stride: int,
    sampled: Tensor,
    top_ids: Tensor,
    _top_stride: int,
    states: Tensor,
    num_requested: Tensor,
    requested_ids: Tensor,
    _requested_stride: int,
    NUM_TOPK: int,
    **_: Any,
) -> None:
    """Each row's sample, then the tokens that its request named, or else its likeliest."""
    counts = num_requested[states, None]
    named, likeliest = torch.zeros_like(token_ids[:, 1:]), torch.zeros_like(token_ids[:, 1:])
    width = min(named.shape[1], requested_ids.shape[1])
    named[:, :width] = requested_ids[states, :width]
    if NUM_TOPK:
        likeliest[:, :NUM_TOPK] = top_ids
    columns = torch.arange(valid.shape[1], device=valid.device)
    valid.copy_(columns <= counts.masked_fill(counts == 0, NUM_TOPK))
    token_ids[:, 0] = sampled
    token_ids[:, 1:] = torch.where(counts > 0, named, likeliest) * valid[:, 1:]


@functools.cache
def install() -> None:
    # At its own size, this one overflows the on-chip buffer.
    override_kernel_heuristics({f"{SAMPLE}.penalties._penalties_kernel": {"BLOCK_SIZE": 2048}})
    register_kernels(
        {
            f"{SAMPLE}.gumbel.tl_rand32": _uniform,
            f"{SAMPLE}.logprob._fill_logprob_token_ids_kernel": _fill_logprob_token_ids,
            f"{SAMPLE}.thinking_budget._load_effective_token": _token_at,
            "vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p": _top_k_top_p,
        }
    )
