"""A language model with recurrent layers, such as a small Qwen3.5, that drafts one token a pass.

A state cannot be rolled back, so only tokens of the text go into a request's own: the accepted
drafts, and the next token. The later passes of a step run on a copy. No state is kept for a cached
prefix, so after a hit the drafter reads that prefix again.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.utils.torch_utils import async_tensor_h2d

from . import rows
from .base import Needs, Parts
from .sequential import Sequential

if TYPE_CHECKING:
    from vllm.config import CUDAGraphMode

    from ..step import DraftContext


class Hybrid(Sequential):
    needs = Needs(recurrent=True)

    def __init__(self, parts: Parts) -> None:
        from .states import States

        super().__init__(parts)
        self.states = States(self.speculator)
        # By request index: how many tokens its state has taken in.
        self.num_taken = np.zeros(self.speculator.max_num_reqs, dtype=np.int64)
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

    def prefill(self, context: DraftContext) -> None:
        """`first_rows` does it, since the plan does not know what a state has missed."""

    def first_rows(self, context: DraftContext, k: int) -> rows.Rows:
        batch, speculator = context.batch, self.speculator
        starts, indices = batch.query_start_loc[: batch.num_reqs], batch.idx_mapping_np
        with gpu_sync_allowed():  # A spare row would spoil the state, so the counts must be exact.
            found = torch.stack([batch.positions[starts], context.num_kept.long()])
            begins, num_kept = found.numpy(force=True)
        is_skipped = np.isin(batch.req_ids, list(context.plan.skipped_prompts)) | context.is_dummy
        if not context.is_dummy:
            is_skipped |= self.states.claim(indices, context.requests.index_to_req_id)
        self.req_indices, taken = indices, np.where(is_skipped, begins, self.num_taken[indices])
        # The last step may have taken this one's first token.
        firsts = np.maximum(taken, begins).clip(max=speculator.max_model_len - 1)
        for missed in rows.of_text(context, taken, firsts, speculator.max_num_tokens):
            self.uses_copy = missed.max_seq_lens > firsts
            self.passes.run(missed, 0)

        has_room = speculator.max_num_tokens - batch.num_tokens >= batch.num_reqs
        ends = np.minimum(begins + num_kept + (k > 0 and has_room), speculator.max_model_len)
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
