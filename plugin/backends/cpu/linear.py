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

from ...ops.cpu.arguments import packed_shape
from ...ops.cpu.memory import allocate_together, release_freed_memory
from ...ops.cpu.packing import pack, quantize
from ...ops.weight_formats import Rounding
from ...runtime import logger, with_progress
from ..base.quantization.config import Quantization
from ..base.quantization.products import QuantizedLinear
from . import products
from .parameters import PackedParameter, packed_parameters
from .products import Product, Stack


class PackedLinearMethod(UnquantizedLinearMethod):
    """gives_logits: they stay in float32, since in 16 bits the best two often tie."""

    def __init__(self, product: Product, gives_logits: bool = False) -> None:
        super().__init__()
        self.product, self.gives_logits = product, gives_logits

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.ndim == 2 and x.is_contiguous():
            return self.product(x, bias, self.gives_logits)
        out = self.product(x.reshape(-1, x.shape[-1]).contiguous(), bias, self.gives_logits)
        return out.view(*x.shape[:-1], self.product.outputs)

    def embedding(self, layer: Any, tokens: Tensor) -> Tensor:
        return nn.functional.embedding(tokens, layer.weight)


def _heads(model: nn.Module, config: ModelConfig) -> list[nn.Module]:
    # With a dtype of the head's own, vLLM reads the plain weights.
    if config.head_dtype != config.dtype or config.runner_type == "pooling":
        return []
    tables = [layer for layer in model.modules() if isinstance(layer, VocabParallelEmbedding)]
    # A model with no head, such as Gemma, multiplies by its embedding table.
    return [table for table in tables if isinstance(table, ParallelLMHead)] or tables[:1]


def _pack_latent(layer: MLAAttention) -> None:
    """Packs each head's projections into and out of the latent space, for `patch.packed_latent`."""

    def halves(weight: Tensor) -> tuple[Tensor, Tensor]:
        by_head = weight.unflatten(0, (layer.num_heads, -1))
        return by_head[:, : layer.qk_nope_head_dim].mT, by_head[:, layer.qk_nope_head_dim :]

    layer.to_latent, layer.from_latent = map(Stack.of, halves(layer.kv_b_proj.weight.data))
    del layer.W_UK_T, layer.W_UV  # vLLM's views of the same halves.
    matrices = layer.to_latent.matrices + layer.from_latent.matrices
    PackedParameter(layer.kv_b_proj, "weight", matrices, lambda it: itertools.chain(*halves(it)))


def pack_model(model: nn.Module, config: ModelConfig, rounding: Rounding | None = None) -> None:
    """Frees each matrix as it is packed, so the model is never in memory twice.

    rounding: for the matrices that are not quantized yet.
    """
    embeddings = set()
    for layer in model.modules():
        if isinstance(layer, MLAAttention):
            _pack_latent(layer)
        elif isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead):
            embeddings.add(layer.weight)
    linears: list[Any] = [layer for layer in model.modules() if isinstance(layer, LinearBase)]
    quantization = Quantization.of(config)
    for_head = (quantization and quantization.rounding("lm_head", "head")) or rounding
    heads = _heads(model, config)
    roundings: dict[Any, Any] = dict.fromkeys(linears, rounding) | dict.fromkeys(heads, for_head)

    plain: list[Any] = []
    quantized: list[Any] = []
    for layer, wanted in with_progress(roundings.items(), "Preparing the weights"):
        method, weight = layer.quant_method, layer.weight
        if isinstance(method, QuantizedLinear):
            quantized += method.products
            if len(method.products) == 1:
                layer.quant_method = PackedLinearMethod(quantized[-1])
        elif isinstance(method, PackedLinearMethod) or packed_parameters(layer):
            pass  # Such as a head that is shared with the target.
        elif weight.ndim != 2 or weight.dtype != config.dtype:
            pass  # Such as a convolution.
        elif wanted is None:
            plain.append(layer)
        else:
            quantized.append(products.linear(quantize(weight.data, wanted), config.dtype))
            layer.quant_method = PackedLinearMethod(quantized[-1], layer in heads)
            if layer in heads:
                logger.info("The LM head of %s is in int%d.", config.model, wanted.format.bits)
            if weight in embeddings:
                layer.tied_rounding = wanted
            else:
                layer.weight = nn.Parameter(weight.new_empty(0), requires_grad=False)
    move_together(quantized)

    shapes = [packed_shape(len(it.weight), it.weight.shape[1], config.dtype) for it in plain]
    places = list(zip(plain, allocate_together(shapes, config.dtype), strict=True))
    for layer, into in with_progress(places, "Packing the weights"):
        packed = pack(layer.weight.data, into)
        layer.quant_method = PackedLinearMethod(Product(packed, len(layer.weight)), layer in heads)
        PackedParameter(layer, "weight", [packed], lambda it: [it], keep=layer.weight in embeddings)


def lay_out_adapters(model: nn.Module) -> None:
    """Transposes the memory of LoRA's factors, as the kernel takes them. Their shapes stay."""
    for layer in model.modules():
        for name in ("lora_a_stacked", "lora_b_stacked"):
            stacked = vars(layer).get(name, ())
            for factor in stacked if isinstance(stacked, tuple) else [stacked]:
                if factor.ndim == 4:  # An embedding's first factor is only looked up.
                    factor.data = factor.mT.contiguous().mT


def quantize_tied_heads_again(model: nn.Module) -> None:
    """Such a head is a quantized copy of the embedding table, which may have been written to."""
    layer: Any
    for layer in model.modules():
        if rounding := vars(layer).get("tied_rounding"):
            matrix = quantize(layer.weight.data, rounding)
            layer.quant_method.product = products.linear(matrix, layer.weight.dtype)


def move_together(quantized: list[Product]) -> None:
    """Into huge pages, where each tensor starts a cache line."""
    sizes = [tensor.nbytes for product in quantized for tensor in product.packed.tensors]
    places = iter(allocate_together([(size + -size % 64,) for size in sizes], torch.uint8))

    def moved(tensor: Tensor) -> Tensor:
        return next(places)[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    for product in quantized:
        product.packed = product.packed.map(moved)
        release_freed_memory()
