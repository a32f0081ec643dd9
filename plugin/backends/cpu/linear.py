"""Moves a loaded model's linear layers onto the packed matrix product."""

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
from ...ops.cpu.memory import allocate_together, release_freed_memory
from ...ops.cpu.packing import pack
from ...ops.linear import Packed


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
        for matrix, into in zip(matrices, self.weights, strict=True):
            pack(matrix, into)

    def __call__(self, x: Tensor, starts: Tensor) -> Tensor:
        out = x.new_empty(len(x), self.outputs)
        ops.grouped_linear(out, x, self.weights, starts)
        return out

    def by_head(self, x: Tensor) -> Tensor:
        """From [rows, heads, inputs] to [rows, heads, outputs], with a matrix for each head."""
        rows, heads, _ = x.shape
        out = self(x.transpose(0, 1).contiguous().flatten(0, 1), torch.arange(heads + 1) * rows)
        return out.unflatten(0, (heads, rows)).transpose(0, 1)


def free_weight(layer: nn.Module, name: str = "weight") -> None:
    # A new parameter, because a tied embedding still needs the old one.
    setattr(layer, name, nn.Parameter(getattr(layer, name).new_empty(0), requires_grad=False))
    release_freed_memory()


def _heads(model: nn.Module, config: ModelConfig) -> list[nn.Module]:
    if config.head_dtype != config.dtype:  # The host then reads the plain weights.
        return []
    tables = [layer for layer in model.modules() if isinstance(layer, VocabParallelEmbedding)]
    # A model with no head, such as Gemma, multiplies by its embedding table.
    return [table for table in tables if isinstance(table, ParallelLMHead)] or tables[:1]


def _pack_latent(layer: MLAAttention) -> None:
    """Replaces its two `torch.bmm` calls, where a row's bits would depend on the batch."""
    to_latent, from_latent = Stack(layer.W_UK_T.data.mT), Stack(layer.W_UV.data.mT)
    plain = layer.qk_nope_head_dim
    layer._prepare_mqa_query = lambda q, **_: (to_latent.by_head(q[..., :plain]), q[..., plain:])
    layer._v_up_proj = lambda x, out: out.copy_(from_latent.by_head(x).flatten(1))
    del layer.W_UK_T, layer.W_UV
    free_weight(layer.kv_b_proj)


def pack_model(model: nn.Module, config: ModelConfig, *, int8: bool = False) -> None:
    """Frees each matrix as it is packed, so the model is never in memory twice."""
    for layer in model.modules():
        if isinstance(layer, MLAAttention):
            _pack_latent(layer)
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, LinearBase)]
    layers += _heads(model, config)
    # That leaves out convolutions, and a head that the drafter shares with the packed target.
    layers = [layer for layer in layers if layer.weight.ndim == 2]
    layers = [layer for layer in layers if layer.weight.dtype == config.dtype]
    stored = torch.int8 if int8 else config.dtype
    shapes = [packed_shape(len(it.weight), it.weight.shape[1], stored) for it in layers]
    storage = allocate_together(shapes, stored)
    for layer, into in zip(layers, storage, strict=True):
        packed = pack(layer.weight.data, into, int8=int8)
        layer.quant_method = PackedLinearMethod(packed, len(layer.weight))
        if isinstance(layer, (LinearBase, ParallelLMHead)):
            free_weight(layer)
