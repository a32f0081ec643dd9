"""Builds vLLM's speculator for a draft head as a subclass that drafts by Volley's plan."""

import functools
from typing import Any

from .base import OWN_PLATFORMS, Patch


def _extending_heads(init: Any) -> Any:
    from ..spec_decode.config import heads
    from ..spec_decode.worker import head_proposer

    @functools.wraps(init)
    def init_speculator(vllm_config: Any, device: Any, req_states: Any) -> Any:
        build = head_proposer.build if heads.is_adopted(vllm_config.speculative_config) else init
        return build(vllm_config, device, req_states)

    return init_speculator


PATCH = Patch(
    name="head_proposers",
    target="vllm.v1.worker.gpu.model_runner:init_speculator",
    parameters=("vllm_config", "device", "req_states"),
    backends=OWN_PLATFORMS,
    why="A draft head's config class names its speculator, and a model may bring both.",
    remove_when="A plugin can wrap the speculator of a built-in method.",
    replace=_extending_heads,
    process="worker",
)
