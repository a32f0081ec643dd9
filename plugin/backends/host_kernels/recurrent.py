"""Short causal convolutions, as in LFM2, and the bookkeeping of their state.

A state is [blocks, channels, tokens]. Under speculation it also keeps the inputs of the last
step's drafts, and the next step starts reading after however many were accepted.
"""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .twin import Array, replaces, spans


def _convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    """Sums tap by tap, so that a token gets the same bits in a prompt and in a decoding step."""
    taps = inputs.float().unfold(1, weight.shape[1], 1) * weight[:, None]
    total = functools.reduce(torch.add, taps.unbind(2))
    if bias is not None:
        total += bias[:, None]
    return F.silu(total) if silu else total


@replaces("vllm.model_executor.layers.mamba.ops.causal_conv1d._causal_conv1d_fwd_kernel")
def convolve_prompts(
    grid: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    blocks: Array,
    has_state: Array,
    query_start_loc: Array,
    _program_requests: Array,
    _program_offsets: Array,
    out: Tensor,
    *sizes: int,
    SILU_ACTIVATION: bool,
    **_: Any,
) -> None:
    null_block, reach = sizes[-1], weight.shape[1] - 1
    for block, resumes, rows in zip(
        blocks, has_state, spans(query_start_loc, len(blocks)), strict=True
    ):
        if block != null_block and rows.stop > rows.start:
            state = conv_states[block, :, :reach]
            inputs = torch.cat([state if resumes else torch.zeros_like(state), x[:, rows]], dim=1)
            out[:, rows] = _convolve(inputs, weight, bias, SILU_ACTIVATION)
            state.copy_(inputs[:, -reach:])


@replaces("vllm.model_executor.layers.mamba.ops.causal_conv1d._causal_conv1d_update_kernel")
def convolve_steps(
    grid: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    blocks: Array,
    num_accepted: Array | None,
    query_start_loc: Array | None,
    out: Tensor,
    num_reqs: int,
    *sizes: int,
    SILU_ACTIVATION: bool,
    **_: Any,
) -> None:
    null_block, reach = sizes[-1], weight.shape[1] - 1
    if query_start_loc is None:
        pairs = list(zip(x, out, strict=True))
    else:
        pairs = [(x[rows].T, out[rows].T) for rows in spans(query_start_loc, num_reqs)]
    for i, (new, result) in enumerate(pairs):
        if (block := blocks[i].flat[0]) == null_block or not new.numel():
            continue
        skip = 0 if num_accepted is None else num_accepted[i] - 1
        inputs = torch.cat([conv_states[block, :, skip : skip + reach], new], dim=1)
        history = inputs[:, -reach:] if num_accepted is None else inputs[:, 1:]
        conv_states[block, :, : history.shape[1]] = history
        result.copy_(_convolve(inputs, weight, bias, SILU_ACTIVATION))


@replaces("vllm.model_executor.layers.mamba.checkpoint.store_cache_checkpoints_kernel")
def store_checkpoints(
    grid: Any,
    x: Tensor,
    conv_states: Tensor,
    _temporal_checkpoints: Tensor,
    _temporal_states: Tensor,
    query_start_loc: Array,
    offsets: Array,
    blocks: Array,
    *rest: Any,
) -> None:
    """Saves the state as it was part of the way through a prompt, for prefix hits."""
    *_, reach, _channels, _row_size, null_block, has_temporal, _rows, has_token_map, _tile = rest
    if has_temporal or has_token_map:
        raise NotImplementedError("Only a short convolution's checkpoints have a twin.")
    for start, offset, block in zip(query_start_loc, offsets, blocks, strict=False):
        if block != null_block and offset >= reach:
            conv_states[block, :, :reach] = x[start + offset - reach : start + offset].T


@replaces("mamba_utils.preprocess_mamba_align_fused_kernel")
def advance_columns(
    grid: Any,
    req_indices: Array,
    columns: Array,
    num_computed: Array,
    query_start_loc: Array,
    num_accepted: Array,
    previous_columns: Array,
    skips: Array,
    num_reqs: int,
    MAMBA_BLOCK_SIZE: int,
    **_: Any,
) -> None:
    real = np.flatnonzero(req_indices[:num_reqs] >= 0)
    req_indices, num_rows = req_indices[real], np.diff(query_start_loc)[real]
    old, new = columns[req_indices], (num_computed[req_indices] + num_rows - 1) // MAMBA_BLOCK_SIZE
    previous_columns[req_indices], columns[req_indices] = old, new
    skips[req_indices] = np.maximum(num_accepted[req_indices] - 1, 0)
    num_accepted[req_indices[(old >= 0) & (old != new)]] = 1


@replaces("gpu.model_states.mamba_hybrid._scatter_num_accepted_kernel")
def record_num_accepted(grid: Any, req_indices: Array, num_sampled: Array, out: Array) -> None:
    real = req_indices >= 0
    out[req_indices[real]] = np.maximum(num_sampled[real], 1)
