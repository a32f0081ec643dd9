"""Each op's call into C++. The reference of the same name documents it.

The CPU backend's layers call these directly. Each product sweeps the caches, after which torch's
dispatcher takes longer than most kernels do.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..linear import Packed
from . import arguments
from .arguments import address, require, rows
from .library import DeltaLayer, Scoring, call


def linear(out: Tensor, x: Tensor, bias: Tensor | None, *matrix: Any, **_: Any) -> None:
    (count, inputs), outputs = x.shape, out.shape[-1]
    call(
        "linear",
        rows("out", out, x.dtype, count, outputs),
        rows("x", x, x.dtype, count, inputs),
        arguments.linear(Packed(*matrix), bias, x.dtype, inputs, outputs),
    )


def grouped_linear(out: Tensor, x: Tensor, starts: Tensor, *matrices: Any, **_: Any) -> None:
    (count, inputs), outputs, stack = x.shape, out.shape[-1], Packed(*matrices)
    for tensor in stack.tensors:
        is_whole = tensor.is_contiguous() and len(tensor) == len(stack.weights)
        require(is_whole, "the matrices must lie end to end")
    call(
        "grouped_linear",
        rows("out", out, x.dtype, count, outputs),
        rows("x", x, x.dtype, count, inputs),
        arguments.linear(stack.at(0), None, x.dtype, inputs, outputs),
        address("starts", starts, torch.int64, len(stack.weights) + 1),
        len(stack.weights),
    )


def add_low_rank(
    out: Tensor, x: Tensor, slots: Tensor, downs: Sequence[Tensor], ups: Sequence[Tensor]
) -> None:
    (count, inputs), outputs = x.shape, out.shape[-1]
    call(
        "add_low_rank",
        rows("out", out, torch.float32 if out.dtype == torch.float32 else x.dtype, count, outputs),
        rows("x", x, x.dtype, count, inputs),
        arguments.low_rank(downs, ups, x.dtype, inputs, outputs),
        len(ups),
        address("slots", slots, torch.int64, count),
    )


def rms_norm(
    out: Tensor,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    epsilon: float,
    plus_one: bool = False,
) -> None:
    count, width = x.shape
    call(
        "rms_norm",
        rows("out", out, x.dtype, count, width),
        rows("x", x, x.dtype, count, width),
        None if residual is None else rows("residual", residual, x.dtype, count, width),
        address("weight", weight, x.dtype, width),
        epsilon,
        plus_one,
    )


def silu_and_mul(out: Tensor, x: Tensor) -> None:
    count, width = out.shape
    call(
        "silu_and_mul",
        rows("out", out, x.dtype, count, width),
        rows("x", x, x.dtype, count, 2 * width),
    )


def rotary(x: Tensor, positions: Tensor, cos_sin: Tensor, head_size: int) -> None:
    count, width = x.shape
    require(head_size > 0 and width % head_size == 0, "x must hold whole attention heads")
    call(
        "rotary",
        rows("x", x, x.dtype, count, width),
        address("positions", positions, torch.int64, count),
        arguments.rotary_table(cos_sin, x.dtype, head_size),
        head_size,
    )


def write_kv(cache: Tensor, key: Tensor, value: Tensor, slot_mapping: Tensor) -> None:
    pages = arguments.cache(cache, key.dtype)
    count, width = len(key), pages.num_heads * pages.head_size
    call(
        "write_kv",
        pages,
        rows("key", key, key.dtype, count, width),
        rows("value", value, key.dtype, count, width),
        address("slot_mapping", slot_mapping, torch.int64, count),
    )


def paged_attention(
    out: Tensor,
    query: Tensor,
    cache: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    scale: float,
    soft_cap: float,
    window: int,
    causal: bool = True,
    sinks: Tensor | None = None,
) -> None:
    count, width = query.shape
    pages = arguments.cache(cache, query.dtype)
    arguments.check_query_width(width, pages)
    require(window >= 0, "the window must not be negative")
    heads = width // pages.head_size
    at = None if sinks is None else address("sinks", sinks, torch.float32, heads)
    call(
        "paged_attention",
        rows("out", out, query.dtype, count, width),
        rows("query", query, query.dtype, count, width),
        pages,
        arguments.batch(query_start_loc, seq_lens, block_table),
        Scoring(scale, soft_cap, window, causal, at),
    )


def causal_conv(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    states: Tensor,
    query_start_loc: Tensor,
    blocks: Tensor,
    resumes: Tensor,
    num_saved: Tensor,
) -> None:
    count, width = x.shape
    require(states.shape[2:] == (width,), "the states must have the channels of x")
    call(
        "causal_conv",
        rows("out", out, x.dtype, count, width),
        rows("x", x, x.dtype, count, width),
        rows("weight", weight, x.dtype, len(weight), width),
        None if bias is None else address("bias", bias, x.dtype, width),
        silu,
        arguments.states(states, x.dtype),
        arguments.state_batch(query_start_loc, blocks, resumes, num_saved),
    )


def gated_delta_rule(
    out: Tensor,
    qkv: Tensor,
    gate: Tensor,
    strength: Tensor,
    step: Tensor,
    log_rate: Tensor,
    step_bias: Tensor,
    norm_weight: Tensor,
    epsilon: float,
    states: Tensor,
    query_start_loc: Tensor,
    blocks: Tensor,
    resumes: Tensor,
    num_saved: Tensor,
) -> None:
    (count, width), (_, heads, key_size, value_size), dtype = qkv.shape, states.shape, qkv.dtype
    key_heads, rest = divmod(width - heads * value_size, 2 * key_size)
    require(key_heads > 0 == rest and heads % key_heads == 0, "qkv must hold whole DeltaNet heads")
    layer = DeltaLayer(
        address("log_rate", log_rate, torch.float32, heads),
        address("step_bias", step_bias, torch.float32, heads),
        address("norm_weight", norm_weight, dtype, value_size),
        key_size,
        value_size,
        epsilon,
    )
    call(
        "gated_delta_rule",
        rows("out", out, dtype, count, heads * value_size),
        rows("qkv", qkv, dtype, count, width),
        rows("gate", gate, dtype, count, heads * value_size),
        rows("strength", strength, dtype, count, heads),
        rows("step", step, dtype, count, heads),
        layer,
        arguments.states(states, torch.float32),
        arguments.state_batch(query_start_loc, blocks, resumes, num_saved),
    )


def verify(
    sampled: Tensor,
    num_sampled: Tensor,
    logits: Tensor,
    inputs: Tensor,
    cu_num_logits: Tensor,
    samples: Tensor | None,
    typical: Tensor | None,
    threshold: float,
    alpha: float,
) -> None:
    """The reference, with NumPy's faster argmax, which treats ties and NaN as torch's does."""
    if samples is None:
        samples = torch.from_numpy(logits.float().numpy().argmax(axis=1))
    rows = logits, inputs, cu_num_logits, samples
    ops.verify.reference(sampled, num_sampled, *rows, typical, threshold, alpha)


def batch_memcpy(sources: Tensor, destinations: Tensor, sizes: Tensor) -> None:
    count = len(sizes)
    call(
        "batch_memcpy",
        address("sources", sources, torch.int64, count),
        address("destinations", destinations, torch.int64, count),
        address("sizes", sizes, torch.int64, count),
        count,
    )
