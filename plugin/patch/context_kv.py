"""Lets a DFlash or DSpark head make its context's keys with the backend's own layers."""

from typing import Any

import torch
from torch import Tensor

from .base import Patch


def _with_own_layers(model: Any) -> Any:
    def normalise_states(self: Any, states: Tensor) -> Tensor:
        return self.hidden_norm(states)

    def normalise_keys(self: Any, keys: Tensor) -> Tensor:
        """keys: [layers, tokens, heads, head size], here and below."""
        pairs = zip(self.layers, keys, strict=True)
        return torch.stack([layer.self_attn.k_norm(own) for layer, own in pairs])

    def rotate(self: Any, keys: Tensor, positions: Tensor) -> None:
        rows = keys.view(len(keys) * len(positions), -1)
        rotary = self.layers[0].self_attn.rotary_emb
        rows[:], _ = rotary(positions.repeat(len(keys)), rows, rows)

    model._normalize_context_states = normalise_states
    model._normalize_context_k = normalise_keys
    model._apply_context_rope = rotate
    return model


PATCH = Patch(
    name="context_kv",
    target="vllm.model_executor.models.qwen3_dflash:DFlashQwen3Model",
    parameters=None,
    backends=("cpu", "ascend"),
    why="It calls vLLM's CUDA kernels for the norms and the rotation, whatever the platform.",
    remove_when="It goes through its layers, which a platform can replace.",
    replace=_with_own_layers,
    process="worker",
)
