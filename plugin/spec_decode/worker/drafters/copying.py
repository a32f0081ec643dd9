"""Drafts with no model, by copying from the request's recent text."""

import torch

from ...values import DraftPlan, Drafts
from .. import matching
from ..step import DraftContext
from .base import Drafter, Parts

# Matching takes about 100 bytes for each token of text, so a large batch is matched in parts.
TOKENS_AT_ONCE = 1 << 20


class Copying(Drafter):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        spec = parts.config.speculative_config
        self.shortest = spec.prompt_lookup_min or 1
        self.longest = spec.prompt_lookup_max or matching.LONGEST

    def draft(self, context: DraftContext, plan: DraftPlan) -> Drafts:
        if not plan.num_drafts:
            return self.as_planned(context.num_sampled[:, None], plan)
        batch = context.batch
        size = int(batch.seq_lens_cpu_upper_bound[: batch.num_reqs].max()) + 1
        if self.traits.has_volley_engine:  # Its sources search the rest.
            size = min(size, matching.WINDOW)
        parts = [
            matching.continuation(
                matching.recent_text(self.requests, indices, size), plan.num_drafts, self.longest
            )
            for indices in batch.idx_mapping.split(max(TOKENS_AT_ONCE // size, 1))
        ]
        tokens, length = map(torch.cat, zip(*parts, strict=True))
        # Where nothing matches, any token will do that has an embedding.
        return self.as_planned(tokens.masked_fill(length < self.shortest, 0).clamp(min=0), plan)
