"""The draft step, in the worker.

The first pass feeds the drafter the tokens that the target just kept, then the newest token, then
masks. A parallel drafter is done after it. A sequential one goes on, a token a pass.

Whatever a pass writes to the KV cache beyond the kept tokens is scratch. The next step's first
pass starts there and overwrites it, before it can be read as context or found by a prefix hit.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.states import RequestState

from .. import runtime
from . import ranks, repeats, startup, traits, weights
from .passes import DraftPass, PassRunner
from .plan import Plan
from .stopping import EarlyStop


class Proposer(PassRunner):
    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        super().__init__(vllm_config, device)
        runtime.start_worker()  # Only Volley's own device layers have done so by now.
        weights.check(self.drafter, vllm_config)
        device_traits = traits.of_platform()
        self.reads_rejections = device_traits.is_synchronous
        self.needs_exact_lengths = device_traits.needs_host_lengths
        self.requests, self.plan = req_states, Plan()
        # Under the other rules, what is drafted decides the text.
        is_exact = self.options.acceptance == "exact"
        self.copies_repeats = self.options.copy_repeats and self.drafter.parallel and is_exact
        # The shards of a split drafter could disagree on when to stop.
        is_whole = self.pass_config.parallel_config.tensor_parallel_size == 1
        self.stops_early = is_exact and is_whole and self.options.adaptive
        self.stop: EarlyStop | None = None
        if not device_traits.has_volley_engine:  # Ours announce themselves.
            startup.announce(vllm_config, type(current_platform).__name__, "reference kernels")

    def load_draft_model(
        self, target_model: nn.Module, target_attn_layer_names: set[str]
    ) -> nn.Module:
        self._draft_vllm_config = self.speculative_config.apply_draft_overrides(self.vllm_config)
        with ranks.own_group(self.speculative_config):
            head = self.drafter.load_head(self.vllm_config, target_model)
            return head or super().load_draft_model(target_model, target_attn_layer_names)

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
        if dummy_run and not is_profile and self.dp_size > 1:
            return all_drafts  # An idle rank, which runs only so that others can use its experts.
        if self.plan.rests:
            return all_drafts
        if self.plan.unread:
            self._catch_up(batch)
        if num_speculative_tokens and self.drafter.parallel and self.graphs.needs_capture():
            num_speculative_tokens = None  # Its graphs draft all K, and spare rows cost little.
        drafts = all_drafts[:, :num_speculative_tokens]
        self._copy_request_inputs(batch.num_reqs, states, temperature, seeds, dummy_run)
        newest = torch.where(
            num_sampled > 0, last_sampled[states, 0], next_prefill_tokens[0, states]
        )
        inputs = self._first_pass(batch, newest, num_rejected, drafts.shape[1])
        features = self.drafter.features(self.model, aux_hidden_states or [last_hidden_states])

        if not self.drafter.attends:
            self._draft_from_state(drafts, batch, inputs, last_hidden_states)
        elif dummy_run and skip_attn_for_dummy_run:  # The host is measuring memory: no cache yet.
            self.run_model(len(batch.input_ids), None, None)
            hidden = last_hidden_states.new_zeros(all_drafts.numel(), self.hidden_size)
            self.sample(self.model.compute_logits(hidden), torch.zeros_like(all_drafts), 0)
        elif drafts.numel() or not self._all_past_context(inputs):
            self.stop = None if dummy_run else self._early_stop(batch, drafts.shape[1])
            self._draft_with_cache(drafts, inputs, features)
        if self.copies_repeats and drafts.shape[1] > 1 and not dummy_run:
            repeats.follow(drafts, self._recent_text(states, int(inputs.max_seq_lens.max()) + 1))
        if drafts.numel() and ranks.is_replicated(self.speculative_config):
            self._follow_first_rank(all_drafts, states)
        return all_drafts

    def sample(self, logits: Tensor, positions: Tensor, first: Tensor | int) -> Tensor:
        if self.stop:
            self.stop.weigh(logits)
        return super().sample(logits, positions, first)

    def _early_stop(self, batch: InputBatch, num_drafts: int) -> EarlyStop | None:
        """A batch is seldom unsure all at once, and sampled drafts succeed even when unlikely."""
        may_stop = self.stops_early and self.reads_rejections and num_drafts > self.drafts_a_pass
        if not may_stop or batch.num_reqs > 1 or self.temperature[state := batch.idx_mapping_np[0]]:
            return None
        text = self.requests.all_token_ids.gpu[state, : int(self.requests.total_len.gpu[state])]
        return EarlyStop(text[-repeats.WINDOW :] if self.options.copy_repeats else None)

    def _recent_text(self, states: Tensor, longest: int) -> Tensor:
        back = torch.arange(-min(longest, repeats.WINDOW), 0, device=self.device)
        positions = self.requests.total_len.gpu[states][:, None] + back
        tokens = self.requests.all_token_ids.gpu[states[:, None], positions.clamp(min=0)]
        return tokens.masked_fill(positions < 0, -1)

    def _follow_first_rank(self, drafts: Tensor, states: Tensor) -> None:
        """Copies of a drafter may round differently, and the target's shards need one input."""
        get_tp_group().broadcast(drafts)
        if (kept := self.sampler.kept) is not None:
            kept.values[states] = get_tp_group().broadcast(kept.values[states])

    def _all_past_context(self, inputs: DraftPass) -> bool:
        """These will never take drafts again, so even their cache need not be kept up."""
        starts = inputs.max_seq_lens - inputs.num_rows
        return self.context_len is not None and starts.min() >= self.context_len

    def _catch_up(self, batch: InputBatch) -> None:
        """Reads the text that went by while it rested, as much a pass as the buffers hold.

        A pass has a row for every request. One with nothing left to read gets its first row of
        this step, which the first pass then overwrites.
        """
        num_reqs, unread = batch.num_reqs, dict(self.plan.unread)
        ends = batch.seq_lens_cpu_upper_bound.numpy()[:num_reqs]
        ends = ends - np.diff(batch.query_start_loc_np[: num_reqs + 1])
        left = np.array([unread.get(name, 0) for name in batch.req_ids])
        while left.any():
            before = left.cumsum() - left
            taken = np.clip(self.max_num_tokens - num_reqs - before, 1, None).clip(max=left)
            rows, firsts = np.maximum(taken, 1), ends - left
            starts = rows.cumsum() - rows
            places = np.repeat([batch.idx_mapping_np, firsts - starts], rows, axis=1)
            places[1] += np.arange(rows.sum())
            states, positions = async_tensor_h2d(places, self.device, torch.int64)
            counts = async_tensor_h2d(np.stack([rows, starts]), self.device, torch.int32)
            inputs = DraftPass(
                num_rows=rows,
                max_seq_lens=(firsts + rows).astype(np.int32),
                first_positions=positions[counts[1]],
                num_kept=counts[0],
                next_tokens=torch.zeros_like(self.pass_tokens[:num_reqs]),
                source_ids=self.requests.all_token_ids.gpu[states, positions],
                source_starts=counts[1],
            )
            self.run_pass(inputs, None, 0, 0)
            left -= taken

    def _draft_with_cache(self, drafts: Tensor, inputs: DraftPass, features: Tensor | None) -> None:
        count = min(self.drafts_a_pass, drafts.shape[1])
        drafts[:, :count] = self.run_pass(inputs, features, 0, count)
        if self.needs_exact_lengths and count < drafts.shape[1]:
            spare = inputs.num_rows - 1 - inputs.num_kept.numpy(force=True)
            inputs = inputs._replace(max_seq_lens=inputs.max_seq_lens - spare.clip(min=0))
        for done in range(count, drafts.shape[1]):
            if self.stop and self.stop.completes(drafts, done):
                break
            inputs = self._next_pass(inputs)
            drafts[:, done : done + 1] = self.run_pass(inputs, features, done, 1)

    def _draft_from_state(
        self, drafts: Tensor, batch: InputBatch, inputs: DraftPass, hidden: Tensor
    ) -> None:
        state = hidden[batch.query_start_loc[: batch.num_reqs] + inputs.num_kept - 1]
        tokens, positions = inputs.next_tokens, (inputs.first_positions + inputs.num_kept)[:, None]
        for stage in range(drafts.shape[1]):
            logits, state = self.model(self.embeddable(tokens), state, stage)
            tokens = drafts[:, stage] = self.sample(logits, positions + stage, stage)[:, 0]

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
            source_ids=batch.input_ids,
            source_starts=starts[:-1],
        )

    def _next_pass(self, last: DraftPass) -> DraftPass:
        """At the end of the context it stays in place: the scheduler drops those drafts."""
        num_reqs = len(last.num_rows)
        positions = self.expanded_positions[self.sample_indices[:num_reqs]]
        return last._replace(
            num_rows=np.ones_like(last.num_rows),
            max_seq_lens=np.minimum(last.max_seq_lens + 1, self.max_model_len),
            first_positions=(positions + 1).clamp(max=self.max_model_len - 1),
            num_kept=torch.zeros_like(last.num_kept),
            next_tokens=self.pass_tokens[:num_reqs],
        )
