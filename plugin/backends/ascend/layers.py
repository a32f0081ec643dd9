"""Norm, activation, rotary and expert layers on torch_npu's fused operators."""

import functools
from typing import Any

import torch_npu
from torch import Tensor
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.llama3_rope import Llama3RotaryEmbedding

from .experts import AscendExperts

# npu_mrope docs, "constraints": for both the head and its rotated part.
ROTARY_MULTIPLE = 32


class AscendRMSNorm(RMSNorm):
    def forward_oot(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if self.variance_size_override is not None or self.weight.dtype != x.dtype:
            return self.forward_native(x, residual)
        if residual is None:
            return torch_npu.npu_rms_norm(x, self.weight, self.variance_epsilon)[0]
        out, _, total = torch_npu.npu_add_rms_norm(x, residual, self.weight, self.variance_epsilon)
        return out, total


class AscendSiluAndMul(SiluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        return torch_npu.npu_swiglu(x.contiguous())


class AscendRotaryEmbedding(RotaryEmbedding):
    def forward_oot(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if key is None or self.head_size % ROTARY_MULTIPLE or self.rotary_dim % ROTARY_MULTIPLE:
            return self.forward_native(positions, query, key)
        new_query, new_key = torch_npu.npu_mrope(
            positions.flatten(),
            query.reshape(positions.numel(), -1),
            key.reshape(positions.numel(), -1),
            self._match_cos_sin_cache_dtype(query),
            self.head_size,
            rotary_mode="half" if self.is_neox_style else "interleaved",
        )
        return new_query.view(query.shape), new_key.view(key.shape)


class AscendLlama3RotaryEmbedding(AscendRotaryEmbedding, Llama3RotaryEmbedding):
    """Differs only in its table."""


@functools.cache
def install() -> None:
    for layer in (
        AscendRMSNorm,
        AscendSiluAndMul,
        AscendRotaryEmbedding,
        AscendLlama3RotaryEmbedding,
    ):
        CustomOp.register_oot(layer, name=layer.__name__.removeprefix("Ascend"))
    CustomOp.register_oot(AscendExperts, name="UnquantizedFusedMoEMethod")
