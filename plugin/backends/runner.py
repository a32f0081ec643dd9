"""vLLM's model runner with Volley's acceptance rule, and its scheduler's plans."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from ..spec_decode import acceptance, heads, transport, wrapper
from ..spec_decode.planning.values import DraftPlan
from ..spec_decode.proposer import Proposer


class ModelRunner(GPUModelRunner):
    rejection_sampler: Any
    plan = DraftPlan()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.speculator is not None and heads.is_adopted(self.speculative_config):
            wrapper.wrap(self.speculator)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.rejection_sampler is not None:
            self.rejection_sampler = acceptance.choose(
                self.rejection_sampler, self.speculative_config, self.device
            )

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        self.plan, _ = transport.plan_of(scheduler_output)
        if isinstance(self.speculator, Proposer):
            self.speculator.receive(self.plan)
        return super().execute_model(scheduler_output, *args, **kwargs)

    def sample(self, hidden_states: Tensor, input_batch: Any, *args: Any) -> Any:
        if self.plan.blank:
            self._blank_drafts(input_batch)
        return super().sample(hidden_states, input_batch, *args)

    def _blank_drafts(self, batch: Any) -> None:
        """No rule accepts a draft of -1. It is written only now, since it has no embedding."""
        requests = np.flatnonzero([name in self.plan.blank for name in batch.req_ids])
        ends, counts = batch.query_start_loc_np[1:], batch.num_draft_tokens_per_req
        rows = np.concatenate([np.arange(ends[it] - counts[it], ends[it]) for it in requests])
        # The first is verified, and the second counted in the metrics.
        for drafts, indices in (
            (batch.input_ids, rows),
            (self.req_states.draft_tokens, batch.idx_mapping_np[requests]),
        ):
            drafts.index_fill_(0, async_tensor_h2d(indices, self.device, torch.int64), -1)
