"""A language model that drafts one token a pass."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import repeats, rows
from .attending import Attending
from .base import Needs, Parts
from .stopping import EarlyStop

if TYPE_CHECKING:
    from torch import Tensor

    from ..step import DraftContext
    from .passes import Pass


class Sequential(Attending):
    needs = Needs()

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        # The step's drafts so far. It is on the device, since one graph may serve every pass.
        self.num_done = self.passes.positions.new_zeros(())

    def draft(self, context: DraftContext, k: int) -> Tensor:
        passes, num_reqs = self.passes, context.batch.num_reqs
        inputs, stop = self.first_rows(context, k), self._early_stop(context, k)
        drafts = context.next_tokens.new_empty(num_reqs, k)
        done, logits = self._run(inputs, min(k, 1), drafts, 0)
        if k > 1:
            inputs = self.before_later_passes(inputs)
        while done < k:
            if (
                stop
                and (rest := stop.rest_of_draft(drafts[:, :done], logits, k - done)) is not None
            ):
                drafts[:, done:] = rest
                break
            positions, limit = passes.sampled_positions(num_reqs), self.speculator.max_model_len
            inputs = rows.next_pass(inputs, drafts[:, done - 1].contiguous(), positions, limit)
            count = k - done if passes.graphs.find_full(inputs.num_rows, k - done) else 1
            done, logits = self._run(inputs, count, drafts, done)
        return drafts

    def before_later_passes(self, first: rows.Rows) -> rows.Rows:
        """They follow on from the next token, and not from any spare rows after it."""
        if not self.traits.needs_host_lengths:
            return first
        spare = first.num_rows - 1 - first.num_kept.numpy(force=True)
        return first._replace(max_seq_lens=first.max_seq_lens - spare.clip(min=0))

    def _run(
        self, inputs: rows.Rows, count: int, drafts: Tensor, done: int
    ) -> tuple[int, Tensor | None]:
        """Adds `count` to the `done` drafts. Returns how many there are then, and any logits."""
        self.num_done.fill_(done)
        logits = self.passes.run(inputs, count)
        drafts[:, done : done + count] = self.passes.drafts[: len(drafts), :count]
        return done + count, logits

    def run_pass(self, ready: Pass) -> Tensor:
        """Only a full graph is asked for several drafts, and it makes a pass for each."""
        passes, count = self.passes, ready.shape.num_drafts
        drafts = passes.drafts[: ready.shape.num_reqs, :count]
        drafts[:, :1], logits = passes.draft(ready, min(count, 1), self.num_done)
        for column in range(1, count):
            passes.advance(ready, drafts[:, column - 1])
            drafts[:, column, None], logits = passes.draft(ready, 1, self.num_done + column)
        return logits

    def _early_stop(self, context: DraftContext, k: int) -> EarlyStop | None:
        """Only for a lone greedy request.

        A batch is seldom unsure all at once, and sampled drafts succeed even when unlikely.
        """
        options, batch = self.options, context.batch
        may_stop = (
            options.adaptive
            and options.acceptance == "exact"  # Under the other rules, drafts decide the text.
            and self.traits.is_synchronous
            # The shards of a split drafter could disagree on when to stop.
            and self.passes.config.parallel_config.tensor_parallel_size == 1
        )
        if not may_stop or k < 2 or batch.num_reqs > 1 or context.is_dummy:
            return None
        if self.passes.sampler.temperature[batch.idx_mapping_np[0]]:
            return None
        if not options.copy_repeats:
            return EarlyStop(None)
        length = int(batch.seq_lens_cpu_upper_bound[0]) + 1
        return EarlyStop(repeats.recent_text(context.requests, batch.idx_mapping, length))
