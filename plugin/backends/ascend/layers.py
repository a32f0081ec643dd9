"""Norm, activation, rotary and expert layers on torch_npu's fused operators."""

import functools
from typing import Any

import torch_npu
from torch import Tensor
from vllm.model_executor.custom_op import CustomOp, PluggableLayer
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.llama3_rope import Llama3RotaryEmbedding
from vllm.model_executor.models.transformers.fusers.rms_norm import TPAwareRMSNorm

from .experts import AscendExperts
from .latent_layer import AscendLatentLayer
from .recurrent import AscendQwenGatedDeltaNetAttention, AscendShortConv


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float) -> Any:
    """The normalised x. With a residual: their normalised sum, and that sum."""
    if residual is None:
        return torch_npu.npu_rms_norm(x, weight, epsilon)[0]
    out, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, epsilon)
    return out, total


def silu_and_mul(x: Tensor) -> Tensor:
    return torch_npu.npu_swiglu(x.contiguous())


def can_rotate(head_size: int, rotary_size: int) -> bool:
    """The sizes that CANN's RopeWithSinCosCache takes in half precision, by its README."""
    return all(size in (32, 64, 96, 128) for size in (head_size, rotary_size))


def rotate(
    positions: Tensor, query: Tensor, key: Tensor, table: Tensor, head_size: int, is_neox: bool
) -> tuple[Tensor, Tensor]:
    """query, key: a row of heads for each position. table: [positions, cosines and sines]."""
    rows = (x.reshape(positions.numel(), -1).contiguous() for x in (query, key))
    # The operator's docs say "interleaved", which its C++ refuses.
    mode = "half" if is_neox else "interleave"
    new_query, new_key = torch_npu.npu_mrope(
        positions.flatten().long(), *rows, table, head_size, rotary_mode=mode
    )
    return new_query.view(query.shape), new_key.view(key.shape)


class AscendRMSNorm(RMSNorm):
    def forward_oot(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if self.variance_size_override is not None or self.weight.dtype != x.dtype:
            return self.forward_native(x, residual)
        return rms_norm(x, residual, self.weight, self.variance_epsilon)


class AscendGemmaRMSNorm(GemmaRMSNorm):
    def forward_oot(self, x: Tensor, residual: Tensor | None = None) -> Any:
        return rms_norm(x, residual, (1 + self.weight).to(x.dtype), self.variance_epsilon)


class AscendTPAwareRMSNorm(TPAwareRMSNorm, AscendRMSNorm):
    """The norm of a model that vLLM takes from transformers, such as Llama or Qwen2."""


class AscendSiluAndMul(SiluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        return silu_and_mul(x)


class AscendRotaryEmbedding(RotaryEmbedding):
    def forward_oot(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if key is None or not can_rotate(self.head_size, self.rotary_dim):
            return self.forward_native(positions, query, key)
        table = self._match_cos_sin_cache_dtype(query)
        return rotate(positions, query, key, table, self.head_size, self.is_neox_style)


class AscendLlama3RotaryEmbedding(AscendRotaryEmbedding, Llama3RotaryEmbedding):
    """Differs only in its table."""


@functools.cache
def install() -> None:
    for layer in (
        AscendRMSNorm,
        AscendGemmaRMSNorm,
        AscendTPAwareRMSNorm,
        AscendSiluAndMul,
        AscendRotaryEmbedding,
        AscendLlama3RotaryEmbedding,
    ):
        CustomOp.register_oot(layer, name=layer.__name__.removeprefix("Ascend"))
    CustomOp.register_oot(AscendExperts, name="UnquantizedFusedMoEMethod")
    PluggableLayer.register_oot(AscendLatentLayer, name="MultiHeadLatentAttentionWrapper")
    for layer in (AscendQwenGatedDeltaNetAttention, AscendShortConv):
        PluggableLayer.register_oot(layer, name=layer.__name__.removeprefix("Ascend"))
