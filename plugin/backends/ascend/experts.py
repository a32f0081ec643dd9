"""Experts on torch_npu's routing and grouped products. Every shape is known without the device."""

from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from ..base.experts import Experts
from .limits import limits

# Values of `expert_tokens_num_type` and `group_list_type`, of `split_item` and of `group_type`.
COUNTS, ONE_OUTPUT, BY_ROWS = 1, 2, 0


def grouped_product(rows: Tensor, matrices: Tensor, counts: Tensor, **more: Any) -> Tensor:
    """matrices: [groups, inputs, outputs]. counts: the tokens of each group."""
    return torch_npu.npu_grouped_matmul(
        [rows],
        [matrices],
        group_list=counts,
        group_list_type=COUNTS,
        split_item=ONE_OUTPUT,
        group_type=BY_ROWS,
        **more,
    )[0]


class AscendExperts(Experts):
    def mix(self, layer: Any, x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        local = total = len(layer.w2_weight)
        if layer.expert_map is not None:
            # All other ranks' experts become one more, which lies outside the active range.
            weights = weights.masked_fill(experts < 0, 0)
            experts, total = experts.masked_fill(experts < 0, local), local + 1
        rows, places, counts, _ = torch_npu.npu_moe_init_routing_v2(
            x,
            experts.int(),
            active_num=experts.numel(),
            expert_num=total,
            active_expert_range=[0, local],
            expert_tokens_num_flag=True,
            expert_tokens_num_type=COUNTS,
        )

        def product(rows: Tensor, name: str) -> Tensor:
            biases = getattr(layer, f"{name}_bias", None)
            if stack := self.stacks.get(f"{name}_weight"):
                if biases is not None:
                    limits.refuse("quantized experts with biases", "Use unquantized weights")
                return stack(rows, counts)
            # The operator wants them in float32 beside bfloat16, and otherwise like the rows.
            like = torch.float32 if x.dtype == torch.bfloat16 else x.dtype
            more = {} if biases is None else {"bias": [biases.to(like)]}
            return grouped_product(rows, getattr(layer, f"{name}_weight").mT, counts, **more)

        is_silu = layer.activation == MoEActivation.SILU
        activate = torch_npu.npu_swiglu if is_silu else torch_npu.npu_clipped_swiglu
        results = product(activate(product(rows, "w13")), "w2")
        # An inactive expert's place is -1, and rows past the counts hold garbage. The operator
        # reads neither, since it skips a weight of 0.
        return torch_npu.npu_moe_token_unpermute(results, places.abs(), weights.to(x.dtype))
