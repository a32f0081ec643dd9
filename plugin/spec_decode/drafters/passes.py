"""Runs one pass of a model that has a KV cache: a layout, an attention update, and the model.

From the model's inputs to its drafts, a pass touches only buffers that never move. Where every
request has the same number of rows, as in decoding, that part is one graph replay.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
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

from ... import ops
from ...runtime import logger
from .. import ranks, spec
from .base import Parts, embeddable
from .rows import Rows

# From the rows' tokens and features to the model's arguments, other than its positions.
ModelInputs = Callable[[Tensor, Tensor | None], dict[str, Any]]


class Layout(NamedTuple):
    """A pass whose inputs have been written to the buffers."""

    rows: Rows
    # [requests + 1]: where each request's rows start.
    starts: np.ndarray
    shape: BatchExecutionDescriptor
    # The drafts to sample for each request.
    num_drafts: int
    # [rows]: each row's position, and the row of the source that it copies, or -1.
    positions: Tensor
    source_rows: Tensor


class Passes:
    def __init__(self, parts: Parts, model_inputs: ModelInputs) -> None:
        assert parts.sampler
        assert parts.spec.format
        self.vllm: StandaloneARSpeculator = parts.speculator
        self.sampler, self.needs, self.model_inputs = parts.sampler, parts.spec.needs, model_inputs
        self.mask_token_id = parts.spec.format.mask_token_id
        settings = self.vllm.speculative_config
        self.context_len = settings.speculator_config.draft_context_len
        # Under the target's parallel config, a pass would wait for every data-parallel rank.
        self.config = copy.copy(self.vllm.vllm_config)
        self.config.parallel_config = settings.draft_parallel_config
        self.drafts_a_pass = self.vllm.num_speculative_steps if self.needs.parallel else 1

        self.input_ids, self.positions = self.vllm.expanded_input_ids, self.vllm.expanded_positions
        self.sample_indices = self.positions.new_zeros(self.vllm.max_num_reqs * self.drafts_a_pass)
        self.tokens = torch.zeros_like(self.sample_indices)
        self.first_draft = self.positions.new_zeros(())
        self.features = None
        if self.needs.target_features:
            shape = len(self.positions), self.vllm.hidden_size
            self.features = self.positions.new_zeros(shape, dtype=self.vllm.dtype)

    def block_sizes(self) -> dict[int, int]:
        """The block size of each KV cache group that holds draft layers, by the group's id.

        It is the cache's block, as slots need. A kernel may see that split into smaller ones.
        """
        return {
            group.kv_cache_group_id: group.kv_cache_spec.block_size
            for groups in self.vllm.attn_groups
            for group in groups
        }

    def plan_graphs(self, mode: CUDAGraphMode) -> None:
        wanted, support = mode.decode_mode() == CUDAGraphMode.FULL, self.vllm.attn_cg_support
        if wanted and support.min_cg_support.value < AttentionCGSupport.UNIFORM_BATCH.value:
            wanted = False
            logger.warning(
                "Draft passes run outside graphs, because %s cannot be captured. Set another "
                '"attention_backend" in the speculative config.',
                support.min_cg_attn_backend,
            )
        config, ceiling = self.vllm.vllm_config, self.vllm.num_speculative_steps
        rows = [1 + k + self.needs.extra_rows(ceiling) for k in spec.widths(config)]
        if self.drafts_a_pass < ceiling:
            rows.append(1)
        self.graphs = CudaGraphManager(
            config,
            self.vllm.device,
            CUDAGraphMode.FULL_DECODE_ONLY if wanted else CUDAGraphMode.NONE,
            dict.fromkeys(rows, self.vllm.max_num_reqs),
        )

    def capture(self) -> None:
        def dummy_pass(shape: BatchExecutionDescriptor) -> Callable[[CUDAGraphMode], Any]:
            self.sample_indices.zero_()
            self.sampler.req_indices.fill_(-1)
            attention = prepare_inputs_to_capture(
                shape.num_reqs,
                shape.num_tokens,
                self.vllm.model_state,
                self.vllm.input_buffers,
                self.vllm.block_tables,
                self.vllm.attn_groups,
                self.vllm.kv_cache_config,
                full_cudagraph=True,
                max_query_len=shape.uniform_token_count,
                slot_mappings_buffer=self.vllm.expanded_slot_mappings,
            )
            return lambda _: self._draft(shape, self.drafts_a_pass, *attention)

        if self.graphs.needs_capture():
            self.graphs.capture(dummy_pass, "Capturing Volley's draft passes")

    def profile(self, num_rows: int, num_reqs: int) -> None:
        hidden = self._run_model(num_rows, None, None)
        positions = self.positions.new_zeros(num_reqs, self.vllm.num_speculative_steps)
        logits = self.vllm.model.compute_logits(hidden[positions.flatten()])
        self.sampler.sample(logits, positions, 0)

    def lay_out(self, rows: Rows, count: int) -> Layout:
        """Prepares a pass that samples `count` drafts a request. With 0 it only writes KV."""
        starts = np.append(0, rows.num_rows.cumsum()).astype(np.int32)
        num_reqs, num_rows = len(rows.num_rows), int(starts[-1])
        shape = BatchExecutionDescriptor(CUDAGraphMode.NONE, num_rows, num_reqs)
        if count == self.drafts_a_pass and np.ptp(rows.num_rows) == 0:
            shape = self.graphs.dispatch(num_reqs, num_rows, num_rows // num_reqs, 0)

        buffers, slots = self.vllm.input_buffers, self.vllm.expanded_slot_mappings
        padded = np.pad(starts, (0, shape.num_reqs - num_reqs), mode="edge")
        async_tensor_h2d(padded, out=buffers.query_start_loc[: len(padded)])
        positions, source_rows = self.positions[:num_rows], self.input_ids.new_empty(num_rows)
        for group_id, block_size in self.block_sizes().items():
            ops.lay_out_draft(
                self.input_ids[:num_rows],
                positions,
                source_rows,
                slots[group_id, :num_rows],
                buffers.seq_lens[:num_reqs],
                self.sample_indices[: num_reqs * count].view(num_reqs, count),
                buffers.query_start_loc[: num_reqs + 1],
                rows.first_positions,
                rows.source_ids,
                rows.source_starts,
                rows.num_kept,
                rows.next_tokens,
                self.mask_token_id,
                int(self.needs.reads_ahead),
                self.vllm.block_tables.input_block_tables[group_id],
                block_size,
            )
        if shape.num_reqs > num_reqs:  # The graph's spare requests must not touch the cache.
            slots[:, num_rows : shape.num_tokens] = PAD_SLOT_ID
            buffers.seq_lens[num_reqs : shape.num_reqs] = 0
            self.sample_indices[num_reqs * count :] = 0
        return Layout(rows, starts, shape, count, positions, source_rows)

    def run(
        self, layout: Layout, first: int = 0, features: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns [requests, count] drafts from number `first` on, valid until the next pass.

        Their logits come too, unless a graph made them. features: one for each row.
        """
        shape, num_reqs, count = layout.shape, len(layout.starts) - 1, layout.num_drafts
        if features is not None and self.features is not None:
            self.features[: len(features)] = features
        self.first_draft.fill_(first)
        slots = self.vllm.expanded_slot_mappings[:, : shape.num_tokens]
        seq_lens = torch.from_numpy(layout.rows.max_seq_lens)
        # Before a replay too, since this refreshes the attention backend's own buffers.
        metadata = self.vllm._build_attn_metadata(
            num_reqs, shape, layout.starts, seq_lens, 0, slot_mappings=slots
        )
        logits = None
        if shape.cg_mode == CUDAGraphMode.FULL:
            self.graphs.run_fullgraph(shape)
        else:
            by_layer = build_slot_mappings_by_layer(slots, self.vllm.kv_cache_config)
            logits = self._draft(shape, count, metadata, by_layer)
        return self.tokens[: num_reqs * count].view(num_reqs, count), logits

    def sampled_positions(self, num_reqs: int) -> Tensor:
        """The position of each row that the last pass of a sequential drafter drafted from."""
        return self.positions[self.sample_indices[:num_reqs]]

    def _draft(
        self, shape: BatchExecutionDescriptor, count: int, metadata: Any, slots_by_layer: Any
    ) -> Tensor | None:
        """The part that a graph holds."""
        hidden = self._run_model(shape.num_tokens, metadata, slots_by_layer)
        if not count:
            return None
        rows = self.sample_indices[: shape.num_reqs * count]
        # Counted on from the first, since a row that is repeated must not repeat its noise.
        depths = torch.arange(count, device=rows.device) + int(self.needs.reads_ahead)
        positions = self.positions[rows[::count], None] + depths
        logits = self.vllm.model.compute_logits(hidden[rows])
        self.tokens[: len(rows)] = self.sampler.sample(
            logits, positions, self.first_draft
        ).flatten()
        return logits

    def _run_model(self, num_rows: int, metadata: Any, slots_by_layer: Any) -> Tensor:
        tokens = embeddable(
            self.input_ids[:num_rows], self.vllm.vocab_size, self.sampler.vocab_size
        )
        features = None if self.features is None else self.features[:num_rows]
        positions = self.positions[:num_rows]
        if self.context_len is not None:
            positions = positions.clamp(max=self.context_len - 1)
        with (
            ranks.own_group(self.vllm.speculative_config),
            set_forward_context(
                metadata, self.config, num_tokens=num_rows, slot_mapping=slots_by_layer
            ),
        ):
            output = self.vllm.model(positions=positions, **self.model_inputs(tokens, features))
        return output[0] if isinstance(output, tuple) else output
