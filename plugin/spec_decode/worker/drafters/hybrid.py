"""A language model with recurrent layers, such as a small Qwen3.5.

A state cannot be rolled back, so only tokens of the text go into a request's own: the accepted
drafts, and the next token. The later passes of a step run on a copy. No state is kept for a cached
prefix, so after a hit the drafter reads that prefix again.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.utils.torch_utils import async_tensor_h2d

from ...values import DraftPlan
from ..passes import rows
from ..passes.passes import Pass
from ..passes.states import States
from ..step import DraftContext
from .base import Parts
from .sequential import Sequential


class Hybrid(Sequential):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.states = States(self.loaded, self.traits.total_memory())
        # By request index: how many tokens its state has taken in.
        self.num_taken = np.zeros(self.loaded.max_num_reqs, dtype=np.int64)
        # For each request of the next pass: its index, and whether it is to use its copy.
        self.req_indices = self.uses_copy = np.zeros(0, dtype=np.int64)

    def add_request(self, req_index: int) -> None:
        self.num_taken[req_index] = 0
        self.states.release(req_index)

    def plan_graphs(self, mode: CUDAGraphMode) -> None:
        self.states.bind()
        super().plan_graphs(mode)

    def state_metadata(self, starts: np.ndarray, seq_lens: np.ndarray) -> dict[str, Any]:
        slots = self.states.slots_of(self.req_indices, self.uses_copy)[: len(seq_lens)]
        return self.states.metadata(slots, starts, seq_lens)

    def catch_up(self, context: DraftContext, plan: DraftPlan) -> None:
        """`first_rows` does it, since the plan does not know what a state has missed."""

    def first_rows(self, context: DraftContext, plan: DraftPlan, k: int) -> rows.Rows:
        batch, loaded = context.batch, self.loaded
        starts, indices = batch.query_start_loc[: batch.num_reqs], batch.idx_mapping_np
        with gpu_sync_allowed():  # A spare row would spoil the state, so the counts must be exact.
            found = torch.stack([batch.positions[starts], context.num_kept.long()])
            begins, num_kept = found.numpy(force=True)
        is_skipped = np.isin(batch.req_ids, list(plan.skipped_prompts)) | context.is_dummy
        if not context.is_dummy:
            is_skipped |= self.states.claim(indices, self.requests.index_to_req_id)
        self.req_indices, taken = indices, np.where(is_skipped, begins, self.num_taken[indices])
        # The last step may have taken this one's first token.
        firsts = np.maximum(taken, begins).clip(max=loaded.max_model_len - 1)
        for missed in rows.of_text(context, self.requests, taken, firsts, loaded.max_num_tokens):
            self.uses_copy = missed.max_seq_lens > firsts
            self.passes.run(missed, 0)

        has_room = loaded.max_num_tokens - batch.num_tokens >= batch.num_reqs
        ends = np.minimum(begins + num_kept + (k > 0 and has_room), loaded.max_model_len)
        # Every request needs a row. One with nothing to take in repeats its last, on the copy.
        self.uses_copy = is_skipped | (taken >= ends)
        firsts = np.where(self.uses_copy, ends - 1, firsts)
        self.num_taken[indices[~self.uses_copy]] = ends[~self.uses_copy]
        cut = async_tensor_h2d(firsts - begins, starts.device, starts.dtype)
        return rows.Rows(
            num_rows=ends - firsts,
            max_seq_lens=ends.astype(np.int32),
            first_positions=batch.positions[starts] + cut,
            num_kept=context.num_kept - cut,
            next_tokens=context.next_tokens,
            source_ids=batch.input_ids,
            source_starts=starts + cut,
        )

    def before_later_passes(self, first: rows.Rows) -> rows.Rows:
        self.states.branch(self.req_indices)
        self.uses_copy = np.ones_like(self.uses_copy)
        return first


class ParallelHybrid(Hybrid):
    """PARD on such a model. Masks must stay out of a request's state, so they get a second pass."""

    def draft_tokens(self, context: DraftContext, plan: DraftPlan) -> Tensor:
        passes, num_reqs, k = self.passes, context.batch.num_reqs, plan.num_drafts
        first = self.first_rows(context, plan, k)
        drafts = context.next_tokens.new_empty(num_reqs, k)
        self._run(first, min(k, 1), drafts, 0)
        if k > 1:
            limit, masks = (
                self.loaded.max_model_len,
                torch.full_like(first.next_tokens, passes.translation.mask),
            )
            positions = passes.sampled_positions(num_reqs)
            later = rows.next_pass(self.before_later_passes(first), masks, positions, limit)
            room = np.minimum(
                limit - later.max_seq_lens, self.loaded.max_num_tokens // num_reqs - 1
            )
            more = room.clip(max=k - 2)
            later = later._replace(num_rows=1 + more, max_seq_lens=later.max_seq_lens + more)
            self._run(later, k - 1, drafts, 1)
        return drafts

    def run_pass(self, ready: Pass) -> None:
        drafts = self.passes.draft(ready, ready.shape.num_drafts, self.num_done)
        self.passes.drafts[: len(drafts), : drafts.shape[1]] = drafts
