"""Gives vLLM's speculator for a draft head what it lacks: the plan, and Volley's draft sampling.

vLLM has a class for each variant, and models may bring their own. So `HeadProposer` is mixed into
whichever one the config names.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import (
    SpeculatorBatchDescriptor,
    SpeculatorCudaGraphManager,
)
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu.states import RequestState

from ..config import graph_sizes, spec
from . import startup, weights
from .drafters.head import VllmHead
from .proposer import Proposer
from .sampling import DraftSampler


def build(config: VllmConfig, device: torch.device, req_states: RequestState) -> Proposer:
    base = resolve_obj_by_qualname(config.speculative_config.speculator_config.speculator_class)
    return extend(base)(config, device, req_states)


def extend(speculator: type) -> type["HeadProposer"]:
    return type(speculator.__name__, (HeadProposer, speculator), {})


class CandidateWalk:
    """In place of the `CandidateSampler` of DFlash 2, which has noise of its own."""

    def __init__(self, head: "HeadProposer", scores: Tensor) -> None:
        self.head, self.scores = head, scores

    def sample(
        self,
        candidates: Tensor,
        scores: Tensor,
        num_reqs: int,
        sample_pos: Tensor,
        idx_mapping: Tensor,
        *_: Any,
    ) -> None:
        """scores: [requests, drafts, the candidate before, candidates]."""
        positions, req_indices = (
            it[: candidates.shape[:2].numel()].view(num_reqs, -1)
            for it in (sample_pos, idx_mapping)
        )
        requests = torch.arange(num_reqs, device=scores.device)
        chosen = torch.zeros_like(requests)
        for step, tokens in enumerate(candidates.unbind(1)):
            self.scores[:num_reqs, step] = own = scores[requests, step, chosen]
            logits = self.head._over_the_vocabulary(own, tokens)
            drafts = self.head._sample(logits, req_indices[:, step], positions[:, step] - 1, step)
            self.head.draft_tokens[:num_reqs, step] = drafts
            chosen = (tokens == drafts[:, None]).int().argmax(1)


class HeadProposer(Proposer, DraftModelSpeculator):
    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        if vllm_config.watermark_config is not None:
            raise ValueError("The volley method does not support watermarks. Drop their config.")
        weights.check_mtp(vllm_config)
        # What follows `Proposer` among the bases is vLLM's class for this head.
        vllms: Any = super(Proposer, self)
        vllms.__init__(vllm_config, device)
        super().__init__(vllm_config, device, req_states)
        self.drafter = VllmHead(self.parts, vllms.propose)
        self.sampler = DraftSampler(self.parts.spec.options.acceptance, vllm_config, device)
        self.draft_logits, self.use_draft_logits = self.sampler.draft_logits, False
        # This step's lengths, once they have been read from the device.
        self.host_lengths: Tensor | None = None
        if hasattr(self, "candidate_sampler"):
            self.candidate_sampler: Any = CandidateWalk(self, self.candidate_sampler.scores)

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        # An MTP head was rotated with its target. A platform's own speculators see to theirs.
        if self.method != "mtp" and not self.parts.traits.has_own_heads:
            self._follow_rotation(self.model, target_model)
        # A prompt may hold ids that only the target's padding has. A split table ignores them.
        table = getattr(getattr(self.model, "model", None), "embed_tokens", None)
        if table is not None and table.tp_size == 1:
            missing = self.sampler.vocab_size - len(table.weight)
            if missing > 0:
                table.weight.data = F.pad(table.weight.data, (0, 0, 0, missing))

    def set_attn(self, model_state: Any, kv_cache_config: Any, *args: Any, **kwargs: Any) -> None:
        super().set_attn(model_state, kv_cache_config, *args, **kwargs)
        startup.announce_limits(self.vllm_config, kv_cache_config, self.draft_attn_layer_names)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        """A graph that joins a head's later passes would make all of them, whatever K is."""
        super().init_cudagraph_manager(cudagraph_mode)
        graphs, k_values = (
            getattr(self, "decode_cudagraph_manager", None),
            spec.k_values(self.vllm_config),
        )
        is_split = len(k_values) > 1 and not self.parts.traits.has_own_heads
        if not (graphs and self.supports_decode_metadata_update and is_split):
            return
        most = min(self.max_num_reqs, graph_sizes.MOST_REQUESTS)
        self.decode_cudagraph_manager = graphs = SpeculatorCudaGraphManager(
            self.vllm_config,
            self.device,
            graphs.cudagraph_mode,
            {1: most},
            decode_request_sizes=graph_sizes.request_counts(most),
        )
        for shapes in graphs._capture_descs.values():
            shapes[:] = [
                SpeculatorBatchDescriptor(**vars(shape), num_speculative_tokens=k)
                for shape in shapes
                for k in reversed(k_values)
                if k > 1
            ]

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        self.sampler.expect_new_request()

    def propose(self, *args: Any, **kwargs: Any) -> Tensor:
        self.host_lengths = None
        return super().propose(*args, **kwargs)

    def prepare_propose(
        self, input_batch: Any, num_sampled: Tensor, num_rejected: Tensor, sampler: Any
    ) -> None:
        super().prepare_propose(input_batch, num_sampled, num_rejected, sampler)
        states = sampler.sampling_states
        self.sampler.take_settings(states.temperature.gpu, states.seeds.gpu)

    def _build_attn_metadata(
        self,
        num_reqs: int,
        batch_desc: Any,
        query_start_loc_np: Any,
        seq_lens_cpu_upper_bound: Tensor,
        step: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """vLLM adds `step` to the lengths that it is given."""
        if self.parts.traits.needs_host_lengths and not self.parts.traits.has_own_heads:
            if self.host_lengths is None:  # The step's one wait for the device.
                self.host_lengths = self.input_buffers.seq_lens[:num_reqs].cpu() - step
            seq_lens_cpu_upper_bound = self.host_lengths
        batch = num_reqs, batch_desc, query_start_loc_np, seq_lens_cpu_upper_bound
        return super()._build_attn_metadata(*batch, step, *args, **kwargs)

    def _sample(self, logits: Tensor, req_indices: Tensor, positions: Tensor, step: Any) -> Tensor:
        """A draft for each row. step: its number in the draft, for all rows or for each."""
        first = step.view(-1, 1) if isinstance(step, Tensor) else step
        return self.sampler.sample(logits, positions[:, None], first, req_indices)[:, 0]

    def sample_draft(
        self,
        hidden_states: Tensor,
        sample_src_positions: Tensor,
        idx_mapping: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        draft_step: Tensor,
        draft_logits: Any,
        spec_step_idx: int = 0,
        num_steps: int = 1,
    ) -> Tensor:
        logits = self.compute_draft_logits(hidden_states, spec_step_idx)
        self._maybe_predict_acceptance(logits, idx_mapping, draft_step)
        return self._sample(logits, idx_mapping, sample_src_positions, draft_step)

    def _sample_logits(
        self, logits: Tensor, idx_map: Tensor, sample_pos: Tensor, step: int, bias: Any = None
    ) -> Tensor:
        """DSpark's, in its own vocabulary. Here and below, `sample_pos` is the draft's own."""
        logits = logits if bias is None else logits + bias
        self._maybe_predict_acceptance(logits, idx_map, self._step_cols[step])
        if (offsets := self.model.draft_id_to_target_id) is not None:
            tokens = offsets + torch.arange(len(offsets), device=offsets.device)
            logits = self._over_the_vocabulary(logits, tokens.expand_as(logits))
        return self._sample(logits, idx_map, sample_pos - 1, step)

    def _over_the_vocabulary(self, logits: Tensor, tokens: Tensor) -> Tensor:
        size = len(logits), max(self.vocab_size, self.sampler.vocab_size)
        return logits.new_full(size, -torch.inf).scatter_(1, tokens.long(), logits)
