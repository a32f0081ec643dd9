"""A language model that drafts one token a pass."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import repeats, rows
from .attending import Attending
from .base import Needs
from .stopping import EarlyStop

if TYPE_CHECKING:
    from torch import Tensor

    from ..step import DraftContext


class Sequential(Attending):
    needs = Needs()

    def draft(self, context: DraftContext, k: int) -> Tensor:
        passes, num_reqs = self.passes, context.batch.num_reqs
        inputs, stop = self.first_rows(context, k), self._early_stop(context, k)
        drafts = context.next_tokens.new_empty(num_reqs, k)
        tokens, logits = passes.run(passes.lay_out(inputs, min(k, 1)))
        drafts[:, :1] = tokens
        if self.traits.needs_host_lengths and k > 1:  # Later passes follow on from the next token.
            spare = inputs.num_rows - 1 - inputs.num_kept.numpy(force=True)
            inputs = inputs._replace(max_seq_lens=inputs.max_seq_lens - spare.clip(min=0))
        for done in range(1, k):
            if (
                stop
                and (rest := stop.rest_of_draft(drafts[:, :done], logits, k - done)) is not None
            ):
                drafts[:, done:] = rest
                break
            positions, limit = passes.sampled_positions(num_reqs), self.speculator.max_model_len
            inputs = rows.next_pass(inputs, tokens[:, 0], positions, limit)
            tokens, logits = passes.run(passes.lay_out(inputs, 1), first=done)
            drafts[:, done] = tokens[:, 0]
        return drafts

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
        return EarlyStop(repeats.recent_text(context) if options.copy_repeats else None)
