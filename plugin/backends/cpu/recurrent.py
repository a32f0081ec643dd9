"""Recurrent layers on the CPU kernels, which work on the states where they lie."""

from torch import Tensor
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend

from ...ops.cpu import kernels
from ...ops.recurrent import StateBatch
from ..base.recurrent import Convolution, DeltaNet, Recurrent, StateBuilder
from .limits import limits
from .parameters import derived


class CpuStateBackend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[StateBuilder]:
        return StateBuilder


class CpuRecurrent(Recurrent):
    limits, backend = limits, CpuStateBackend

    @derived
    def _taps(self) -> tuple[Tensor, Tensor | None]:
        return self.convolution.weight[:, 0].T.contiguous(), self.convolution.bias

    def convolve(self, x: Tensor, batch: StateBatch, silu: bool) -> Tensor:
        out = x.new_empty(x.shape)
        kernels.causal_conv(out, x, *self._taps, silu, self.kv_cache[0], *batch)
        return out


class CpuShortConv(CpuRecurrent, Convolution):
    pass


class CpuQwenGatedDeltaNetAttention(CpuRecurrent, DeltaNet):
    @derived
    def _weights(self) -> tuple[Tensor, Tensor, Tensor, float]:
        return self.A_log.float(), self.dt_bias.float(), self.norm.weight, self.norm.eps

    def get_state_shape(self) -> tuple[tuple[int, ...], ...]:
        """With the values innermost, the kernel needs no sum across a vector's lanes."""
        convolution, (heads, value_size, key_size) = super().get_state_shape()
        return convolution, (heads, key_size, value_size)

    def mix(
        self, qkv: Tensor, gate: Tensor, strength: Tensor, step: Tensor, batch: StateBatch
    ) -> Tensor:
        out, states = gate.new_empty(gate.shape), self.kv_cache[1]
        kernels.gated_delta_rule(out, qkv, gate, strength, step, *self._weights, states, *batch)
        return out
