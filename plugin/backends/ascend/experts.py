"""Experts on torch_npu's routing and grouped products. Every shape is known without the device."""

from typing import Any

import torch_npu
from torch import Tensor

from ..experts import Experts

# Values of `expert_tokens_num_type` and `group_list_type`, of `split_item` and of `group_type`.
COUNTS, ONE_OUTPUT, BY_ROWS = 1, 2, 0


def grouped_product(rows: Tensor, matrices: Tensor, counts: Tensor, **quantized: Any) -> Tensor:
    """matrices: [groups, inputs, outputs]. counts: the rows of each group."""
    return torch_npu.npu_grouped_matmul(
        [rows],
        [matrices],
        group_list=counts,
        group_list_type=COUNTS,
        split_item=ONE_OUTPUT,
        group_type=BY_ROWS,
        **quantized,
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
            if name in self.stacks:
                return self.stacks[name](rows, counts)
            return grouped_product(rows, getattr(layer, name).mT, counts)

        results = product(torch_npu.npu_swiglu(product(rows, "w13_weight")), "w2_weight")
        # An inactive expert's place is -1, and rows past the counts hold garbage. The operator
        # reads neither, since it skips a weight of 0.
        return torch_npu.npu_moe_token_unpermute(results, places.abs(), weights.to(x.dtype))
