"""The draft step, in the worker.

The first pass feeds the drafter the tokens that the target just kept, then the newest token, then
masks. A parallel drafter is done after it. A sequential one goes on, a token a pass.

Whatever a pass writes to the KV cache beyond the kept tokens is scratch. The next step's first
pass starts there and overwrites it, before it can be read as context or found by a prefix hit.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import set_forward_context
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator

from .. import ops
from ..host import logger
from ..patch import ledger
from . import drafters, weights
from .options import Options
from .sampling import DraftSampler

# A `DraftSampler` with the step's requests bound.
Sample = Callable[[Tensor, Tensor, int], Tensor]


class DraftPass(NamedTuple):
    """What one pass is fed. Each field has an entry a request; see `ops.lay_out_draft`."""

    # These two are on the host, so that sizing the pass needs no wait for the device.
    num_rows: np.ndarray
    max_seq_lens: np.ndarray
    first_positions: Tensor
    num_kept: Tensor
    next_tokens: Tensor


class Proposer(StandaloneARSpeculator):
    """Takes loading and buffers from the host's draft-model speculator, and replaces its step."""

    # A backend sets this where reading a result costs less than running spare rows.
    reads_rejections = False

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        ledger.apply("other", worker=True)  # Another's platform has not applied these.
        self.drafter = drafters.recognise(self.draft_model_config.hf_config)
        self.options = Options.parse(self.speculative_config.speculator_options)
        self.target_vocab_size = vllm_config.model_config.get_vocab_size()
        self.context_len = self.speculative_config.speculator_config.draft_context_len
        self.sampler = DraftSampler(self.options.acceptance, vllm_config, device)
        self.draft_logits = self.sampler.kept
        weights.check(self.drafter, vllm_config)
        logger.info(
            "Volley drafts %d tokens a step: %s drafter, %s weights, %s acceptance.",
            self.num_speculative_steps,
            self.drafter.name,
            self.options.draft_weights,
            self.options.acceptance,
        )

    def load_draft_model(
        self, target_model: nn.Module, target_attn_layer_names: set[str]
    ) -> nn.Module:
        self._draft_vllm_config = self.speculative_config.apply_draft_overrides(self.vllm_config)
        head = self.drafter.load_head(self.vllm_config, target_model)
        return head or super().load_draft_model(target_model, target_attn_layer_names)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        """Draft passes run outside graphs."""

    def capture(self) -> None:
        """Draft passes run outside graphs."""

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        if self.draft_logits is not None:
            grammar = getattr(new_req_data.sampling_params, "structured_outputs", None)
            self.sampler.has_grammar[req_index].fill_(grammar is not None)

    def block_sizes(self) -> dict[int, int]:
        """The block size of each KV cache group that holds draft layers, by the group's id.

        It is the cache's block, as slots need. A kernel may see that split into smaller ones.
        """
        return {
            group.kv_cache_group_id: group.kv_cache_spec.block_size
            for groups in self.attn_groups
            for group in groups
        }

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
        """Returns [requests, K]. The host blanks the columns past `num_speculative_tokens`."""
        batch, states = input_batch, input_batch.idx_mapping
        all_drafts = self.draft_tokens[: batch.num_reqs]
        drafts = all_drafts[:, :num_speculative_tokens]
        sample = partial(self.sampler, states, temperature, seeds)
        newest = torch.where(
            num_sampled > 0, last_sampled[states, 0], next_prefill_tokens[0, states]
        )
        inputs = self._first_pass(batch, newest, num_rejected, drafts.shape[1])
        features = self.drafter.features(self.model, aux_hidden_states or [last_hidden_states])

        if not self.drafter.attends:
            self._draft_from_state(drafts, batch, inputs, last_hidden_states, sample)
        elif dummy_run and skip_attn_for_dummy_run:  # The host is measuring memory: no cache yet.
            rows = slice(len(batch.input_ids))
            features = None if features is None else features[rows]
            hidden = self._run(batch.input_ids, batch.positions, features, None, None)
            self.model.compute_logits(hidden[: drafts.numel()])
        elif not self._all_past_context(inputs):
            self._draft_with_cache(drafts, batch, inputs, features, sample)
        return all_drafts

    def _all_past_context(self, inputs: DraftPass) -> bool:
        """The scheduler takes no drafts for these, so even their cache need not be kept up."""
        starts = inputs.max_seq_lens - inputs.num_rows
        return self.context_len is not None and starts.min() >= self.context_len

    def _draft_with_cache(
        self,
        drafts: Tensor,
        batch: InputBatch,
        inputs: DraftPass,
        features: Tensor | None,
        sample: Sample,
    ) -> None:
        passes = drafts.split(drafts.shape[1] if self.drafter.parallel else 1, dim=1)
        for done, columns in enumerate(passes, start=1):
            hidden, positions = self._forward(batch, inputs, features, columns.shape[1])
            if columns.numel():  # With no drafts wanted, the pass only keeps the cache in step.
                logits = self.model.compute_logits(hidden.flatten(0, 1))
                columns.copy_(sample(logits, positions + self.drafter.shift, done - 1))
            if done < len(passes):
                inputs = self._next_pass(inputs, columns[:, -1], positions[:, -1])

    def _draft_from_state(
        self, drafts: Tensor, batch: InputBatch, inputs: DraftPass, hidden: Tensor, sample: Sample
    ) -> None:
        state = hidden[batch.query_start_loc[: batch.num_reqs] + inputs.num_kept - 1]
        tokens, positions = inputs.next_tokens, (inputs.first_positions + inputs.num_kept)[:, None]
        for stage in range(drafts.shape[1]):
            logits, state = self.model(self._embeddable(tokens), state, stage)
            tokens = drafts[:, stage] = sample(logits, positions + stage, stage)[:, 0]

    def _first_pass(
        self, batch: InputBatch, newest: Tensor, num_rejected: Tensor, num_drafts: int
    ) -> DraftPass:
        """Unless the host has read how many there are, rejected drafts stay on as spare masks."""
        starts = batch.query_start_loc[: batch.num_reqs + 1]
        dropped = num_rejected.numpy(force=True) if self.reads_rejections else 0
        seq_lens = batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs] - dropped
        extra = np.clip(self.max_model_len - seq_lens, 0, self.drafter.extra_rows(num_drafts))
        return DraftPass(
            num_rows=np.diff(batch.query_start_loc_np[: batch.num_reqs + 1]) - dropped + extra,
            max_seq_lens=seq_lens + extra,
            first_positions=batch.positions[starts[:-1]],
            num_kept=starts.diff() - num_rejected,
            next_tokens=newest,
        )

    def _next_pass(self, last: DraftPass, tokens: Tensor, positions: Tensor) -> DraftPass:
        """At the end of the context it stays in place: the scheduler drops those drafts."""
        return DraftPass(
            num_rows=np.ones_like(last.num_rows),
            max_seq_lens=np.minimum(last.max_seq_lens + 1, self.max_model_len),
            first_positions=(positions + 1).clamp(max=self.max_model_len - 1),
            num_kept=torch.zeros_like(last.num_kept),
            next_tokens=tokens,
        )

    def _forward(
        self, batch: InputBatch, inputs: DraftPass, features: Tensor | None, num_drafts: int
    ) -> tuple[Tensor, Tensor]:
        """One layout, one attention update and one pass of the model.

        Returns the hidden states and positions of the drafting rows, [requests, num_drafts, ...].
        """
        num_reqs = batch.num_reqs
        starts = np.append(0, inputs.num_rows.cumsum()).astype(np.int32)
        num_rows = int(starts[-1])
        query_start_loc = self.input_buffers.query_start_loc[: num_reqs + 1]
        async_tensor_h2d(starts, out=query_start_loc)
        input_ids = self.expanded_input_ids[:num_rows]
        positions = self.expanded_positions[:num_rows]
        slot_mappings = self.expanded_slot_mappings[:, :num_rows]
        source_rows = torch.empty_like(input_ids)
        sample_indices = positions.new_empty(num_reqs, num_drafts)
        for group_id, block_size in self.block_sizes().items():
            ops.lay_out_draft(
                input_ids,
                positions,
                source_rows,
                slot_mappings[group_id],
                self.input_buffers.seq_lens[:num_reqs],
                sample_indices,
                query_start_loc,
                inputs.first_positions,
                batch.input_ids,
                batch.query_start_loc[:num_reqs],
                inputs.num_kept,
                inputs.next_tokens,
                self.drafter.mask_token_id,
                self.drafter.shift,
                self.block_tables.input_block_tables[group_id],
                block_size,
            )
        attn_metadata = self._build_attn_metadata(
            num_reqs,
            BatchExecutionDescriptor(CUDAGraphMode.NONE, num_rows, num_reqs),
            starts,
            torch.from_numpy(inputs.max_seq_lens),
            step=0,
            slot_mappings=slot_mappings,
        )
        hidden = self._run(
            input_ids,
            positions,
            None if features is None else features[source_rows],
            attn_metadata,
            build_slot_mappings_by_layer(slot_mappings, self.kv_cache_config),
        )
        return hidden[sample_indices], positions[sample_indices]

    def _run(
        self,
        input_ids: Tensor,
        positions: Tensor,
        features: Tensor | None,
        attn_metadata: dict[str, Any] | None,
        slots_by_layer: dict[str, Tensor] | None,
    ) -> Tensor:
        extra = {} if features is None else {"hidden_states": features}
        if self.context_len is not None:
            positions = positions.clamp(max=self.context_len - 1)
        with set_forward_context(
            attn_metadata, self.vllm_config, num_tokens=len(input_ids), slot_mapping=slots_by_layer
        ):
            output = self.model(input_ids=self._embeddable(input_ids), positions=positions, **extra)
        return output[0] if isinstance(output, tuple) else output

    def _embeddable(self, tokens: Tensor) -> Tensor:
        """Where the target's vocabulary is padded further, a prompt may hold ids past our own."""
        if self.vocab_size >= self.target_vocab_size:
            return tokens
        return tokens.clamp(max=self.vocab_size - 1)
