"""Experts on the packed matrix product. A step reads only the experts that its tokens chose."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from ... import ops
from ..base.experts import Experts
from .parameters import PackedParameter
from .products import Stack


def _gelu_and_mul(gate_up: Tensor) -> Tensor:
    """GELU's tanh form, by way of `patch.sigmoid`, which rounds every element alike."""
    gate, up = gate_up.chunk(2, 1)
    return gate * torch.sigmoid((8 / math.pi) ** 0.5 * (gate + 0.044715 * gate * gate * gate)) * up


class CpuExperts(Experts):
    activations = *Experts.activations, MoEActivation.GELU_TANH

    def process_weights_after_loading(self, layer: Any) -> None:
        for name in ("w13_weight", "w2_weight"):
            if name not in self.stacks:
                self.stacks[name] = stack = Stack.of(getattr(layer, name).data)
                PackedParameter(layer, name, stack.matrices, torch.unbind)

    def mix(self, layer: Any, x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        chosen, order = experts.flatten().sort()
        starts = torch.searchsorted(chosen, torch.arange(layer.local_num_experts + 1))
        held = order
        if layer.expert_map is not None:
            # Another rank's experts are -1, so their tokens sort first and are left out.
            held, starts = order[starts[0] :], starts - starts[0]

        def product(rows: Tensor, name: str) -> Tensor:
            out = self.stacks[f"{name}_weight"](rows, starts)
            biases = getattr(layer, f"{name}_bias", None)
            return out if biases is None else out + biases[experts.flatten()[held]]

        gate_up = product(x[held // experts.shape[1]], "w13")
        activated = x.new_empty(len(held), gate_up.shape[1] // 2)
        if layer.activation == MoEActivation.SILU:
            ops.silu_and_mul(activated, gate_up)
        elif layer.activation == MoEActivation.GELU_TANH:
            activated.copy_(_gelu_and_mul(gate_up.float()))
        else:
            activated.copy_(ops.pointwise.clipped_swiglu(gate_up.float()))
        results = x.new_zeros(len(order), x.shape[1])
        results[held] = product(activated, "w2")
        # Added in order: `torch.sum` chooses its order by shape, so bits would vary with the batch.
        weighted = results.unflatten(0, experts.shape) * weights[..., None].float()
        return functools.reduce(torch.add, weighted.unbind(1)).to(x.dtype)
