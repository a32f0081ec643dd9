"""Collectives over gloo, with every sum taken in float32 and in rank order.

gloo's own sums go round a ring, in an order that depends on where an element lies. A token's bits
would then depend on the tokens beside it.
"""

import functools

import torch
from torch import Tensor

from ..base.communicator import Communicator


class CpuCommunicator(Communicator):
    def all_reduce(self, input_: Tensor) -> Tensor:
        return self._sum_over_ranks(self.all_gather(input_[None], 0))[0]

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        parts = self.all_to_all_single(input_.movedim(dim, 0))
        return self._sum_over_ranks(parts).movedim(0, dim).contiguous()

    def _sum_over_ranks(self, parts: Tensor) -> Tensor:
        wide = parts.float() if parts.is_floating_point() else parts
        return functools.reduce(torch.add, wide.chunk(self.world_size)).to(parts.dtype)
