"""Models that draft from masks, all K tokens in one pass."""

from typing import Any

import torch
from torch import Tensor

from ...values import DraftPlan
from .. import matching
from ..passes.graphs import Shape
from ..passes.passes import Pass
from ..step import DraftContext
from .attending import Attending
from .base import Parts


class Parallel(Attending):
    """The next token is followed by K - 1 masks, and those K rows give the drafts."""

    def draft_tokens(self, context: DraftContext, plan: DraftPlan) -> Tensor:
        count = self._num_to_draft(context, plan.num_drafts)
        self.passes.run(self.first_rows(context, plan, count), count, self.states(context))
        return self.passes.drafts[: context.batch.num_reqs]

    def _num_to_draft(self, context: DraftContext, k: int) -> int:
        """A change of K has no full graph, and spare drafts cost less than going without one."""
        graphs, ceiling = self.passes.graphs, self.ceiling
        for count in (k, ceiling) if k and graphs.full else ():
            num_rows = context.batch.num_scheduled_tokens + self.needs.extra_tokens(count)
            if graphs.find_full(num_rows, count):
                return count
        return k

    def states(self, context: DraftContext) -> list[Tensor]:
        """The target's hidden states that it takes."""
        return []

    def run_pass(self, ready: Pass) -> None:
        drafts = self.passes.draft(ready, ready.shape.num_drafts)
        if self.options.copies_repeats and drafts.shape[1] > 1:
            self._follow_repeats(drafts, ready.max_seq_len)
        self.passes.drafts[: len(drafts), : drafts.shape[1]] = drafts

    def _follow_repeats(self, drafts: Tensor, max_seq_len: int) -> None:
        """A mask cannot see the drafts before it, so it copies poorly, and the text does better.

        The first draft has no mask before it. It is kept, and helps to find the passage.
        """
        req_indices = self.passes.sampler.req_indices[: len(drafts)]
        text = matching.recent_text(self.requests, req_indices, min(max_seq_len, matching.WINDOW))
        text = torch.cat([text, drafts[:, :1]], 1)
        copied, length = matching.continuation(text, drafts.shape[1] - 1)
        drafts[:, 1:] = torch.where(length >= matching.LIKELY, copied, drafts[:, 1:])


class ParallelWithFeatures(Parallel):
    """Each row takes features, which are made from the target's hidden states."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        size = self.loaded.max_num_tokens, self.loaded.hidden_size
        self.features = self.passes.positions.new_zeros(size, dtype=self.loaded.dtype)

    def project(self, states: Tensor) -> Tensor:
        """[target rows, hidden size]"""
        raise NotImplementedError

    def place(self, projected: Tensor, shape: Shape) -> Tensor:
        """[rows, hidden size]: what each of the pass's rows takes."""
        raise NotImplementedError

    def run_pass(self, ready: Pass) -> None:
        assert ready.states is not None
        projected = self.project(ready.states)
        self.features[: ready.shape.num_tokens] = self.place(projected, ready.shape)
        super().run_pass(ready)

    def profile(self, context: DraftContext, plan: DraftPlan) -> None:
        self.project(torch.cat(self.states(context), dim=-1))
        super().profile(context, plan)


class ParallelHead(ParallelWithFeatures):
    """An EAGLE-3 head. A position takes the target's features there, and the token after it.

    A mask takes learned features instead.
    """

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.states_size = self.model.mask_hidden.shape[-1]

    def states(self, context: DraftContext) -> list[Tensor]:
        return context.target_states[:-1] or context.target_states

    def project(self, states: Tensor) -> Tensor:
        """With the mask's row last. It is not kept, since the weights may be updated."""
        return self.model.combine_hidden_states(torch.cat([states, self.model.mask_hidden]))

    def place(self, projected: Tensor, shape: Shape) -> Tensor:
        # A mask's source row is -1, which picks the last.
        return projected[self.passes.sources(shape)]

    def model_inputs(self, tokens: Tensor) -> dict[str, Any]:
        return {"input_ids": tokens, "hidden_states": self.features[: len(tokens)]}
