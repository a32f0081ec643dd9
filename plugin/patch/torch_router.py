"""Gives each top-k expert layer its platform's router, in place of one for CUDA."""

import functools
import pkgutil
from typing import Any

from .base import Patch


def _in_torch(create: Any) -> Any:
    from vllm.model_executor.layers.fused_moe.router.router_factory import (
        FusedTopKBiasRouter,
        FusedTopKRouter,
        GroupedTopKRouter,
    )
    from vllm.platforms import current_platform

    @functools.wraps(create)
    def create_fused_moe_router(*args: Any, **kwargs: Any) -> Any:
        router = create(*args, **kwargs)
        is_top_k = type(router) in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter)
        if not is_top_k or router.scoring_func not in ("softmax", "sigmoid"):
            return router  # `base.experts.prepare` refuses it unless it is the model's own.
        # Only the grouped form scores in float32 and takes every setting. One group is plain top-k.
        return pkgutil.resolve_name(current_platform.router)(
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

    return create_fused_moe_router


PATCH = Patch(
    name="torch_router",
    target="vllm.model_executor.layers.fused_moe.layer:create_fused_moe_router",
    parameters=None,  # They are passed on as they come.
    backends=("cpu", "ascend"),
    why="vLLM chooses its torch router only for its own CPU platform.",
    remove_when="A platform can choose the router.",
    replace=_in_torch,
    process="worker",
)
