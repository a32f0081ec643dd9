"""Experts on torch_npu's routing and grouped products. Every shape is known without the device."""

from typing import Any

import torch_npu
from torch import Tensor

from ..experts import Experts
from .limits import MAX_EXPERTS, limits

# From the docs of the three operators.
CUMULATIVE, ONE_OUTPUT, BY_ROWS, ROW_MAJOR_INDICES = 0, 2, 0, 2


class AscendExperts(Experts):
    def process_weights_after_loading(self, layer: Any) -> None:
        if (count := len(layer.w2_weight)) > MAX_EXPERTS:
            limits.refuse(f"{count} experts on one device", "Add --enable-expert-parallel")

    @staticmethod
    def mix(layer: Any, x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        # npu_grouped_matmul docs: the groups must cover every row. Another rank's row therefore
        # goes through our first expert, and counts for nothing.
        weights = weights.masked_fill(experts < 0, 0).to(x.dtype)
        rows, places, ends, _ = torch_npu.npu_moe_init_routing_v2(
            x,
            experts.clamp(min=0).int(),
            expert_num=len(layer.w2_weight),
            active_expert_range=[0, len(layer.w2_weight)],
            expert_tokens_num_flag=True,
            expert_tokens_num_type=CUMULATIVE,
        )

        def product(rows: Tensor, matrices: Tensor) -> Tensor:
            return torch_npu.npu_grouped_matmul(
                [rows], [matrices.mT], group_list=ends, split_item=ONE_OUTPUT, group_type=BY_ROWS
            )[0]

        results = product(torch_npu.npu_swiglu(product(rows, layer.w13_weight)), layer.w2_weight)
        return torch_npu.npu_moe_finalize_routing(
            results, None, None, None, weights, places, None, ROW_MAJOR_INDICES
        )
