"""Runs each of the target's activations that has no CPU kernel on one token at a time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import is_forward_context_available

from .base import Patch
from .sigmoid import replace_cpu_kernel


def _row_by_row(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if not is_forward_context_available():  # A vision encoder, which has one picture at a time.
        return forward(x)
    rows = x.reshape(-1, x.shape[-1]).contiguous().split(1)
    return torch.cat([forward(row) for row in rows]).unflatten(0, x.shape[:-1])


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """For a model that calls the function with no layer, as Gemma 4 does."""

    def torchs(rows: Tensor) -> Tensor:
        return torch.ops.aten.gelu.out(rows, approximate=approximate, out=torch.empty_like(rows))

    return _row_by_row(torchs, x) if x.shape[:-1].numel() > 1 else torchs(x)


def _with_isolated_rows(load: Any) -> Any:
    from vllm.model_executor.layers.activation import SiluAndMul

    replace_cpu_kernel("gelu", _gelu)
    # Models take their activations from torch, vLLM or transformers. Our subclass is in none.
    sources = nn.GELU.__module__, SiluAndMul.__module__, "transformers.activations"

    @functools.wraps(load)
    def load_model(self: Any, *args: Any, **kwargs: Any) -> None:
        load(self, *args, **kwargs)
        for layer in self.get_model().modules():
            if type(layer).__module__ in sources:
                layer.forward = functools.partial(_row_by_row, layer.forward)

    return load_model


PATCH = Patch(
    name="row_by_row_activations",
    target="vllm.v1.worker.gpu.model_runner:GPUModelRunner.load_model",
    parameters=None,  # They are passed on as they come.
    backends=("cpu",),
    why="torch rounds a tensor's last elements differently, so a token's bits depend on the batch.",
    remove_when="Every activation is a custom op that a platform can replace.",
    replace=_with_isolated_rows,
    process="worker",
)
