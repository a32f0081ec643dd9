"""Parallel drafting in which the target's features are added to the drafter's embeddings.

The row at a position takes a projection of the features at the position before, which are zero at
the start of the text. Masks repeat those of the next token's row.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.linear import ReplicatedLinear

from ...config.formats.pard2 import Pard2
from ..passes.graphs import Shape
from ..step import DraftContext
from .base import Parts
from .parallel import ParallelWithFeatures


class FusedParallel(ParallelWithFeatures):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        checkpoint, target = parts.spec.format, parts.config.model_config
        assert isinstance(checkpoint, Pard2)
        self.layers = checkpoint.target_layers(target)
        # vLLM returns the states inside the target in the order of its layers, and the last apart.
        self.returned_layers = sorted({*self.layers, target.get_total_num_hidden_layers()})

        weights = checkpoint.projection(self.loaded.draft_model_config)
        outputs, inputs = weights["weight"].shape
        self.states_size = inputs
        like: dict[str, Any] = {"dtype": self.loaded.dtype, "device": self.loaded.device}
        self.from_zeros = weights.get("bias", torch.zeros(outputs)).to(**like)
        # As a part of the model, it is packed or quantized with the other matrices.
        self.model.target_proj = ReplicatedLinear(
            inputs, outputs, "bias" in weights, params_dtype=like["dtype"], return_bias=False
        ).to(**like)
        self.model.target_proj.load_state_dict(weights)

    def plan_graphs(self, mode: CUDAGraphMode) -> None:
        super().plan_graphs(mode)
        # A step's first row needs features from an earlier step, perhaps of another request whose
        # prefix this one hit. So they are kept with the KV blocks: for each block, those of the
        # last position that was computed in it. One more row takes the writes that are not wanted.
        num_blocks = self.loaded.kv_cache_config.num_blocks
        self.last_in_block = self.from_zeros.new_zeros(num_blocks + 1, len(self.from_zeros))

    def states(self, context: DraftContext) -> list[Tensor]:
        by_layer = dict(zip(self.returned_layers, context.target_states, strict=True))
        return [by_layer[layer] for layer in self.layers]

    def project(self, states: Tensor) -> Tensor:
        return self.model.target_proj(states)

    def place(self, projected: Tensor, shape: Shape) -> Tensor:
        positions, sources = self.passes.positions[: shape.num_tokens], self.passes.sources(shape)
        bounds = self.loaded.input_buffers.query_start_loc[: shape.num_reqs + 1]
        indices = torch.arange(len(positions), dtype=bounds.dtype, device=bounds.device)
        request = torch.searchsorted(bounds[1:], indices, right=True).clamp(max=shape.num_reqs - 1)
        is_first, is_kept = indices == bounds[request], sources >= 0

        group, size = next(iter(self.passes.block_sizes().items()))
        table = self.loaded.block_tables.input_block_tables[group]
        before = positions[bounds[:-1].clamp(max=len(positions) - 1), None] - 1
        previous = table[: len(before)].gather(1, before.clamp(min=0) // size)[:, 0].long()
        from_own_block = self.last_in_block[previous]
        is_last = is_kept & (((positions + 1) % size == 0) | (is_first | ~is_kept).roll(-1))
        blocks = torch.where(is_last, table[request, positions // size], -1).long()
        self.last_in_block[blocks] = projected[sources]
        # A full block may have been computed in this very step, by a request with the same prefix.
        carried = torch.where(
            (before + 1) % size == 0, self.last_in_block[previous], from_own_block
        )
        carried = torch.where(before < 0, self.from_zeros, carried)

        last_kept_before = sources.cummax(0).values.roll(1)
        return torch.where(is_first[:, None], carried[request], projected[last_kept_before])

    def model_inputs(self, tokens: Tensor) -> dict[str, Any]:
        inputs = self.features[: len(tokens)].add_(self.model.embed_input_ids(tokens))
        return {"input_ids": None, "inputs_embeds": inputs}
