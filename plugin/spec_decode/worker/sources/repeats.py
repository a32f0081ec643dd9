"""Expects what followed the end of a request's text earlier in that same text."""

import torch
from torch import Tensor
from vllm.v1.worker.gpu.states import RequestState

from ...values import DraftPlan
from ..step import DraftContext
from .base import Source
from .matching import Match, continuation

# Matching takes about 100 bytes for each token of text, so a large batch is matched in parts.
TOKENS_AT_ONCE = 1 << 20


def recent_text(requests: RequestState, indices: Tensor, length: int) -> Tensor:
    """[requests, length]: each request's last tokens, padded on the left with -1."""
    back = torch.arange(-length, 0, device=indices.device)
    positions = requests.total_len.gpu[indices][:, None] + back
    tokens = requests.all_token_ids.gpu[indices[:, None], positions.clamp(min=0)]
    return tokens.masked_fill(positions < 0, -1).long()


class Repeats(Source):
    def __init__(self, requests: RequestState, shortest: int, longest: int) -> None:
        self.requests, self.shortest, self.longest = requests, shortest, longest

    def expect(self, context: DraftContext, plan: DraftPlan) -> Match:
        batch = context.batch
        size = int(batch.seq_lens_cpu_upper_bound[: batch.num_reqs].max()) + 1
        parts = [
            continuation(recent_text(self.requests, indices, size), plan.num_drafts, self.longest)
            for indices in batch.idx_mapping.split(max(TOKENS_AT_ONCE // size, 1))
        ]
        tokens, length = map(torch.cat, zip(*parts, strict=True))
        return Match(tokens.masked_fill(length < self.shortest, -1), length)
