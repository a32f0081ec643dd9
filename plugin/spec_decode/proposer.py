"""The speculator that vLLM sees, in each worker. It builds a step's context for the drafter."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator, DraftModelSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator
from vllm.v1.worker.gpu.states import RequestState

from .. import runtime
from . import graph_sizes, ranks, startup, traits, weights
from .drafters.base import Drafter, Parts
from .planning.values import DraftPlan
from .sampling import DraftSampler
from .spec import DraftSpec
from .step import DraftContext


class Proposer(BaseSpeculator):
    """By itself, it serves a drafter that has no model."""

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        runtime.start_worker()  # Only Volley's own device layers have done so by now.
        self.vllm_config, self.device, self.requests = vllm_config, device, req_states
        self.spec, self.traits = DraftSpec.of(vllm_config.speculative_config), traits.of_platform()
        self.plan = DraftPlan()
        shape = vllm_config.scheduler_config.max_num_seqs, vllm_config.num_speculative_tokens
        self.draft_tokens = torch.zeros(shape, dtype=torch.int64, device=device)
        if self.spec.format is None:
            self.drafter = self._make_drafter(None)
        if not self.traits.has_volley_engine:  # Ours announce themselves.
            startup.announce(vllm_config, type(current_platform).__name__, "reference kernels")

    def _make_drafter(self, sampler: DraftSampler | None) -> Drafter:
        assert self.spec.drafter
        return self.spec.drafter(Parts(self.spec, self.traits, self, sampler))

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        self.drafter.plan_graphs(cudagraph_mode)

    def capture(self) -> None:
        self.drafter.capture()

    def receive(self, plan: DraftPlan) -> None:
        """vLLM's call to `propose` has no room for the plan, so the runner hands it over first."""
        self.plan = plan
        self.drafter.receive(plan)

    @torch.inference_mode()
    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: dict[str, Any],
        slot_mappings: dict[str, Tensor],
        last_hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
        num_sampled: Tensor,
        num_rejected: Tensor,
        last_sampled: Tensor,
        next_prefill_tokens: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        dp_sync_state: Any = None,
        dummy_run: bool = False,
        skip_attn_for_dummy_run: bool = False,
        mm_inputs: Any = None,
        is_profile: bool = False,
        num_speculative_tokens: int | None = None,
    ) -> Tensor:
        """Returns [requests, the ceiling of K]. vLLM blanks the columns past this step's K."""
        all_drafts, indices = self.draft_tokens[: input_batch.num_reqs], input_batch.idx_mapping
        if self.plan.skips or (dummy_run and self._only_lends_experts(is_profile)):
            return all_drafts
        next_tokens = last_sampled[indices, 0]
        if input_batch.has_prefill:
            next_tokens = torch.where(num_sampled > 0, next_tokens, next_prefill_tokens[0, indices])
        context = DraftContext(
            plan=self.plan,
            batch=input_batch,
            requests=self.requests,
            next_tokens=next_tokens,
            num_sampled=num_sampled,
            num_rejected=num_rejected,
            hidden_states=last_hidden_states,
            aux_hidden_states=aux_hidden_states or [],
            is_dummy=dummy_run,
        )
        drafts = all_drafts[:, :num_speculative_tokens]
        self._begin_sampling(context, temperature, seeds)
        if skip_attn_for_dummy_run:
            self.drafter.profile(context, drafts.shape[1])
        else:
            self.drafter.prefill(context)
            drafts[:] = self.drafter.draft(context, drafts.shape[1])
            if drafts.numel():
                self._agree(all_drafts, indices)
        return all_drafts

    def _only_lends_experts(self, is_profile: bool) -> bool:
        """Whether a dummy run is that of an idle rank, which runs for the other ranks' sake."""
        return not is_profile and self.vllm_config.parallel_config.data_parallel_size > 1

    def _begin_sampling(self, context: DraftContext, temperature: Tensor, seeds: Tensor) -> None:
        """Without a model there are no logits to sample from."""

    def _agree(self, drafts: Tensor, req_indices: Tensor) -> None:
        """Without a model, every rank finds the same drafts."""


class ModelProposer(Proposer, StandaloneARSpeculator):
    """vLLM loads a model, and gives it a KV cache, only for a subclass of its own speculators."""

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        StandaloneARSpeculator.__init__(self, vllm_config, device)
        Proposer.__init__(self, vllm_config, device, req_states)
        assert self.spec.format
        self.format = self.spec.format
        weights.check(self.format, vllm_config)
        self.sampler = DraftSampler(self.spec.options.acceptance, vllm_config, device)
        self.draft_logits = self.sampler.draft_logits

    def load_draft_model(
        self, target_model: nn.Module, target_attn_layer_names: set[str]
    ) -> nn.Module:
        self._draft_vllm_config = self.speculative_config.apply_draft_overrides(self.vllm_config)
        with ranks.own_group(self.speculative_config):
            head = self.format.load_head(self.vllm_config, target_model)
            return head or super().load_draft_model(target_model, target_attn_layer_names)

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        self.drafter = self._make_drafter(self.sampler)

    @property
    def attn_vllm_config(self) -> VllmConfig:
        """Attention backends size their graphs' buffers for the target. A drafter has more rows."""
        config = copy.copy(super().attn_vllm_config)
        # With a kv_cache_dtype of its own, that has a copy from before the cache's layout was set.
        config.cache_config = DraftModelSpeculator.attn_vllm_config.fget(self).cache_config
        if config.compilation_config.cudagraph_mode:
            compilation = config.compilation_config = copy.copy(config.compilation_config)
            compilation.max_cudagraph_capture_size = max(
                compilation.max_cudagraph_capture_size, graph_sizes.max_draft_rows(config)
            )
            # FlashInfer also stops at this many requests of the target's length.
            config.scheduler_config = copy.copy(config.scheduler_config)
            config.scheduler_config.max_num_seqs *= 2
        return config

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        self.sampler.expect_new_request()
        self.drafter.add_request(req_index)

    def set_attn(
        self, model_state: Any, kv_cache_config: KVCacheConfig, *args: Any, **kwargs: Any
    ) -> None:
        super().set_attn(model_state, kv_cache_config, *args, **kwargs)
        startup.announce_limits(self.vllm_config, kv_cache_config, self.draft_attn_layer_names)

    def _begin_sampling(self, context: DraftContext, temperature: Tensor, seeds: Tensor) -> None:
        if context.is_dummy:
            self.sampler.clear()
        else:
            self.sampler.begin(context.batch.idx_mapping_np, temperature, seeds)

    def _agree(self, drafts: Tensor, req_indices: Tensor) -> None:
        """Copies of a drafter may round differently, and the target's shards need one input."""
        if not ranks.is_replicated(self.speculative_config):
            return
        get_tp_group().broadcast(drafts)
        if (cache := self.draft_logits) is not None:
            cache.values[req_indices] = get_tp_group().broadcast(cache.values[req_indices])
