"""Recurrent layers: the delta rule on torch_npu's two operators, and the convolution in torch.

The fused convolution exists only on later chips than A2 and A3.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend

from ...ops.recurrent import UNIT_EPSILON
from ...ops.self_tests import noise
from ...runtime import logger
from ..base.recurrent import Convolution, DeltaNet, Recurrent
from .limits import limits
from .state_plans import Group, Layout, Plan, PlanBuilder
from .states import fetch, store


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, states: Tensor, plan: Plan
) -> Tensor:
    """As `ops.causal_conv`."""
    layout, blocks, (_, width, channels) = plan.layout, plan.blocks[:, 0], states.shape
    old = x.new_empty(len(blocks), width, channels)
    fetch(old, layout.requests, states, blocks * (plan.resumes >= 0))
    shifts = F.pad(plan.resumes.clamp(min=0), (0, 1))[layout.shifted_by]
    inputs, reads = torch.cat([old.flatten(0, 1), x]), layout.reads + shifts
    *windows, kept = reads.split([len(x)] * len(weight) + [len(blocks) * width])
    store(states, blocks, inputs.index_select(0, kept).view_as(old), layout.requests)
    total = torch.zeros_like(x, dtype=torch.float32)
    # A tap at a time, since a long prompt's windows together would take gigabytes.
    for window, tap in zip(windows, weight.float(), strict=True):
        total.addcmul_(inputs.index_select(0, window).float(), tap)
    if bias is not None:
        total += bias
    return (F.silu(total, inplace=True) if silu else total).to(x.dtype)


def _recur_fused(group: Group, inputs: list[Tensor], states: Tensor) -> Tensor:
    """Runs each request on from its first place in `states`, and leaves a state for each row."""
    query, key, value, *gates = inputs
    settings = _settings(group, key, *gates)
    return torch_npu.npu_recurrent_gated_delta_rule(
        query, key, value, states, ssm_state_indices=group.places.int(), **settings
    )


def _recur_in_torch(group: Group, inputs: list[Tensor], states: Tensor) -> Tensor:
    """The same, a token of every request at a time. One that has ended repeats its last result."""
    query, key, value, strength, log_decay = (it.float() for it in inputs)
    repeats = value.shape[1] // key.shape[1]
    query, key = (it[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2) for it in (query, key))
    state, out = states.index_select(0, group.firsts), torch.empty_like(value)
    for depth in range(group.longest):
        rows = group.firsts + (group.lengths - 1).clamp(max=depth)
        is_on = (group.lengths > depth)[:, None]
        state *= (log_decay[rows] * is_on).exp()[..., None, None]
        error = value[rows] - (state * key[rows, :, None]).sum(-1)
        state.addcmul_((error * (strength[rows] * is_on)[..., None])[..., None], key[rows, :, None])
        states.index_copy_(0, rows, state)
        out.index_copy_(0, rows, (state * query[rows, :, None]).sum(-1))
    return (out * key.shape[2] ** -0.5).bfloat16()


def _settings(group: Group, key: Tensor, strength: Tensor, log_decay: Tensor) -> dict[str, Any]:
    scale = key.shape[2] ** -0.5
    return {"beta": strength, "g": log_decay, "actual_seq_lengths": group.lengths, "scale": scale}


@functools.cache
def _recurrence(dtype: torch.dtype, device: torch.device) -> Callable[..., Tensor]:
    """Only later releases of CANN take states in float32, so this tries the operator on some."""
    if dtype == torch.bfloat16:
        return _recur_fused
    (group,) = Layout.of(np.array([2]), np.array([2]), 1, 0, device).groups
    inputs = [*F.normalize(noise(3, 2, 1, 128), dim=-1), noise(2, 1).sigmoid(), -torch.ones(2, 1)]
    inputs = [it.to(device) for it in inputs]
    theirs, ours = (noise(2, 1, 128, 128).to(device, dtype) for _ in range(2))
    _recur_in_torch(group, inputs, ours)
    with contextlib.suppress(RuntimeError):
        _recur_fused(group, inputs, theirs)
        if torch.allclose(theirs.cpu(), ours.cpu(), atol=1e-3):
            return _recur_fused
    logger.warning(
        "This CANN's Gated DeltaNet takes no states in float32, so decoding runs it in torch. For "
        "the faster operator, at lower precision, add --mamba-ssm-cache-dtype bfloat16."
    )
    return _recur_in_torch


def _advance(group: Group, inputs: list[Tensor], states: Tensor, plan: Plan) -> Tensor:
    resumes = plan.resumes[group.requests]
    sources = plan.blocks[group.requests, resumes.clamp(min=0)] * (resumes >= 0)
    own = states.new_empty(len(group.places), *states.shape[1:])
    fetch(own, group.firsts, states, sources)
    recur = _recurrence(states.dtype, states.device)  # First tried as memory is profiled.
    if group.is_chunked:
        # As in vllm-ascend, a prompt's state is rounded once for each of its steps.
        out, own = torch_npu.npu_chunk_gated_delta_rule(
            *inputs[:3], initial_state=own.bfloat16(), **_settings(group, inputs[1], *inputs[3:])
        )
    else:
        out = recur(group, inputs, own)
    store(states, plan.blocks[group.owners, group.columns], own.to(states.dtype), group.places)
    return out


def gated_delta_rule(
    qkv: Tensor,
    gate: Tensor,
    strength: Tensor,
    step: Tensor,
    log_rate: Tensor,
    step_bias: Tensor,
    norm_weight: Tensor,
    epsilon: float,
    states: Tensor,
    plan: Plan,
) -> Tensor:
    """As `ops.gated_delta_rule`, but on states of [blocks, heads, value_size, key_size]."""
    count, (_, heads, value_size, key_size) = len(qkv), states.shape
    pairs, value = qkv.tensor_split([qkv.shape[1] - heads * value_size], 1)
    pairs = pairs.unflatten(1, (2, -1, key_size)).transpose(0, 1).contiguous()
    to_unit = pairs.new_full([key_size], key_size**-0.5, dtype=torch.float32)
    pairs = torch_npu.npu_rms_norm(pairs, to_unit, UNIT_EPSILON / key_size)[0]
    # The operators take no other dtypes.
    halves = *pairs, value.unflatten(1, (heads, -1)), strength.sigmoid()
    inputs = [it.bfloat16().contiguous() for it in halves]
    inputs.append(-log_rate.float().exp() * F.softplus(step.float() + step_bias))

    if len(groups := plan.layout.groups) == 1:
        out = _advance(groups[0], inputs, states, plan)
    else:
        out = torch.empty_like(inputs[2])
        for group in groups:
            own = [it.index_select(0, group.rows) for it in inputs]
            out.index_copy_(0, group.rows, _advance(group, own, states, plan))
    normed = torch_npu.npu_rms_norm(out.to(gate.dtype), norm_weight, epsilon)[0]
    return normed.view(count, -1) * F.silu(gate)


class AscendStateBackend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[PlanBuilder]:
        return PlanBuilder


class AscendRecurrent(Recurrent):
    limits, backend = limits, AscendStateBackend

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.max_num_reqs = get_current_vllm_config().scheduler_config.max_num_seqs

    def batch(self, x: Tensor) -> Plan:
        """Memory is profiled before there are states, on a made-up step that takes the most."""
        if plan := super().batch(x):
            return plan
        shapes, dtypes = self.get_state_shape(), self.get_state_dtype()
        self.kv_cache = tuple(
            x.new_zeros(1, *shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)
        )
        taps, width = self.convolution.weight.shape[2], shapes[0][0]
        return Plan.largest(len(x), self.max_num_reqs, taps, width, x.device)

    def convolve(self, x: Tensor, batch: Plan, silu: bool) -> Tensor:
        weight, bias = self.convolution.weight[:, 0].T, self.convolution.bias
        return convolve(x, weight, bias, silu, self.kv_cache[0], batch)


class AscendShortConv(AscendRecurrent, Convolution):
    pass


class AscendQwenGatedDeltaNetAttention(AscendRecurrent, DeltaNet):
    def mix(self, qkv: Tensor, gate: Tensor, strength: Tensor, step: Tensor, batch: Plan) -> Tensor:
        weights = self.A_log, self.dt_bias, self.norm.weight, self.norm.eps
        return gated_delta_rule(qkv, gate, strength, step, *weights, self.kv_cache[1], batch)
