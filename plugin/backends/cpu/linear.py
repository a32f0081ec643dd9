"""Moves a loaded model's linear layers onto the packed matrix product."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from ... import ops
from ...ops.cpu.arguments import packed_shape
from ...ops.cpu.memory import allocate_together
from ...ops.cpu.packing import pack
from ...ops.linear import Packed
from ...ops.weight_formats import ORIGINAL, WeightFormat
from .parameters import PackedParameter, packed_parameters


class PackedLinearMethod(UnquantizedLinearMethod):
    def __init__(self, packed: Packed, outputs: int) -> None:
        super().__init__()
        self.packed, self.outputs = packed, outputs

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        out = rows.new_empty(len(rows), self.outputs)
        ops.linear(out, rows, self.packed.weights, self.packed.scales, bias)
        return out.view(*x.shape[:-1], self.outputs)

    def embedding(self, layer: Any, tokens: Tensor) -> Tensor:
        return nn.functional.embedding(tokens, layer.weight)


class Stack:
    """Matrices of one shape, packed from [matrices, outputs, inputs]. See `ops.grouped_linear`."""

    def __init__(self, matrices: Tensor) -> None:
        shape = len(matrices), *packed_shape(matrices.shape[1], matrices.shape[2], matrices.dtype)
        (self.weights,) = allocate_together([shape], matrices.dtype)
        self.outputs = matrices.shape[1]
        self.matrices = [pack(*pair) for pair in zip(matrices, self.weights, strict=True)]

    def __call__(self, x: Tensor, starts: Tensor) -> Tensor:
        out = x.new_empty(len(x), self.outputs)
        ops.grouped_linear(out, x, self.weights, starts)
        return out

    def by_head(self, x: Tensor) -> Tensor:
        """From [rows, heads, inputs] to [rows, heads, outputs], with a matrix for each head."""
        rows, heads, _ = x.shape
        out = self(x.transpose(0, 1).contiguous().flatten(0, 1), torch.arange(heads + 1) * rows)
        return out.unflatten(0, (heads, rows)).transpose(0, 1)


def _heads(model: nn.Module, config: ModelConfig) -> list[nn.Module]:
    if config.head_dtype != config.dtype:  # vLLM then reads the plain weights.
        return []
    tables = [layer for layer in model.modules() if isinstance(layer, VocabParallelEmbedding)]
    # A model with no head, such as Gemma, multiplies by its embedding table.
    return [table for table in tables if isinstance(table, ParallelLMHead)] or tables[:1]


def _pack_latent(layer: MLAAttention) -> None:
    """Packs each head's projections into and out of the latent space, for `patch.packed_latent`."""

    def halves(weight: Tensor) -> tuple[Tensor, Tensor]:
        by_head = weight.unflatten(0, (layer.num_heads, -1))
        return by_head[:, : layer.qk_nope_head_dim].mT, by_head[:, layer.qk_nope_head_dim :]

    layer.to_latent, layer.from_latent = map(Stack, halves(layer.kv_b_proj.weight.data))
    del layer.W_UK_T, layer.W_UV  # vLLM's views of the same halves.
    matrices = layer.to_latent.matrices + layer.from_latent.matrices
    PackedParameter(layer.kv_b_proj, "weight", matrices, lambda it: itertools.chain(*halves(it)))


def pack_model(
    model: nn.Module, config: ModelConfig, weight_format: WeightFormat = ORIGINAL
) -> None:
    """Frees each matrix as it is packed, so the model is never in memory twice."""
    embeddings = set()
    for layer in model.modules():
        if isinstance(layer, MLAAttention):
            _pack_latent(layer)
        elif isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead):
            embeddings.add(layer.weight)
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, LinearBase)]
    layers += _heads(model, config)
    # Leave out convolutions, and what is packed already, such as a head shared with the target.
    layers = [it for it in layers if it.weight.ndim == 2 and not packed_parameters(it)]
    layers = [layer for layer in layers if layer.weight.dtype == config.dtype]
    stored = weight_format.stored_as(config.dtype)
    shapes = [packed_shape(len(it.weight), it.weight.shape[1], stored) for it in layers]
    storage = allocate_together(shapes, stored)
    for layer, into in zip(layers, storage, strict=True):
        packed = pack(layer.weight.data, into, weight_format=weight_format)
        layer.quant_method = PackedLinearMethod(packed, len(layer.weight))
        PackedParameter(layer, "weight", [packed], lambda it: [it], keep=layer.weight in embeddings)
