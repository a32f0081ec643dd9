"""Runs one pass of a model that has a KV cache: a layout, an attention update, and the model.

A row is one token's place in a pass: a token of the text, a draft, a mask, or a graph's padding.

After the attention update, a pass touches only buffers that never move. Where every request has
the same number of rows, as in decoding, all of that is one graph replay.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import BatchDescriptor, set_forward_context
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.cudagraph_utils import prepare_inputs_to_capture

from .... import ops
from ....runtime import logger
from ...config import graph_sizes
from ...config.spec import DraftSpec
from .. import ranks
from ..sampling import DraftSampler
from .graphs import DraftGraphs, Shape
from .model import DraftModel
from .rows import Rows
from .translation import OtherTokens, SameTokens


class Pass(NamedTuple):
    """A pass whose rows have been written to the buffers."""

    shape: Shape
    attn_metadata: Any = None
    slots_by_layer: Any = None
    # [target tokens, size]: the target's hidden states side by side, if the drafter takes any.
    states: Tensor | None = None
    # A bound on the length of each request's text.
    max_seq_len: int = 0


class Owner(Protocol):
    """What the drafter decides about a pass."""

    # The size of the target's hidden states that it takes, side by side.
    states_size: int

    def run_pass(self, ready: Pass) -> None:
        """What a full graph holds. It fills `Passes.drafts`."""

    def model_inputs(self, tokens: Tensor) -> dict[str, Any]:
        """The model's arguments, other than its positions."""

    def state_metadata(self, starts: np.ndarray, seq_lens: np.ndarray) -> dict[str, Any]:
        """For any layers that are not in vLLM's KV cache, in the pass that has been laid out."""


