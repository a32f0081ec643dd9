"""One pass of a drafter that has attention: a layout, an attention update, and the model.

From the model's inputs to its drafts, a pass touches only buffers that never move. Where every
request has the same number of rows, as in decoding, that part is one graph replay.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import set_forward_context
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.cudagraph_utils import (
    BatchExecutionDescriptor,
    CudaGraphManager,
    prepare_inputs_to_capture,
)
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator

from .. import ops
from ..runtime import logger
from . import formats, plan, ranks
from .options import Options
from .sampling import DraftSampler


class DraftPass(NamedTuple):
    """What one pass is fed. Each field has an entry a request; see `ops.lay_out_draft`."""

    # These two are on the host, so that sizing the pass needs no wait for the device.
    num_rows: np.ndarray
    max_seq_lens: np.ndarray
    first_positions: Tensor
    num_kept: Tensor
    next_tokens: Tensor
    source_ids: Tensor
    source_starts: Tensor


class PassRunner(StandaloneARSpeculator):
    """Takes loading and most buffers from the host's draft-model speculator."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.drafter = formats.recognise(self.draft_model_config.hf_config)
        self.options = Options.of(self.speculative_config)
        self.context_len = self.speculative_config.speculator_config.draft_context_len
        # Under the target's parallel config, a pass would wait for every data-parallel rank.
        self.pass_config = copy.copy(vllm_config)
        self.pass_config.parallel_config = self.speculative_config.draft_parallel_config
        self.sampler = DraftSampler(self.options.acceptance, vllm_config, device)
        self.draft_logits = self.sampler.kept
        self.drafts_a_pass = self.num_speculative_steps if self.drafter.parallel else 1

        count = self.max_num_reqs * self.drafts_a_pass
        self.sample_indices = self.expanded_positions.new_zeros(count)
        self.pass_tokens = torch.zeros_like(self.sample_indices)
        self.first_draft = self.sample_indices.new_zeros(())
        self.features = None
        if self.drafter.shift:
            shape = len(self.expanded_positions), self.hidden_size
            self.features = torch.zeros(shape, dtype=self.dtype, device=device)

    def block_sizes(self) -> dict[int, int]:
        """The block size of each KV cache group that holds draft layers, by the group's id.

        It is the cache's block, as slots need. A kernel may see that split into smaller ones.
        """
        return {
            group.kv_cache_group_id: group.kv_cache_spec.block_size
            for groups in self.attn_groups
            for group in groups
        }

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        wanted = self.drafter.attends and cudagraph_mode.decode_mode() == CUDAGraphMode.FULL
        support = self.attn_cg_support
        if wanted and support.min_cg_support.value < AttentionCGSupport.UNIFORM_BATCH.value:
            wanted = False
            logger.warning(
                "Draft passes run outside graphs, because %s cannot be captured. Set another "
                '"attention_backend" in the speculative config.',
                support.min_cg_attn_backend,
            )
        num_drafts = self.num_speculative_steps
        extra = self.drafter.extra_rows(num_drafts)
        rows = [1 + k + extra for k in plan.lengths(self.vllm_config)]
        if self.drafts_a_pass < num_drafts:
            rows.append(1)
        self.graphs = CudaGraphManager(
            self.vllm_config,
            self.device,
            CUDAGraphMode.FULL_DECODE_ONLY if wanted else CUDAGraphMode.NONE,
            dict.fromkeys(rows, self.max_num_reqs),
        )

    def capture(self) -> None:
        def dummy_pass(shape: BatchExecutionDescriptor) -> Callable[[CUDAGraphMode], None]:
            self.sample_indices.zero_()
            self.idx_mapping.fill_(-1)
            attention = prepare_inputs_to_capture(
                shape.num_reqs,
                shape.num_tokens,
                self.model_state,
                self.input_buffers,
                self.block_tables,
                self.attn_groups,
                self.kv_cache_config,
                full_cudagraph=True,
                max_query_len=shape.uniform_token_count,
                slot_mappings_buffer=self.expanded_slot_mappings,
            )
            return lambda _: self._draft(shape, self.drafts_a_pass, *attention)

        if self.graphs.needs_capture():
            self.graphs.capture(dummy_pass, "Capturing Volley's draft passes")

    def run_pass(
        self, inputs: DraftPass, features: Tensor | None, first: int, count: int
    ) -> Tensor:
        """Returns `count` drafts for each request, from draft number `first` on."""
        starts = np.append(0, inputs.num_rows.cumsum()).astype(np.int32)
        num_reqs, num_rows = len(inputs.num_rows), int(starts[-1])
        shape = BatchExecutionDescriptor(CUDAGraphMode.NONE, num_rows, num_reqs)
        if count == self.drafts_a_pass and np.ptp(inputs.num_rows) == 0:
            shape = self.graphs.dispatch(num_reqs, num_rows, num_rows // num_reqs, 0)

        self._lay_out(inputs, features, starts, shape, count)
        self.first_draft.fill_(first)
        slots = self.expanded_slot_mappings[:, : shape.num_tokens]
        seq_lens = torch.from_numpy(inputs.max_seq_lens)
        # Before a replay too, since this refreshes the attention backend's own buffers.
        metadata = self._build_attn_metadata(
            num_reqs, shape, starts, seq_lens, 0, slot_mappings=slots
        )
        if shape.cg_mode == CUDAGraphMode.FULL:
            self.graphs.run_fullgraph(shape)
        else:
            by_layer = build_slot_mappings_by_layer(slots, self.kv_cache_config)
            self._draft(shape, count, metadata, by_layer)
        return self.pass_tokens[: num_reqs * count].view(num_reqs, count)

    def _lay_out(
        self,
        inputs: DraftPass,
        features: Tensor | None,
        starts: np.ndarray,
        shape: BatchExecutionDescriptor,
        count: int,
    ) -> None:
        num_reqs, num_rows, buffers = len(inputs.num_rows), int(starts[-1]), self.input_buffers
        padded = np.pad(starts, (0, shape.num_reqs - num_reqs), mode="edge")
        async_tensor_h2d(padded, out=buffers.query_start_loc[: len(padded)])
        source_rows = self.expanded_input_ids.new_empty(num_rows)
        for group_id, block_size in self.block_sizes().items():
            ops.lay_out_draft(
                self.expanded_input_ids[:num_rows],
                self.expanded_positions[:num_rows],
                source_rows,
                self.expanded_slot_mappings[group_id, :num_rows],
                buffers.seq_lens[:num_reqs],
                self.sample_indices[: num_reqs * count].view(num_reqs, count),
                buffers.query_start_loc[: num_reqs + 1],
                inputs.first_positions,
                inputs.source_ids,
                inputs.source_starts,
                inputs.num_kept,
                inputs.next_tokens,
                self.drafter.mask_token_id,
                self.drafter.shift,
                self.block_tables.input_block_tables[group_id],
                block_size,
            )
        if features is not None and self.features is not None:
            self.features[:num_rows] = features[source_rows]
        if shape.num_reqs > num_reqs:  # The graph's spare requests must not touch the cache.
            self.expanded_slot_mappings[:, num_rows : shape.num_tokens] = PAD_SLOT_ID
            buffers.seq_lens[num_reqs : shape.num_reqs] = 0
            self.sample_indices[num_reqs * count :] = 0

    def _draft(
        self, shape: BatchExecutionDescriptor, count: int, metadata: Any, slots_by_layer: Any
    ) -> None:
        """The part that a graph holds."""
        hidden = self.run_model(shape.num_tokens, metadata, slots_by_layer)
        if count:  # With no drafts wanted, the pass only keeps the cache in step.
            rows = self.sample_indices[: shape.num_reqs * count]
            # Counted on from the first, since a row that is repeated must not repeat its noise.
            depths = torch.arange(count, device=rows.device) + self.drafter.shift
            positions = self.expanded_positions[rows[::count], None] + depths
            tokens = self.sample(
                self.model.compute_logits(hidden[rows]), positions, self.first_draft
            )
            self.pass_tokens[: len(rows)] = tokens.flatten()

    def run_model(self, num_rows: int, metadata: Any, slots_by_layer: Any) -> Tensor:
        tokens, positions = self.expanded_input_ids[:num_rows], self.expanded_positions[:num_rows]
        extra = {} if self.features is None else {"hidden_states": self.features[:num_rows]}
        if self.context_len is not None:
            positions = positions.clamp(max=self.context_len - 1)
        with (
            ranks.own_group(self.speculative_config),
            set_forward_context(
                metadata, self.pass_config, num_tokens=num_rows, slot_mapping=slots_by_layer
            ),
        ):
            output = self.model(input_ids=self.embeddable(tokens), positions=positions, **extra)
        return output[0] if isinstance(output, tuple) else output

    def sample(self, logits: Tensor, positions: Tensor, first: Tensor | int) -> Tensor:
        states = self.idx_mapping[: len(positions)]
        return self.sampler(states, self.temperature, self.seeds, logits, positions, first)

    def embeddable(self, tokens: Tensor) -> Tensor:
        """Where the target's vocabulary is padded further, a prompt may hold ids past our own."""
        if self.vocab_size >= self.sampler.vocab_size:
            return tokens
        return tokens.clamp(max=self.vocab_size - 1)
