"""Moves a loaded model's linear layers onto the packed matrix product."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from ... import ops
from ...ops.cpu.memory import allocate_together, release_freed_memory
from ...ops.linear import Packed, pack, packed_shape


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


def _heads(model: nn.Module, config: ModelConfig) -> list[nn.Module]:
    if config.head_dtype != config.dtype:  # The host then reads the plain weights.
        return []
    tables = [layer for layer in model.modules() if isinstance(layer, VocabParallelEmbedding)]
    # A model with no head, such as Gemma, multiplies by its embedding table.
    return [table for table in tables if isinstance(table, ParallelLMHead)] or tables[:1]


def pack_model(model: nn.Module, config: ModelConfig, *, int8: bool = False) -> None:
    """Frees each matrix as it is packed, so the model is never in memory twice."""
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, LinearBase)]
    layers += _heads(model, config)
    # That leaves out convolutions, and a head that the drafter shares with the packed target.
    layers = [layer for layer in layers if layer.weight.ndim == 2]
    layers = [layer for layer in layers if layer.weight.dtype == config.dtype]
    storage = allocate_together(
        [packed_shape(layer.weight) for layer in layers], torch.int8 if int8 else config.dtype
    )
    for layer, into in zip(layers, storage, strict=True):
        weight = layer.weight.data
        layer.quant_method = PackedLinearMethod(pack(weight, into), len(weight))
        if isinstance(layer, (LinearBase, ParallelLMHead)):
            # A new parameter, because a tied embedding still needs the old one.
            layer.weight = nn.Parameter(weight.new_empty(0), requires_grad=False)
        del weight
        release_freed_memory()
