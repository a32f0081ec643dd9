"""The speculator that vLLM sees, in each worker. It gives the drafter a step's context and plan."""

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
from vllm.v1.worker.gpu.states import RequestState

from ... import runtime
from .. import traits
from ..config import graph_sizes, kinds, spec
from ..config.ranks import is_replicated
from ..values import DraftCost, DraftPlan, Drafts
from . import ranks, startup, weights
from .drafters.base import Drafter, Parts
from .drafters.copying import Copying
from .drafters.fused import FusedParallel
from .drafters.hybrid import Hybrid, ParallelHybrid
from .drafters.parallel import Parallel, ParallelHead
from .drafters.retokenized import Retokenized
from .drafters.sequential import Sequential
from .drafters.stateless import Stateless
from .drafters.trimmed import Trimmed
from .passes.model import DraftModel
from .rotation import Rotation
from .sampling import DraftSampler
from .step import DraftContext

MODEL_DRAFTERS: dict[str, type[Drafter]] = {
    kinds.SEQUENTIAL.drafter: Sequential,
    kinds.HYBRID.drafter: Hybrid,
    kinds.PARALLEL.drafter: Parallel,
    kinds.PARALLEL_HYBRID.drafter: ParallelHybrid,
    kinds.PARALLEL_HEAD.drafter: ParallelHead,
    kinds.FUSED_PARALLEL.drafter: FusedParallel,
    kinds.STATELESS.drafter: Stateless,
}


class Proposer(BaseSpeculator):
    """The one way from vLLM's call to any drafter. A subclass sets the first two attributes."""

    drafter: Drafter
    # [requests, the ceiling of K]
    draft_tokens: Tensor
    rotation: Rotation | None = None

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        runtime.start_worker()  # Only Volley's own device layers have done so by now.
        found = spec.of(vllm_config.speculative_config)
        self.parts = Parts(found, traits.of_platform(), vllm_config, device, req_states)
        # The step in flight: its plan, and then its drafts.
        self.plan = DraftPlan()
        self.drafts: Drafts | None = None
        if not self.parts.traits.has_volley_engine:  # Ours announce themselves.
            startup.announce(vllm_config, type(current_platform).__name__, "reference kernels")

    def begin(self, plan: DraftPlan) -> None:
        """vLLM's call to `propose` has no room for the plan, so the runner hands it over first."""
        self.plan, self.drafts = plan, None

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
        context = DraftContext(
            input_batch,
            attn_metadata,
            slot_mappings,
            last_hidden_states,
            aux_hidden_states,
            num_sampled,
            num_rejected,
            last_sampled,
            next_prefill_tokens,
            temperature,
            seeds,
            dp_sync_state,
            dummy_run,
            skip_attn_for_dummy_run,
            mm_inputs,
            is_profile,
        )
        all_tokens = self.draft_tokens[: input_batch.num_reqs]
        tokens = all_tokens[:, :num_speculative_tokens]
        # A step that vLLM made up has no plan, and nor has any under another plugin's scheduler.
        plan = self.plan._replace(num_drafts=tokens.shape[1])
        if plan.skips or self._only_lends_experts(context):
            self.drafts = Drafts(tokens, plan.lengths, DraftCost())
            return all_tokens
        if self.rotation:
            context = self.rotation.turn_back(context)
        self._begin_sampling(context)
        if context.lacks_kv_cache:
            self.drafter.profile(context, plan)
            return all_tokens
        self.drafts = self.drafter.draft(context, plan)
        tokens[:] = self.drafts.tokens
        if plan.num_drafts:
            self._agree(all_tokens, input_batch.idx_mapping)
        return all_tokens

    def _follow_rotation(self, head: nn.Module, target: nn.Module) -> None:
        self.rotation = Rotation.of(self.parts.config.model_config, self.parts.device)
        if self.rotation:
            self.rotation.give_own_layers(head, target)

    def _only_lends_experts(self, context: DraftContext) -> bool:
        """Whether this rank is idle, and runs the target only for the other ranks' sake."""
        is_idle = context.is_dummy and not context.is_profile
        has_peers = self.parts.config.parallel_config.data_parallel_size > 1
        return is_idle and has_peers and not self.parts.spec.needs.joins_collectives

    def _begin_sampling(self, context: DraftContext) -> None:
        """Gives the draft sampler, if there is one, the step's requests."""

    def _agree(self, drafts: Tensor, req_indices: Tensor) -> None:
        """Makes the ranks' drafts the same, if they may differ."""


