"""Adds Volley's acceptance rule and its scheduler's plans to a model runner.

It calls `super` for all else, so it can come before any platform's runner among a class's bases.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from .. import transport
from ..values import DraftPlan
from . import acceptance
from .proposer import Proposer


class ModelRunner(GPUModelRunner):
    rejection_sampler: Any
    # The requests whose drafts in this step only pad the batch.
    blank = DraftPlan().blank

    @property
    def proposer(self) -> Proposer | None:
        """None where vLLM itself drafts, or nothing does on this rank."""
        return self.speculator if isinstance(self.speculator, Proposer) else None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.rejection_sampler is not None:
            self.rejection_sampler = acceptance.choose(
                self.rejection_sampler, self.speculative_config, self.device
            )

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        plan, _ = transport.plan_of(scheduler_output)
        self.blank = plan.blank
        if self.proposer:
            self.proposer.begin(plan)
        return super().execute_model(scheduler_output, *args, **kwargs)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        output = super().sample_tokens(*args, **kwargs)
        if self.proposer and self.proposer.drafts:
            transport.attach_drafts(output, self.proposer.drafts)
        return output

    def sample(self, hidden_states: Tensor, input_batch: Any, *args: Any) -> Any:
        if self.blank:
            self._blank_drafts(input_batch)
        return super().sample(hidden_states, input_batch, *args)

    def _blank_drafts(self, batch: Any) -> None:
        """No rule accepts a draft of -1. It is written only now, since it has no embedding."""
        requests = np.flatnonzero([name in self.blank for name in batch.req_ids])
        ends, counts = batch.query_start_loc_np[1:], batch.num_draft_tokens_per_req
        rows = np.concatenate([np.arange(ends[it] - counts[it], ends[it]) for it in requests])
        # The first is verified, and the second counted in the metrics.
        for drafts, indices in (
            (batch.input_ids, rows),
            (self.req_states.draft_tokens, batch.idx_mapping_np[requests]),
        ):
            # On an NPU, `index_fill_` would read each index on the host.
            blanks = drafts.new_full((len(indices), *drafts.shape[1:]), -1)
            drafts.index_copy_(0, async_tensor_h2d(indices, self.device, torch.int64), blanks)
