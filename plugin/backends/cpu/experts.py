"""Experts on the packed matrix product. A step reads only the experts that its rows chose."""

import functools
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..experts import Experts
from .linear import Stack
from .parameters import PackedParameter


class CpuExperts(Experts):
    def process_weights_after_loading(self, layer: Any) -> None:
        self.gate_up, self.down = Stack(layer.w13_weight.data), Stack(layer.w2_weight.data)
        PackedParameter(layer, "w13_weight", self.gate_up.matrices, torch.unbind)
        PackedParameter(layer, "w2_weight", self.down.matrices, torch.unbind)

    def mix(self, layer: Any, x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        chosen, order = experts.flatten().sort()
        starts = torch.searchsorted(chosen, torch.arange(len(self.down.weights) + 1))
        # Another rank's experts are -1, so their rows sort first and are left out.
        held, starts = order[starts[0] :], starts - starts[0]

        gate_up = self.gate_up(x[held // experts.shape[1]], starts)
        activated = x.new_empty(len(held), gate_up.shape[1] // 2)
        ops.silu_and_mul(activated, gate_up)
        results = x.new_zeros(len(order), x.shape[1])
        results[held] = self.down(activated, starts)
        # Added in order: `torch.sum` chooses its order by shape, so bits would vary with the batch.
        weighted = results.unflatten(0, experts.shape) * weights[..., None].float()
        return functools.reduce(torch.add, weighted.unbind(1)).to(x.dtype)