class OwnProposer(Proposer):
    """For a drafter of Volley's own, which also has its own graphs."""

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        self.drafter.plan_graphs(cudagraph_mode)

    def capture(self) -> None:
        self.drafter.capture()

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        self.drafter.add_request(req_index)


class TextProposer(OwnProposer):
    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        super().__init__(vllm_config, device, req_states)
        shape = vllm_config.scheduler_config.max_num_seqs, vllm_config.num_speculative_tokens
        self.draft_tokens = torch.zeros(shape, dtype=torch.int64, device=device)
        self.drafter = Copying(self.parts)


class ModelProposer(OwnProposer, DraftModel):
    """vLLM loads a model, and gives it a KV cache, only for a subclass of its own speculators."""

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        vllms: Any = super(Proposer, self)  # The bases after `Proposer`.
        vllms.__init__(vllm_config, device)
        super().__init__(vllm_config, device, req_states)
        assert self.parts.spec.format
        self.format = self.parts.spec.format
        weights.check(self.format, vllm_config)
        self.sampler = DraftSampler(self.parts.spec.options.acceptance, vllm_config, device)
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
        found = self.parts.spec
        if found.needs.target_features:
            self._follow_rotation(self.model, target_model)
        drafter = Trimmed if found.trims else MODEL_DRAFTERS[found.drafter]
        if found.has_own_positions:
            drafter = Retokenized
        self.drafter = drafter(self.parts._replace(model=self, sampler=self.sampler))

    @property
    def attn_vllm_config(self) -> VllmConfig:
        """Attention backends size their graphs' buffers for the target. A drafter has more."""
        config = copy.copy(super().attn_vllm_config)
        # With a kv_cache_dtype of its own, that has a copy from before the cache's layout was set.
        config.cache_config = DraftModelSpeculator.attn_vllm_config.fget(self).cache_config
        if config.compilation_config.cudagraph_mode:
            compilation = config.compilation_config = copy.copy(config.compilation_config)
            compilation.max_cudagraph_capture_size = max(
                compilation.max_cudagraph_capture_size, graph_sizes.max_draft_tokens(config)
            )
            # FlashInfer also stops at this many requests of the target's length.
            config.scheduler_config = copy.copy(config.scheduler_config)
            config.scheduler_config.max_num_seqs *= 2
        return config

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        self.sampler.expect_new_request()
        super().add_request(req_index, new_req_data)

    def set_attn(
        self, model_state: Any, kv_cache_config: KVCacheConfig, *args: Any, **kwargs: Any
    ) -> None:
        super().set_attn(model_state, kv_cache_config, *args, **kwargs)
        startup.announce_limits(self.vllm_config, kv_cache_config, self.draft_attn_layer_names)

    def _begin_sampling(self, context: DraftContext) -> None:
        if context.is_dummy:
            self.sampler.clear()
        else:
            self.sampler.begin(context.batch.idx_mapping_np, context.temperature, context.seeds)

    def _agree(self, drafts: Tensor, req_indices: Tensor) -> None:
        """Copies of a drafter may round differently, and the target's shards need one input."""
        if not is_replicated(self.speculative_config):
            return
        get_tp_group().broadcast(drafts)
        if (cache := self.draft_logits) is not None:
            cache.values[req_indices] = get_tp_group().broadcast(cache.values[req_indices])
