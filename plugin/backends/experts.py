"""What mixture-of-experts layers need on any device that lacks vLLM's CUDA kernels."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from .limits import Limits

TOP_K_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")


class Experts(UnquantizedFusedMoEMethod):
    """A backend supplies `mix`. Dispatch, shared experts and the reduction stay the host's."""

    is_monolithic = False  # The router runs first.

    def mix(self, layer: Any, x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        """Each row's weighted sum over those of its experts that this rank holds.

        weights, experts: [rows, top_k]. Experts have their local numbers, and -1 is another rank's.
        """
        raise NotImplementedError

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        experts = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        return self.mix(layer, x, topk_weights, experts)


def prepare(model: nn.Module, limits: Limits) -> None:
    """Gives each expert layer a router in plain torch, and refuses the kinds that `mix` is not."""
    for runner in model.modules():
        if not isinstance(runner, MoERunner):
            continue
        layer, kind = runner.routed_experts, type(runner.router).__name__
        if layer.activation != MoEActivation.SILU or layer.swiglu_limit or layer.swiglu_alpha:
            limits.refuse("experts with an activation other than plain SiLU")
        if layer.moe_config.has_bias or layer.apply_router_weight_on_input:
            limits.refuse("experts with biases or weighted inputs")
        if kind in TOP_K_ROUTERS and runner.router.scoring_func in ("softmax", "sigmoid"):
            runner.router = _in_torch(runner.router)
        elif kind != "CustomRoutingRouter":
            limits.refuse(f"this model's way of choosing experts ({kind})")


def _in_torch(router: Any) -> CPURouter:
    # Only its grouped form scores in float32 and takes every setting.
    return CPURouter(
        router.top_k,
        router.global_num_experts,
        use_grouped_topk=True,
        num_expert_group=getattr(router, "num_expert_group", 1),
        topk_group=getattr(router, "topk_group", 1),
        renormalize=router.renormalize,
        scoring_func=router.scoring_func,
        routed_scaling_factor=getattr(router, "routed_scaling_factor", 1.0),
        e_score_correction_bias=getattr(router, "e_score_correction_bias", None),
    )
