"""Models that draft from masks, all K tokens in one pass."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import repeats
from .attending import Attending
from .base import Needs, Parts

if TYPE_CHECKING:
    from ..step import DraftContext
    from .passes import Layout

# A repeat of this many tokens predicts the later drafts better than a mask does.
SHORTEST_REPEAT = 3


class Parallel(Attending):
    """The next token is followed by K - 1 masks, and those K rows give the drafts."""

    needs = Needs(parallel=True)

    def draft(self, context: DraftContext, k: int) -> Tensor:
        # Its graphs draft up to the ceiling, and spare rows cost less than leaving the graph.
        count = self.passes.drafts_a_pass if k and self.passes.graphs.needs_capture() else k
        layout = self.passes.lay_out(self.first_rows(context, count), count)
        drafts, _ = self.passes.run(layout, features=self.features(context, layout))
        return self._follow_repeats(context, drafts[:, :k])

    def features(self, context: DraftContext, layout: Layout) -> Tensor | None:
        """[rows, hidden size]: what the model takes beside each row's token."""
        return None

    def _follow_repeats(self, context: DraftContext, drafts: Tensor) -> Tensor:
        """A mask cannot see the drafts before it, so it copies poorly, and the text does better.

        The first draft has no mask before it. It is kept, and helps to find the passage.
        """
        # Under the other rules, what is drafted decides the text.
        may_copy = self.options.copy_repeats and self.options.acceptance == "exact"
        if may_copy and drafts.shape[1] > 1 and not context.is_dummy:
            text = torch.cat([repeats.recent_text(context), drafts[:, :1]], 1)
            copied, length = repeats.continuation(text, drafts.shape[1] - 1)
            drafts[:, 1:] = torch.where(length >= SHORTEST_REPEAT, copied, drafts[:, 1:])
        return drafts


class ParallelHead(Parallel):
    """An EAGLE-3 head. A position takes the target's features there, and the token after it.

    A mask row takes a learned stand-in for the features.
    """

    needs = Needs(parallel=True, target_features=True, reads_ahead=True)

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        with torch.no_grad():
            self.mask_features = self.model.combine_hidden_states(self.model.mask_hidden)

    def model_inputs(self, tokens: Tensor, features: Tensor | None) -> dict[str, Any]:
        return {"input_ids": tokens, "hidden_states": features}

    def features(self, context: DraftContext, layout: Layout) -> Tensor:
        # A mask's source row is -1, which picks the last.
        return torch.cat([self._combine(context), self.mask_features])[layout.source_rows]

    def profile(self, context: DraftContext, k: int) -> None:
        self._combine(context)
        super().profile(context, k)

    def _combine(self, context: DraftContext) -> Tensor:
        states = context.aux_hidden_states or [context.hidden_states]
        return self.model.combine_hidden_states(torch.cat(states, dim=-1))
