"""Norm, activation and rotary embedding, on [rows, width] tensors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import op


@op("out", "residual")
def rms_norm(
    out: Tensor,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    epsilon: float,
    plus_one: bool = False,
) -> None:
    """out = rms_norm(x) * weight. With a residual, x is first added to it, and the sum is used.

    plus_one: multiply by 1 + weight instead, in float32, as Gemma does.
    """
    total = x.float()
    if residual is not None:
        total = total + residual
        residual.copy_(total)
    normed = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + epsilon)
    out.copy_(normed * (1 + weight.float()) if plus_one else normed.to(x.dtype) * weight)


@op("out")
def silu_and_mul(out: Tensor, x: Tensor) -> None:
    """out = silu(the left half of x) * the right half."""
    gate, up = x.float().chunk(2, dim=-1)
    out.copy_(F.silu(gate) * up)


def clipped_swiglu(x: Tensor) -> Tensor:
    """The activation of gpt-oss, whose gates and values alternate."""
    gate, up = x[:, ::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


@op("x")
def rotary(x: Tensor, positions: Tensor, cos_sin: Tensor, head_size: int) -> None:
    """Rotates each head of x in place, pairing dimension i with i + rotary_dim / 2.

    positions: [tokens] int64.
    cos_sin: [positions, rotary_dim], the cosines and then the sines.
    """
    rotated = x.unflatten(1, (-1, head_size))[..., : cos_sin.shape[1]]
    cos, sin = cos_sin[positions, None].float().chunk(2, dim=-1)
    a, b = rotated.float().chunk(2, dim=-1)
    rotated.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1))