class Passes:
    def __init__(
        self, model: DraftModel, spec: DraftSpec, sampler: DraftSampler, drafter: Owner
    ) -> None:
        assert spec.format
        self.vllm, self.sampler, self.needs, self.drafter = model, sampler, spec.needs, drafter
        settings = self.vllm.speculative_config
        self.context_len = settings.speculator_config.draft_context_len
        # Under the target's parallel config, a pass would wait for every data-parallel rank.
        self.config = copy.copy(self.vllm.vllm_config)
        self.config.parallel_config = settings.draft_parallel_config

        self.input_ids, self.positions = self.vllm.expanded_input_ids, self.vllm.expanded_positions
        mask, token_map = spec.format.mask_token_id, spec.format.token_map
        self.translation = SameTokens(mask, self.vllm.vocab_size)
        if token_map and not spec.has_own_positions:
            self.translation = OtherTokens(mask, token_map, self.input_ids)
        self.source_rows = torch.zeros_like(self.input_ids)
        self.clamped_positions = torch.zeros_like(self.positions)
        # [requests, K]: where a pass leaves its drafts, until the next one.
        self.drafts = self.vllm.draft_tokens
        self.sample_indices = self.positions.new_zeros(self.drafts.numel())
        self.states: Tensor | None = None

    @property
    def graphs(self) -> DraftGraphs:
        return self.vllm.prefill_cudagraph_manager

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
        config, support, full = self.vllm.vllm_config, self.vllm.attn_cg_support, {}
        if mode.decode_mode() != CUDAGraphMode.FULL:
            pass
        elif support.min_cg_support.value >= AttentionCGSupport.UNIFORM_BATCH.value:
            joins_passes = self.vllm.supports_decode_metadata_update
            full = graph_sizes.of_drafter(config, joins_passes=joins_passes)
        else:
            logger.warning(
                "Draft passes run outside full graphs, because %s cannot be captured. Set another "
                '"attention_backend" in the speculative config.',
                support.min_cg_attn_backend,
            )
        # There vLLM finds them, to free those that it captures only to measure their memory.
        self.vllm.prefill_cudagraph_manager = self.vllm.graphs_class(
            config, self.vllm.device, full, piecewise=mode.has_piecewise_cudagraphs()
        )
        if full and self.drafter.states_size:
            size = graph_sizes.max_draft_tokens(config), self.drafter.states_size
            self.states = self.positions.new_zeros(size, dtype=self.vllm.dtype)

    def capture(self) -> None:
        if self.graphs.use_breakable_cg:
            self.graphs.init_breakable_cg_runner(self.vllm.model)
        if self.graphs.needs_capture():
            self.sampler.clear()
            self.graphs.capture(self._dummy_pass, "Capturing Volley's draft passes")

    def _dummy_pass(self, graph: Any) -> Callable[[CUDAGraphMode], Any]:
        num_rows, is_full = graph.num_tokens, graph.cg_mode == CUDAGraphMode.FULL
        num_reqs = graph.num_reqs or min(num_rows, self.vllm.max_num_reqs)
        metadata, slots = prepare_inputs_to_capture(
            num_reqs,
            num_rows,
            self.vllm.model_state,
            self.vllm.input_buffers,
            self.vllm.block_tables,
            self.vllm.attn_groups,
            self.vllm.kv_cache_config,
            full_cudagraph=is_full,
            max_query_len=graph.uniform_token_count,
            slot_mappings_buffer=self.vllm.slots_for_attention(),
        )
        if metadata:  # No request has a state in it.
            starts = self.vllm.input_buffers.query_start_loc[: num_reqs + 1].numpy(force=True)
            metadata |= self.drafter.state_metadata(starts, starts[:0])
        if not is_full:
            return lambda mode: self._run_model(
                Pass(Shape(mode, num_rows, num_reqs), metadata, slots)
            )
        states = None if self.states is None else self.states[:num_rows]
        dummy = Pass(graph, metadata, slots, states, self.vllm.max_model_len)
        return lambda _: self.drafter.run_pass(dummy)

    def profile(self, num_reqs: int, count: int) -> None:
        hidden = self._run_model(Pass(Shape(CUDAGraphMode.NONE, self.vllm.max_num_tokens, None)))
        positions = self.positions.new_zeros(num_reqs, count)
        self.sampler.sample(self.logits(hidden[positions.flatten()]), positions, 0)

    def run(self, rows: Rows, count: int, states: Sequence[Tensor] = ()) -> None:
        """Makes `count` drafts a request."""
        shape = self.graphs.choose(rows.num_rows, count)
        starts = np.append(0, rows.num_rows.cumsum()).astype(np.int32)
        starts = np.pad(starts, (0, shape.num_reqs - len(rows.num_rows)), mode="edge")
        self._lay_out(rows, starts, shape)
        slots = self.vllm.slots_for_attention(shape.num_tokens)
        seq_lens = torch.from_numpy(rows.max_seq_lens)
        # Before a replay too, since this refreshes the attention backend's own buffers.
        metadata = self.vllm._build_attn_metadata(
            len(seq_lens), shape, starts, seq_lens, 0, slot_mappings=slots
        )
        metadata |= self.drafter.state_metadata(starts, rows.max_seq_lens)
        if shape.is_full_graph:
            if self.states is not None:
                torch.cat([*states], dim=-1, out=self.states[: len(states[0])])
            self.graphs.replay(shape, metadata)
            return
        by_layer = build_slot_mappings_by_layer(slots, self.vllm.kv_cache_config)
        joined = torch.cat([*states], dim=-1) if states else None
        self.drafter.run_pass(
            Pass(shape, metadata, by_layer, joined, int(rows.max_seq_lens.max()) + 1)
        )

    def run_from_host(self, first_positions: Sequence[int], tokens: Sequence[list[int]]) -> Tensor:
        """Feeds each request its tokens, if any, and returns the hidden states of all.

        It writes the buffers through NumPy, so they must be in the host's memory.
        """
        vllm, counts = self.vllm, np.array([len(it) for it in tokens])
        starts, requests = np.append(0, counts.cumsum()), np.arange(len(tokens)).repeat(counts)
        shape = Shape(CUDAGraphMode.NONE, len(requests), len(tokens))
        positions = np.arange(len(requests)) + (first_positions - starts[:-1])[requests]
        self.input_ids.numpy()[: len(requests)] = [token for own in tokens for token in own]
        self.positions.numpy()[: len(requests)] = positions
        vllm.input_buffers.query_start_loc.numpy()[: len(starts)] = starts
        seq_lens = vllm.input_buffers.seq_lens[: len(tokens)]
        seq_lens.numpy()[:] = first_positions + counts
        slots = vllm.expanded_slot_mappings[:, : len(requests)]
        for group_id, size in self.block_sizes().items():
            blocks = vllm.block_tables.input_block_tables[group_id].numpy()[
                requests, positions // size
            ]
            slots.numpy()[group_id] = blocks.astype(np.int64) * size + positions % size
        metadata = vllm._build_attn_metadata(
            len(tokens), shape, starts.astype(np.int32), seq_lens, 0, slot_mappings=slots
        )
        by_layer = build_slot_mappings_by_layer(slots, vllm.kv_cache_config)
        return self._run_model(Pass(shape, metadata, by_layer))

    def _lay_out(self, rows: Rows, starts: np.ndarray, shape: Shape) -> None:
        num_reqs, num_rows = len(rows.num_rows), int(starts[-1])
        count = shape.num_drafts if self.needs.parallel else min(shape.num_drafts, 1)
        buffers, slots = self.vllm.input_buffers, self.vllm.expanded_slot_mappings
        if num_rows < shape.num_tokens:  # A graph's spare rows must not touch the cache.
            slots[:, num_rows : shape.num_tokens].fill_(PAD_SLOT_ID)
        if num_reqs < shape.num_reqs:
            buffers.seq_lens[num_reqs : shape.num_reqs].zero_()
        async_tensor_h2d(starts, out=buffers.query_start_loc[: len(starts)])
        for group_id, block_size in self.block_sizes().items():
            ops.lay_out_draft(
                self.input_ids[:num_rows],
                self.positions[:num_rows],
                self.source_rows[:num_rows],
                slots[group_id, :num_rows],
                buffers.seq_lens[:num_reqs],
                self.sample_indices[: num_reqs * count].view(num_reqs, count),
                buffers.query_start_loc[: num_reqs + 1],
                rows.first_positions,
                rows.source_ids,
                rows.source_starts,
                rows.num_kept,
                rows.next_tokens,
                self.translation.mask,
                int(self.needs.reads_ahead),
                self.vllm.block_tables.input_block_tables[group_id],
                block_size,
            )

    def sampled_positions(self, num_reqs: int) -> Tensor:
        """The position of each row that the last pass of a sequential drafter drafted from."""
        return self.positions[self.sample_indices[:num_reqs]]

    # A full graph holds what follows, so none of it may depend on the host's view of a step.

    def sources(self, shape: Shape) -> Tensor:
        """[rows]: the target's row that each row copies, or -1 for a new token, mask or spare."""
        slots = self.vllm.expanded_slot_mappings[next(iter(self.block_sizes())), : shape.num_tokens]
        return self.source_rows[: shape.num_tokens].masked_fill(slots == PAD_SLOT_ID, -1)

    def draft(self, ready: Pass, count: int, first: Tensor | int = 0) -> Tensor:
        """Runs the model. Returns [requests, count] drafts from number `first` on."""
        shape, hidden = ready.shape, self._run_model(ready)
        if not count:
            return self.drafts[: shape.num_reqs, :0]
        rows = self.sample_indices[: shape.num_reqs * count]
        if shape.is_full_graph:  # A spare request has what a larger pass left.
            rows = rows.clamp(max=shape.num_tokens - 1)
        # Counted on from the first, since a row that is repeated must not repeat its noise.
        ahead = int(self.needs.reads_ahead)
        depths = torch.arange(ahead, ahead + count, device=rows.device)
        positions = self.positions[rows[::count], None] + depths
        return self.sampler.sample(self.logits(hidden[rows]), positions, first)

    def logits(self, hidden: Tensor) -> Tensor:
        """By the target's tokens."""
        return self.translation.logits(self.vllm.model.compute_logits(hidden))

    def advance(self, ready: Pass, tokens: Tensor) -> None:
        """Moves a pass of one row a request on to `tokens`, as `rows.next_pass` and `run` would."""
        vllm, count = self.vllm, len(tokens)
        positions, seq_lens = self.positions[:count], vllm.input_buffers.seq_lens[:count]
        self.input_ids[:count] = tokens
        torch.minimum(positions + 1, vllm.max_model_len_gpu - 1, out=positions)
        seq_lens.copy_((positions + 1) * (seq_lens > 0))
        vllm.block_tables.compute_slot_mappings(
            self.sampler.req_indices[:count],
            vllm.input_buffers.query_start_loc[: count + 1],
            positions,
            count,
            out=vllm.expanded_slot_mappings,
        )
        vllm._update_draft_decode_metadata(ready.attn_metadata, count)

    def _run_model(self, ready: Pass) -> Tensor:
        """A piecewise graph needs the model's arguments in buffers that never move, too."""
        num_rows, model = ready.shape.num_tokens, self.vllm.model
        tokens = self.translation.inputs(self.input_ids[:num_rows])
        positions = self.positions[:num_rows]
        if self.context_len is not None:
            clamped = self.clamped_positions[:num_rows]
            positions = torch.clamp(positions, max=self.context_len - 1, out=clamped)
        in_pieces = ready.shape.cg_mode == CUDAGraphMode.PIECEWISE
        with (
            ranks.own_group(self.vllm.speculative_config),
            set_forward_context(
                ready.attn_metadata,
                self.config,
                num_tokens=num_rows,
                cudagraph_runtime_mode=CUDAGraphMode.PIECEWISE if in_pieces else CUDAGraphMode.NONE,
                batch_descriptor=BatchDescriptor(num_rows),
                slot_mapping=ready.slots_by_layer,
            ),
        ):
            inputs = {"positions": positions, **self.drafter.model_inputs(tokens)}
            output = self.graphs.run_pw_graph(model, inputs) if in_pieces else model(**inputs)
        return output[0] if isinstance(output, tuple) else output
