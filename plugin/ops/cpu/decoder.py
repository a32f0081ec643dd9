"""A stack of Llama decoder layers as one native call."""

import ctypes
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..linear import Packed
from . import arguments, library
from .arguments import address, rows


@dataclass(frozen=True)
class Projection:
    packed: Packed
    bias: Tensor | None
    outputs: int
    # The factors of its LoRA adapters. See `add_low_rank`.
    downs: Sequence[Tensor] = ()
    ups: Sequence[Tensor] = ()


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Projection
    cos_sin: Tensor
    cache: Tensor
    scale: float
    window: int
    attention_out: Projection
    mlp_norm: Tensor
    gate_up: Projection
    down: Projection
    epsilon: float


@dataclass(frozen=True, eq=False)
class PagedBatch:
    """Where the tokens of a pass read and write the cache; see `write_kv` and `paged_attention`."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool = True
    # The rows of pictures whose tokens see each other, and the batch in which they do.
    pictures: "tuple[Tensor, PagedBatch] | None" = None


class Decoder:
    """Checks its layers once, so that a pass has only its own inputs to check."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers  # The structures below point into these.
        self.dtype, self.width = layers[0].attention_norm.dtype, len(layers[0].attention_norm)
        self._structures = (library.DecoderLayer * len(layers))(*map(self._describe, layers))

    def __call__(
        self,
        embeddings: Tensor,
        positions: Tensor,
        batches: Sequence[PagedBatch],
        taps: Collection[int] = (),
        adapters: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Returns the last layer's output, the residual, and the hidden states at `taps`.

        batches: one for each layer.
        taps: the depths whose hidden states a drafter wants. 0 is the embeddings.
        adapters: each row's slot, or -1.
        """
        count, depth = len(embeddings), len(self.layers)
        arguments.require(len(batches) == depth, "each layer needs a batch")
        hidden, residual = embeddings.clone(), torch.zeros_like(embeddings)
        tables, slots = {}, {}
        for batch in set(batches):
            tables[batch] = arguments.batch(
                batch.query_start_loc, batch.seq_lens, batch.block_table
            )
            slots[batch] = address("slot_mapping", batch.slot_mapping, torch.int64, count)
        tapped = []
        stops = sorted({depth, *(tap for tap in taps if 0 <= tap < depth)})
        for start, stop in itertools.pairwise([0, *stops]):
            span, pointers = batches[start:stop], ctypes.c_void_p * (stop - start)
            library.call(
                "decoder",
                rows("embeddings", hidden, self.dtype, count, self.width),
                rows("embeddings", residual, self.dtype, count, self.width),
                address("positions", positions, torch.int64, count),
                ctypes.addressof(self._structures[start]),
                pointers(*[ctypes.addressof(tables[batch]) for batch in span]),
                pointers(*[slots[batch] for batch in span]),
                stop - start,
                None if adapters is None else address("adapters", adapters, torch.int64, count),
            )
            if stop in taps:
                tapped.append(hidden + residual)
        return hidden, residual, tapped

    def _describe(self, layer: Layer) -> library.DecoderLayer:
        def linear(projection: Projection, inputs: int, outputs: int) -> library.Projection:
            sizes = self.dtype, inputs, outputs
            parts = arguments.low_rank(projection.downs, projection.ups, *sizes)
            matrix = arguments.linear(projection.packed, projection.bias, *sizes)
            return library.Projection(matrix, parts, len(parts))

        pages = arguments.cache(layer.cache, self.dtype)
        query_width = layer.qkv.outputs - 2 * pages.num_heads * pages.head_size
        arguments.check_query_width(query_width, pages)
        inner = layer.gate_up.outputs // 2
        return library.DecoderLayer(
            address("attention_norm", layer.attention_norm, self.dtype, self.width),
            linear(layer.qkv, self.width, layer.qkv.outputs),
            arguments.rotary_table(layer.cos_sin, self.dtype, pages.head_size),
            pages,
            library.Scoring(layer.scale, 0, layer.window, True),
            linear(layer.attention_out, query_width, self.width),
            address("mlp_norm", layer.mlp_norm, self.dtype, self.width),
            linear(layer.gate_up, self.width, 2 * inner),
            linear(layer.down, inner, self.width),
            layer.epsilon,
        )
