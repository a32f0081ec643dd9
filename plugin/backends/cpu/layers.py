"""Norm, activation and rotary layers on the CPU kernels. Rarer variants stay vLLM's."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.custom_op import CustomOp, PluggableLayer
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.llama3_rope import Llama3RotaryEmbedding
from vllm.model_executor.models.transformers.fusers.rms_norm import (
    TPAwareGemmaRMSNorm,
    TPAwareRMSNorm,
)

from ...ops.cpu import kernels
from .experts import CpuExperts
from .recurrent import CpuQwenGatedDeltaNetAttention, CpuShortConv
from .vision import CpuConv2dLayer, CpuConv3dLayer, CpuMMEncoderAttention


def _rows(x: Tensor) -> Tensor:
    return (x if x.ndim == 2 else x.reshape(-1, x.shape[-1])).contiguous()


def _norm(layer: Any, x: Tensor, residual: Tensor | None, plus_one: bool) -> Any:
    if getattr(layer, "variance_size_override", None) or layer.weight.dtype != x.dtype:
        return layer.forward_native(x, residual)
    out, settings = x.new_empty(x.shape), (layer.weight, layer.variance_epsilon, plus_one)
    if residual is None:
        kernels.rms_norm(_rows(out), _rows(x), None, *settings)
        return out
    total = residual.clone(memory_format=torch.contiguous_format)
    kernels.rms_norm(_rows(out), _rows(x), _rows(total), *settings)
    return out, total


class CpuRMSNorm(RMSNorm):
    def forward_oot(self, x: Tensor, residual: Tensor | None = None) -> Any:
        return _norm(self, x, residual, plus_one=False)


class CpuGemmaRMSNorm(GemmaRMSNorm):
    def forward_oot(self, x: Tensor, residual: Tensor | None = None) -> Any:
        return _norm(self, x, residual, plus_one=True)


class CpuTPAwareRMSNorm(TPAwareRMSNorm, CpuRMSNorm):
    """For a model that vLLM takes from transformers."""


class CpuTPAwareGemmaRMSNorm(TPAwareGemmaRMSNorm, CpuGemmaRMSNorm):
    pass


class CpuSiluAndMul(SiluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        out = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
        kernels.silu_and_mul(_rows(out), _rows(x))
        return out


class CpuRotaryEmbedding(RotaryEmbedding):
    def forward_oot(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if not self.is_neox_style:
            return self.forward_native(positions, query, key)

        def rotated(x: Tensor) -> Tensor:
            out = x.clone(memory_format=torch.contiguous_format)
            table = self._match_cos_sin_cache_dtype(x)
            kernels.rotary(
                out.view(positions.numel(), -1), positions.flatten(), table, self.head_size
            )
            return out

        return rotated(query), None if key is None else rotated(key)


class CpuLlama3RotaryEmbedding(CpuRotaryEmbedding, Llama3RotaryEmbedding):
    """Differs only in its table."""


@functools.cache
def install() -> None:
    for layer in (
        CpuRMSNorm,
        CpuGemmaRMSNorm,
        CpuTPAwareRMSNorm,
        CpuTPAwareGemmaRMSNorm,
        CpuSiluAndMul,
        CpuRotaryEmbedding,
        CpuLlama3RotaryEmbedding,
        CpuMMEncoderAttention,
        CpuConv2dLayer,
        CpuConv3dLayer,
    ):
        CustomOp.register_oot(layer, name=layer.__name__.removeprefix("Cpu"))
    CustomOp.register_oot(CpuExperts, name="UnquantizedFusedMoEMethod")
    for layer in (CpuQwenGatedDeltaNetAttention, CpuShortConv):
        PluggableLayer.register_oot(layer, name=layer.__name__.removeprefix("Cpu"))
