"""The runners: one that profiles a verification, and one that also keeps lengths exact."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.async_utils import async_copy_to_np
from vllm.v1.worker.gpu.input_batch import InputBatch

from ...spec_decode.worker.runner import ModelRunner


class AscendRunner(ModelRunner):
    def _dummy_sampler_run(self, hidden_states: Tensor) -> None:
        """vLLM profiles one row of logits for each request, and a verification has K + 1."""
        super()._dummy_sampler_run(hidden_states)
        width = self.decode_query_len
        count = min(len(hidden_states), self.max_num_tokens // width)
        if self.rejection_sampler is None or not count:
            return
        batch = InputBatch.make_dummy(count, count * width, self.input_buffers)
        rows = torch.arange(count * width, device=self.device)
        batch = dataclasses.replace(
            batch,
            logits_indices=rows,
            cu_num_logits=batch.query_start_loc,
            cu_num_logits_np=batch.query_start_loc_np,
            expanded_idx_mapping=batch.idx_mapping[rows // width],
            expanded_local_pos=(rows % width).int(),
        )
        logits = self.model.compute_logits(hidden_states[rows // width])
        self.rejection_sampler(logits, batch, self.speculator.draft_logits)


class Rejections(NamedTuple):
    """A step's counts on their way to the host. They may be read once `copied` has happened."""

    req_indices: np.ndarray
    counts: np.ndarray
    copied: torch.Event


class ExactLengthsRunner(AscendRunner):
    """For scheduling that runs ahead of verification.

    Attention takes its lengths from the host. An async scheduler plans a step before it knows how
    many of the last step's drafts were rejected, so the lengths that it sends are only upper
    bounds. This runner counts for itself. The wait for the counts ends when verification does, so
    the drafter's passes still run on the device while the host prepares the next step.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # By request index: the tokens in its KV cache, before `rejections` are taken off.
        self.cached_lengths = np.zeros(self.max_num_reqs, dtype=np.int32)
        self.rejections: Rejections | None = None

    def sample(self, hidden_states: Tensor, input_batch: Any, *args: Any) -> Any:
        output, num_sampled, num_rejected = super().sample(hidden_states, input_batch, *args)
        indices = input_batch.idx_mapping_np
        self.cached_lengths[indices] = input_batch.seq_lens_cpu_upper_bound.numpy()[: len(indices)]
        if input_batch.num_draft_tokens:
            self.rejections = Rejections(indices, async_copy_to_np(num_rejected), torch.Event())
            self.rejections.copied.record()
        return output, num_sampled, num_rejected

    def update_requests(self, scheduler_output: Any) -> None:
        super().update_requests(scheduler_output)
        if self.rejections is not None:
            # A head that has since read its own lengths has waited for these too.
            if getattr(self.speculator, "host_lengths", None) is None:
                self.rejections.copied.synchronize()
            self.cached_lengths[self.rejections.req_indices] -= self.rejections.counts
            self.rejections = None
        # A new or resumed request is not among these, and the scheduler's count for it is exact.
        running = scheduler_output.scheduled_cached_reqs.req_ids
        indices = [self.req_states.req_id_to_index[name] for name in running]
        self.req_states.num_computed_tokens_np[indices] = self.cached_lengths[indices]
