"""Makes `--dtype auto` keep a float32 checkpoint in float32."""

import functools
from typing import Any

import torch

from .base import Patch


def _keeping_float32(resolve: Any) -> Any:
    @functools.wraps(resolve)
    def resolve_auto_dtype(model_type: str, config_dtype: Any, *, is_pooling_model: bool) -> Any:
        if config_dtype == torch.float32:
            return config_dtype
        return resolve(model_type, config_dtype, is_pooling_model=is_pooling_model)

    return resolve_auto_dtype


PATCH = Patch(
    name="float32_checkpoints",
    target="vllm.config.model:_resolve_auto_dtype",
    parameters=("model_type", "config_dtype", "is_pooling_model"),
    backends=("cpu",),
    why="It rounds such a checkpoint to 16 bits, which changes about one best token in twenty.",
    remove_when="A platform can say what `auto` means.",
    replace=_keeping_float32,
)
