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
    from .graphs import Shape
    from .passes import Pass

# A repeat of this many tokens predicts the later drafts better than a mask does.
SHORTEST_REPEAT = 3


class Parallel(Attending):
    """The next token is followed by K - 1 masks, and those K rows give the drafts."""

    needs = Needs(parallel=True)

    def draft(self, context: DraftContext, k: int) -> Tensor:
        passes, count = self.passes, self._num_to_draft(context, k)
        passes.run(self.first_rows(context, count), count, self.states(context))
        return passes.drafts[: context.batch.num_reqs, :k]

    def _num_to_draft(self, context: DraftContext, k: int) -> int:
        """A change of K has no full graph, and spare drafts cost less than going without one."""
        graphs, ceiling = self.passes.graphs, self.speculator.num_speculative_steps
        for count in (k, ceiling) if k and graphs.full else ():
            num_rows = context.batch.num_scheduled_tokens + self.needs.extra_rows(count)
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
        text = repeats.recent_text(self.speculator.requests, req_indices, max_seq_len)
        text = torch.cat([text, drafts[:, :1]], 1)
        copied, length = repeats.continuation(text, drafts.shape[1] - 1)
        drafts[:, 1:] = torch.where(length >= SHORTEST_REPEAT, copied, drafts[:, 1:])


class ParallelWithFeatures(Parallel):
    """Each row takes features, which are made from the target's hidden states."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        size = self.speculator.max_num_tokens, self.speculator.hidden_size
        self.features = self.passes.positions.new_zeros(size, dtype=self.speculator.dtype)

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

    def profile(self, context: DraftContext, k: int) -> None:
        self.project(torch.cat(self.states(context), dim=-1))
        super().profile(context, k)


class ParallelHead(ParallelWithFeatures):
    """An EAGLE-3 head. A position takes the target's features there, and the token after it.

    A mask row takes a learned stand-in for the features.
    """

    needs = Needs(parallel=True, target_features=True, reads_ahead=True)

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.states_width = self.model.mask_hidden.shape[-1]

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
