"""vLLM's model runner with Volley's acceptance rule, and its scheduler's plans."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from ..spec_decode import acceptance, heads, spec, transport, wrapper
from ..spec_decode.planning.values import DraftPlan
from ..spec_decode.proposer import Proposer


class ModelRunner(GPUModelRunner):
    rejection_sampler: Any
    plan = DraftPlan()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.speculator is not None and heads.is_adopted(self.speculative_config):
            wrapper.wrap(self.speculator)
        self.trims = spec.trims(self.vllm_config)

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

    def take_draft_token_ids(self) -> Any:
        """vLLM has the target score K rows, even for a draft that is padded with -1."""
        drafts, states = super().take_draft_token_ids(), self.req_states
        if not (drafts and self.trims):
            return drafts
        assert isinstance(self.speculator, Proposer)
        indices = [states.req_id_to_index[name] for name in drafts.req_ids]
        lengths = (states.draft_tokens.numpy()[indices] >= 0).sum(1)
        tokens = [it[:n] for it, n in zip(drafts.draft_token_ids, lengths, strict=True)]
        return transport.TrimmedDrafts(drafts.req_ids, tokens, self.speculator.drafter.work_done)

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
