"""Keeps a drafter's recurrent layers out of vLLM's KV cache. Volley holds their states."""

import functools
from typing import Any

from .base import ALL_BACKENDS, Patch


def _unless_held(get_config: Any) -> Any:
    @functools.wraps(get_config)
    def get_kv_cache_config(self: Any, vllm_config: Any) -> Any:
        return None if hasattr(self, "volley_holds_state") else get_config(self, vllm_config)

    return get_kv_cache_config


PATCH = Patch(
    name="drafter_states",
    target="vllm.model_executor.layers.mamba.abstract:MambaBase.get_kv_cache_config",
    parameters=("self", "vllm_config"),
    backends=ALL_BACKENDS,
    why="Each layer would take a block for every draft, and follow the target's steps.",
    remove_when="vLLM serves a draft model that has recurrent layers.",
    replace=_unless_held,
    process="worker",
)
