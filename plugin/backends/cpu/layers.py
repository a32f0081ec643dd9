"""Norm, activation and rotary layers on the CPU kernels. Rarer variants stay vLLM's."""

import functools

import torch
from torch import Tensor
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.llama3_rope import Llama3RotaryEmbedding

from ... import ops
from .experts import CpuExperts


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


class CpuRMSNorm(RMSNorm):
    def forward_oot(
        self, x: Tensor, residual: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        if self.variance_size_override is not None or self.weight.dtype != x.dtype:
            return self.forward_native(x, residual)
        out = x.new_empty(x.shape)
        if residual is None:
            ops.rms_norm(_rows(out), _rows(x), None, self.weight, self.variance_epsilon)
            return out
        total = residual.clone(memory_format=torch.contiguous_format)
        ops.rms_norm(_rows(out), _rows(x), _rows(total), self.weight, self.variance_epsilon)
        return out, total


class CpuSiluAndMul(SiluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        out = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
        ops.silu_and_mul(_rows(out), _rows(x))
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
            ops.rotary(out.view(positions.numel(), -1), positions.flatten(), table, self.head_size)
            return out

        return rotated(query), None if key is None else rotated(key)


class CpuLlama3RotaryEmbedding(CpuRotaryEmbedding, Llama3RotaryEmbedding):
    """Differs only in its table."""


@functools.cache
def install() -> None:
    for layer in (CpuRMSNorm, CpuSiluAndMul, CpuRotaryEmbedding, CpuLlama3RotaryEmbedding):
        CustomOp.register_oot(layer, name=layer.__name__.removeprefix("Cpu"))
    CustomOp.register_oot(CpuExperts, name="UnquantizedFusedMoEMethod")
