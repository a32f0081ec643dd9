"""Drafts from the target's last hidden state alone, a stage for each draft, with no KV cache."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .base import Drafter, Needs, Parts

if TYPE_CHECKING:
    from torch import Tensor

    from ..step import DraftContext


class Stateless(Drafter):
    needs = Needs(kv_cache=False, target_features=True)

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        assert parts.sampler
        self.model, self.sampler = parts.speculator.model, parts.sampler
        self.last_token = parts.speculator.vocab_size - 1

    def draft(self, context: DraftContext, k: int) -> Tensor:
        batch, tokens = context.batch, context.next_tokens
        last_rows = batch.query_start_loc[: batch.num_reqs] + context.num_kept - 1
        state, positions = context.hidden_states[last_rows], batch.positions[last_rows, None] + 1
        drafts = positions.new_empty(batch.num_reqs, k)
        for stage in range(k):
            logits, state = self.model(tokens.clamp(max=self.last_token), state, stage)
            tokens = drafts[:, stage] = self.sampler.sample(logits, positions + stage, stage)[:, 0]
        return drafts
