"""Adds Volley's acceptance rule and its scheduler's plans to a model runner.

It calls `super` for all else, so it can come before any platform's runner among a class's bases.
"""

import functools
import time
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from .. import traits, transport
from ..config import spec
from ..values import LONGEST_DRAFT, DraftPlan
from . import acceptance, expected
from .proposer import Proposer


class ModelRunner(GPUModelRunner):
    rejection_sampler: Any
    decode_query_len: int
    plan = DraftPlan()
    stage_seconds = 0.0
    # Whether the step has part of a prompt, and whether it has done work that is done only once.
    has_prefill, warms_up = True, False

    @property
    def proposer(self) -> Proposer | None:
        """None where vLLM itself drafts, or nothing does on this rank."""
        return self.speculator if isinstance(self.speculator, Proposer) else None

    @functools.cached_property
    def reach(self) -> int:
        """The most drafts that it can verify for a request. Past K, they run as a prompt's do."""
        config, device = self.vllm_config, traits.of_platform()
        builders = (it.get_metadata_builder() for groups in self.attn_groups for it in groups)
        has_long_drafts = (
            spec.is_adaptive(config)
            and spec.of(self.speculative_config).options.acceptance == "exact"
            # A recurrent layer keeps a state for each of K drafts.
            and not (self.model_config.is_hybrid or self.model_config.is_attention_free)
            # A backend with a path for prompts takes their lengths from the host, where a rejected
            # draft may still be counted.
            and not any(it.reorder_batch_threshold for it in builders)
            # The NPU's latent attention takes only short drafts, and so does vllm-ascend's runner.
            and not (device.needs_host_lengths and self.model_config.use_mla)
            and not device.has_own_heads
            # Stages pass K + 1 tokens to each other.
            and not self.use_pp
        )
        return max(self.num_speculative_steps, LONGEST_DRAFT * has_long_drafts)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.rejection_sampler is not None:
            self.rejection_sampler = acceptance.choose(
                self.rejection_sampler, self.speculative_config, self.device
            )

    def execute_model(
        self, scheduler_output: Any, intermediate_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        self.plan, _ = transport.plan_of(scheduler_output)
        self.warms_up = False
        if self.proposer:
            self.proposer.begin(self.plan)
        if intermediate_tensors is not None and traits.of_platform().is_synchronous:
            intermediate_tensors.items()  # It waits for the stage before, whose time is its own.
        started = time.perf_counter()
        output = super().execute_model(scheduler_output, intermediate_tensors, *args, **kwargs)
        self.stage_seconds = time.perf_counter() - started
        return output

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        """vLLM's sizes are widened in every step, so that its warm-up compiles the same kernels."""
        states, more = self.req_states, self.reach - self.num_speculative_steps
        own = states.draft_tokens
        drafts = states.draft_tokens = F.pad(own, (0, more), value=-1) if more else own
        if self.plan.expected:
            expected.lay_over(drafts, self.plan.expected, states, self.vocab_size)
        self.decode_query_len += more
        try:
            batch = super().prepare_inputs(*args, **kwargs)
        finally:
            states.draft_tokens, self.decode_query_len = own, self.decode_query_len - more
        self.has_prefill = batch.has_prefill
        if self.plan.expected and batch.has_structured_output_reqs:
            # An async scheduler will ask for the drafts, to make a mask for each.
            self.draft_tokens_handler.set_draft_tokens(batch, drafts[batch.idx_mapping])
        return batch

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        output = super().sample_tokens(*args, **kwargs)
        if self.proposer and (drafts := self.proposer.drafts):
            if self.use_pp:  # The stages have about as many layers each.
                seconds = self.parallel_config.pipeline_parallel_size * self.stage_seconds
                drafts = drafts._replace(seconds=seconds + time.perf_counter() - started)
            transport.attach_drafts(
                output, drafts._replace(reach=self.reach, warms_up=self.warms_up)
            )
        return output

    def sample(self, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
        if self.plan.blank:
            self._blank_drafts(input_batch)
        if self.rejection_sampler is not None:
            most = self.reach if self.plan.expected else self.num_speculative_steps
            self.rejection_sampler.num_speculative_steps = most
        if grammar_output and (names := grammar_output.structured_output_request_ids):
            self._take_masks(len(grammar_output.grammar_bitmask), len(names))
        return super().sample(hidden_states, input_batch, grammar_output)

    def _take_masks(self, num_masks: int, num_requests: int) -> None:
        """vLLM expects K + 1 for each request, and its buffers may not grow by themselves."""
        worker = self.structured_outputs_worker
        worker.mask_stride = num_masks // num_requests
        for name in ("logits_indices", "grammar_bitmask"):
            if isinstance(buffer := getattr(worker, name), Tensor) and len(buffer) < num_masks:
                # Another stream fills it, and must not start while the memory is still in use.
                worker.copy_stream.wait_stream(self.main_stream)
                setattr(worker, name, buffer.new_empty(num_masks, *buffer.shape[1:]))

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
            # On an NPU, `index_fill_` would read each index on the host.
            blanks = drafts.new_full((len(indices), *drafts.shape[1:]), -1)
            drafts.index_copy_(0, async_tensor_h2d(indices, self.device, torch.int64), blanks)
