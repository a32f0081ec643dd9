"""Runs latent attention's two absorbed projections on the CPU's packed matrix product.

`to_latent` and `from_latent` are put on each layer by `backends.cpu.linear.pack_model`.
"""

from typing import Any

from torch import Tensor

from .base import Patch


def query(layer: Any, q: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    """Each head's query in the latent space, and its rotary part."""
    size = layer.qk_nope_head_dim
    return layer.to_latent.by_head(q[..., :size]), q[..., size:]


def output(layer: Any, x: Tensor, out: Tensor) -> None:
    out.copy_(layer.from_latent.by_head(x).flatten(1))


def _patch(method: str, parameters: str, replacement: Any) -> Patch:
    return Patch(
        name=f"packed_latent.{replacement.__name__}",
        target=f"vllm.model_executor.layers.attention.mla_attention:MLAAttention.{method}",
        parameters=("self", *parameters.split()),
        backends=("cpu",),
        why="vLLM calls torch.bmm, where a token's bits depend on the batch.",
        remove_when="An attention backend can supply the two projections.",
        replace=lambda _: replacement,
        process="worker",
    )


QUERY = _patch("_prepare_mqa_query", "mqa_q qrep_decode fused_q_heads gather_query", query)
OUTPUT = _patch("_v_up_proj", "x out", output)
