"""Collectives on `torch.distributed`, with dispatch and combine for experts.

Dispatch gathers every rank's tokens, and each rank applies the experts, or the slices of them, that
it holds. Combine sums the results over the ranks that dispatch gathered from. vLLM's expert layer
sums over any others, so each result is reduced once.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase


def _padded(rows: Tensor, count: int) -> Tensor:
    return F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, count - len(rows)))


class Communicator(DeviceCommunicatorBase):
    """Uneven collectives go along dimension 0, as padded even ones."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_all2all:
            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        return super().all_gather(input_.contiguous(), dim)

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Any:
        if isinstance(input_, list):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in input_]
        assert dim == 0
        if sizes is None or min(sizes) == max(sizes):
            return self.all_gather(input_, 0)
        parts = self.all_gather(_padded(input_, max(sizes)), 0).chunk(len(sizes))
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        assert dim == 0
        if sizes is None or min(sizes) == max(sizes):
            return self.reduce_scatter(input_, 0)
        even = torch.cat([_padded(part, max(sizes)) for part in input_.split(sizes)])
        return self.reduce_scatter(even, 0)[: sizes[self.rank_in_group]]

    def dispatch_router_logits(self, *args: Any, **kwargs: Any) -> Any:
        return self.all2all_manager.dispatch_router_logits(*args, **kwargs)

    def combine(self, hidden_states: Tensor, is_sequence_parallel: bool = False) -> Tensor:
        return self.all2all_manager.combine(hidden_states, is_sequence_parallel)
