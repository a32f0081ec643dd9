"""A language model that drafts one token a pass."""

from torch import Tensor

from ...values import DraftPlan
from ..passes import rows
from ..passes.passes import Pass
from ..step import DraftContext
from .attending import Attending
from .base import Parts


class Sequential(Attending):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        # The step's drafts so far. It is on the device, since one graph may serve every pass.
        self.num_done = self.passes.positions.new_zeros(())

    def draft_tokens(self, context: DraftContext, plan: DraftPlan) -> Tensor:
        passes, num_reqs, k = self.passes, context.batch.num_reqs, plan.num_drafts
        inputs = self.first_rows(context, plan, k)
        drafts = context.next_tokens.new_empty(num_reqs, k)
        done = self._run(inputs, min(k, 1), drafts, 0)
        if k > 1:
            inputs = self.before_later_passes(inputs)
        while done < k:
            positions, limit = passes.sampled_positions(num_reqs), self.loaded.max_model_len
            inputs = rows.next_pass(inputs, drafts[:, done - 1].contiguous(), positions, limit)
            count = k - done if passes.graphs.find_full(inputs.num_rows, k - done) else 1
            done = self._run(inputs, count, drafts, done)
        return drafts

    def before_later_passes(self, first: rows.Rows) -> rows.Rows:
        """They follow on from the next token, and not from any spare rows after it."""
        if not self.traits.needs_host_lengths:
            return first
        spare = first.num_rows - 1 - first.num_kept.numpy(force=True)
        return first._replace(max_seq_lens=first.max_seq_lens - spare.clip(min=0))

    def _run(self, inputs: rows.Rows, count: int, drafts: Tensor, done: int) -> int:
        """Adds `count` to the `done` drafts, and returns how many there are then."""
        self.num_done.fill_(done)
        self.passes.run(inputs, count)
        drafts[:, done : done + count] = self.passes.drafts[: len(drafts), :count]
        return done + count

    def run_pass(self, ready: Pass) -> None:
        """Only a full graph is asked for several drafts, and it makes a pass for each."""
        passes, count = self.passes, ready.shape.num_drafts
        drafts = passes.drafts[: ready.shape.num_reqs, :count]
        drafts[:, :1] = passes.draft(ready, min(count, 1), self.num_done)
        for column in range(1, count):
            passes.advance(ready, drafts[:, column - 1])
            drafts[:, column, None] = passes.draft(ready, 1, self.num_done + column)
