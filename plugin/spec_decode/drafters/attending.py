"""What the drafters that have a KV cache share.

A step's first pass feeds the model the tokens that the target kept, then the next token, then any
masks. Whatever a pass writes to the KV cache beyond the kept tokens is scratch: it rests on drafts
or masks. The next step's first pass starts at the first of those positions and overwrites it, so
scratch is never read as context. Nor can a prefix hit find it, since vLLM caches only the blocks
that are full of kept tokens.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from . import rows
from .base import Drafter, Parts

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor
    from vllm.config import CUDAGraphMode

    from ..step import DraftContext
    from .passes import Pass


class Attending(Drafter):
    # The width of the target's hidden states that it takes, side by side.
    states_width = 0

    def __init__(self, parts: Parts) -> None:
        from .passes import Passes

        super().__init__(parts)
        self.speculator, self.model = parts.speculator, parts.speculator.model
        self.passes = Passes(parts, self)

    def run_pass(self, ready: Pass) -> None:
        """What a full graph holds. It fills `passes.drafts`."""
        raise NotImplementedError

    def model_inputs(self, tokens: Tensor) -> dict[str, Any]:
        """The model's arguments, other than its positions."""
        return {"input_ids": tokens}

    def state_metadata(self, starts: np.ndarray, seq_lens: np.ndarray) -> dict[str, Any]:
        """For any layers that are not in vLLM's KV cache, in the pass that has been laid out."""
        return {}

    def prefill(self, context: DraftContext) -> None:
        if context.plan.catch_up:
            for missed in rows.catch_up_passes(context, self.speculator.max_num_tokens):
                self.passes.run(missed, 0)

    def first_rows(self, context: DraftContext, k: int) -> rows.Rows:
        batch, speculator = context.batch, self.speculator
        # The scheduler leaves room for the extra rows. A dummy run that pads a graph does not.
        room = (speculator.max_num_tokens - batch.num_tokens) // batch.num_reqs
        extra, limit = min(self.needs.extra_rows(k), room), speculator.max_model_len
        return rows.first_pass(context, extra, limit, exact=self.traits.is_synchronous)

    def profile(self, context: DraftContext, k: int) -> None:
        self.passes.profile(context.batch.num_reqs, k if self.needs.parallel else 1)

    def plan_graphs(self, mode: CUDAGraphMode) -> None:
        self.passes.plan_graphs(mode)

    def capture(self) -> None:
        self.passes.capture()
