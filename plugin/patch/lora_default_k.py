"""Keeps the default K short enough for an engine that serves LoRA adapters."""

import functools
from typing import Any

from ..spec_decode.config import spec as draft_spec
from .base import ALL_BACKENDS, Patch

# With LoRA a step must hold K + 1 tokens for each request, and vLLM's default steps hold 8.
LONGEST = 7


def _shorter_with_lora(create: Any) -> Any:
    @functools.wraps(create)
    def create_speculative_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = {key.replace("-", "_") for key in self.speculative_config or {}}
        is_default = "num_speculative_tokens" not in given and self.spec_tokens is None
        spec = create(self, *args, **kwargs)
        if self.enable_lora and is_default and draft_spec.find(spec):
            spec.num_speculative_tokens = min(spec.num_speculative_tokens, LONGEST)
        return spec

    return create_speculative_config


PATCH = Patch(
    name="lora_default_k",
    target="vllm.engine.arg_utils:EngineArgs.create_speculative_config",
    parameters=("self", "target_model_config", "target_parallel_config"),
    backends=ALL_BACKENDS,
    why="A speculative config is not told of LoRA, and vLLM checks both before any hook runs.",
    remove_when="A speculative method can see the LoRA config.",
    replace=_shorter_with_lora,
)
