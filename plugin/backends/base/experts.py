"""What mixture-of-experts layers need on any device that lacks vLLM's CUDA kernels."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.router.custom_routing_router import CustomRoutingRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from .limits import Limits


class Experts(UnquantizedFusedMoEMethod):
    """A backend supplies `mix`. Dispatch, shared experts and the reduction stay vLLM's."""

    is_monolithic = False  # The router runs first.
    activations: tuple[MoEActivation, ...] = MoEActivation.SILU, MoEActivation.SWIGLUOAI

    @functools.cached_property
    def stacks(self) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
        """The backend's products, by the name of the parameter whose place each has taken."""
        return {}

    def mix(self, layer: Any, x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        """Each token's weighted sum over those of its experts that this rank holds.

        weights, experts: [tokens, top_k]. Experts have local numbers, and -1 is another rank's.
        """
        raise NotImplementedError

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        experts = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        return self.mix(layer, x, topk_weights, experts)


def prepare(model: nn.Module, limits: Limits) -> None:
    """Refuses the kinds of expert layer that `mix` or `patch.torch_router` does not cover."""
    for runner in model.modules():
        if not isinstance(runner, MoERunner):
            continue
        layer, kind = runner.routed_experts, type(runner.router).__name__
        activations = getattr(layer.quant_method, "activations", Experts.activations)
        if layer.activation not in activations or layer.swiglu_limit or layer.swiglu_alpha:
            limits.refuse(f"experts with the activation {layer.activation.value}, or limits on it")
        if layer.apply_router_weight_on_input:
            limits.refuse("experts with weighted inputs")
        if not isinstance(runner.router, (CPURouter, CustomRoutingRouter)):
            limits.refuse(f"this model's way of choosing experts ({kind})")
