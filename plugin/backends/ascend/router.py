"""Chooses each token's experts in one operator, where vLLM's torch version takes a dozen."""

import functools
from typing import Any

import torch_npu
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.utils.math_utils import round_up

# npu_moe_gating_top_k's docs, "group_count": the most experts, with each group padded to 32.
MAX_EXPERTS = 2048


class AscendRouter(CPURouter):
    @functools.cached_property
    def is_fused(self) -> bool:
        """The operator takes no group of two, and always renormalises the scores of a sigmoid."""
        size = self.global_num_experts // self.num_expert_group
        fits = size > 2 and round_up(size, 32) * self.num_expert_group <= MAX_EXPERTS
        return fits and (self.renormalize or self.scoring_func == "softmax")

    def _compute_routing(
        self, hidden_states: Tensor, router_logits: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_fused:
            return super()._compute_routing(hidden_states, router_logits, *args, **kwargs)
        bias = self.e_score_correction_bias
        if bias is not None and bias.dtype != router_logits.dtype:
            router_logits, bias = router_logits.float(), bias.float()
        weights, experts, _ = torch_npu.npu_moe_gating_top_k(
            router_logits,
            self.top_k,
            bias=bias,
            k_group=self.topk_group,
            group_count=self.num_expert_group,
            # With a bias, a group scores the sum of its best two. Without, it scores its best.
            group_select_mode=int(bias is not None or self.num_expert_group == 1),
            # The docs allow only 0, and vllm-ascend passes both.
            renorm=int(self.renormalize),
            norm_type=int(self.scoring_func == "sigmoid"),
            routed_scaling_factor=self.routed_scaling_factor,
        )
        return weights, experts
