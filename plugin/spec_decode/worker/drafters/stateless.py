"""Drafts from the target's last hidden state alone, a stage for each draft, with no KV cache."""

from ...values import DraftPlan, Drafts
from ..step import DraftContext
from .base import Drafter, Parts


class Stateless(Drafter):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        assert parts.model
        assert parts.sampler
        self.model, self.sampler = parts.model.model, parts.sampler
        self.last_token = parts.model.vocab_size - 1

    def draft(self, context: DraftContext, plan: DraftPlan) -> Drafts:
        batch, tokens, k = context.batch, context.next_tokens, plan.num_drafts
        last_rows = batch.query_start_loc[: batch.num_reqs] + context.num_kept - 1
        state, positions = context.hidden_states[last_rows], batch.positions[last_rows, None] + 1
        drafts = positions.new_empty(batch.num_reqs, k)
        for stage in range(k):
            logits, state = self.model(tokens.clamp(max=self.last_token), state, stage)
            tokens = drafts[:, stage] = self.sampler.sample(logits, positions + stage, stage)[:, 0]
        return self.as_planned(drafts, plan)
