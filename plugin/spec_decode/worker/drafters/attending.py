"""What the drafters that have a KV cache share.

A step's first pass feeds the model the tokens that the target kept, then the next token, then any
masks. Whatever a pass writes to the KV cache beyond the kept tokens is scratch: it rests on drafts
or masks. The next step's first pass starts at the first of those positions and overwrites it, so
scratch is never read as context. Nor can a prefix hit find it, since vLLM caches only the blocks
that are full of kept tokens.
"""

from typing import Any

import numpy as np
from torch import Tensor
from vllm.config import CUDAGraphMode

from ...values import DraftPlan, Drafts
from ..passes import rows
from ..passes.passes import Pass, Passes
from ..step import DraftContext
from .base import Drafter, Parts


class Attending(Drafter):
    # The size of the target's hidden states that it takes, side by side.
    states_size = 0

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        assert parts.model
        assert parts.sampler
        self.loaded, self.model = parts.model, parts.model.model
        self.passes = Passes(parts.model, parts.spec, parts.sampler, self)

    def draft(self, context: DraftContext, plan: DraftPlan) -> Drafts:
        self.catch_up(context, plan)
        return self.as_planned(self.draft_tokens(context, plan), plan)

    def draft_tokens(self, context: DraftContext, plan: DraftPlan) -> Tensor:
        """[requests, at least the plan's K]"""
        raise NotImplementedError

    def run_pass(self, ready: Pass) -> None:
        raise NotImplementedError

    def model_inputs(self, tokens: Tensor) -> dict[str, Any]:
        return {"input_ids": tokens}

    def state_metadata(self, starts: np.ndarray, seq_lens: np.ndarray) -> dict[str, Any]:
        return {}

    def catch_up(self, context: DraftContext, plan: DraftPlan) -> None:
        """Takes in the earlier text that the plan says it has missed."""
        if plan.catch_up:
            spans, most = rows.missed_spans(context, plan), self.loaded.max_num_tokens
            for missed in rows.of_text(context, self.requests, *spans, most):
                self.passes.run(missed, 0)

    def first_rows(self, context: DraftContext, plan: DraftPlan, k: int) -> rows.Rows:
        batch = context.batch
        # The scheduler leaves room for the extra tokens. A dummy run that pads a graph does not.
        room = (self.loaded.max_num_tokens - batch.num_tokens) // batch.num_reqs
        extra, limit = min(self.needs.extra_tokens(k), room), self.loaded.max_model_len
        return rows.first_pass(context, plan, extra, limit, exact=self.traits.is_synchronous)

    def profile(self, context: DraftContext, plan: DraftPlan) -> None:
        self.passes.profile(context.batch.num_reqs, plan.num_drafts if self.needs.parallel else 1)

    def plan_graphs(self, mode: CUDAGraphMode) -> None:
        self.passes.plan_graphs(mode)

    def capture(self) -> None:
        self.passes.capture()
