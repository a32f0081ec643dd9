"""Recurrent layers: the delta rule on torch_npu's two operators, and the convolution in torch.

The fused convolution exists only on later chips than A2 and A3.
"""

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend

from ...ops.recurrent import UNIT_EPSILON
from ..base.recurrent import Convolution, DeltaNet, Recurrent
from .limits import limits
from .state_plans import Group, Plan, PlanBuilder
from .states import fetch, store


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, states: Tensor, plan: Plan
) -> Tensor:
    """As `ops.causal_conv`."""
    layout, blocks, (_, width, channels) = plan.layout, plan.blocks[:, 0], states.shape
    old = x.new_empty(len(blocks), width, channels)
    fetch(old, layout.requests, states, blocks * (plan.resumes >= 0))
    shifts = F.pad(plan.resumes.clamp(min=0), (0, 1))[layout.shifted_by]
    inputs = torch.cat([old.flatten(0, 1), x]).index_select(0, layout.reads + shifts)
    windows, new = inputs.split([len(weight) * len(x), len(blocks) * width])
    store(states, blocks, new.view_as(old), layout.requests)
    total = (windows.view(len(weight), *x.shape).float() * weight[:, None]).sum(0)
    total = total if bias is None else total + bias
    return (F.silu(total) if silu else total).to(x.dtype)


def _advance(group: Group, inputs: list[Tensor], states: Tensor, plan: Plan) -> Tensor:
    query, key, value, strength, log_decay = inputs
    resumes = plan.resumes[group.requests]
    sources = plan.blocks[group.requests, resumes.clamp(min=0)] * (resumes >= 0)
    own = states.new_empty(len(group.places), *states.shape[1:])
    fetch(own, group.firsts, states, sources)
    settings = {"beta": strength, "g": log_decay, "actual_seq_lengths": group.lengths}
    settings["scale"] = key.shape[2] ** -0.5
    if group.is_chunked:
        out, own = torch_npu.npu_chunk_gated_delta_rule(
            query, key, value, initial_state=own, **settings
        )
    else:
        out = torch_npu.npu_recurrent_gated_delta_rule(
            query, key, value, own, ssm_state_indices=group.places.int(), **settings
        )
    store(states, plan.blocks[group.owners, group.columns], own, group.places)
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

    def convolve(self, x: Tensor, batch: Plan, silu: bool) -> Tensor:
        weight, bias = self.convolution.weight[:, 0].T, self.convolution.bias
        return convolve(x, weight, bias, silu, self.kv_cache[0], batch)


class AscendShortConv(AscendRecurrent, Convolution):
    pass


class AscendQwenGatedDeltaNetAttention(AscendRecurrent, DeltaNet):
    def mix(self, qkv: Tensor, gate: Tensor, strength: Tensor, step: Tensor, batch: Plan) -> Tensor:
        weights = self.A_log, self.dt_bias, self.norm.weight, self.norm.eps
        return gated_delta_rule(qkv, gate, strength, step, *weights, self.kv_cache[1], batch)
