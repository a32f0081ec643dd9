"""Extends vllm-ascend's platform, and builds Volley's proposers in its runner."""

import functools
from typing import Any

from .base import Patch


def _extended(platform: Any) -> Any:
    from ..backends.vllm_ascend.platform import VendorPlatform

    platform.__class__ = VendorPlatform  # Many modules hold this object already.
    return platform


def _with_proposers(init: Any) -> Any:
    from ..backends.vllm_ascend import proposers
    from ..spec_decode.config import spec

    @functools.wraps(init)
    def init_speculator(vllm_config: Any, device: Any, req_states: Any = None) -> Any:
        build = proposers.build if spec.in_use(vllm_config) else init
        return build(vllm_config, device, req_states)

    return init_speculator


PLATFORM = Patch(
    name="on_vllm_ascend.platform",
    target="vllm.platforms:current_platform",
    parameters=None,
    backends=("vllm-ascend",),
    why="vLLM takes one platform plugin, and vllm-ascend's always answers.",
    remove_when="A plugin can extend another's platform.",
    replace=_extended,
)
PROPOSERS = Patch(
    name="on_vllm_ascend.proposers",
    target="vllm_ascend.worker.v2.model_runner:init_speculator",
    parameters=("vllm_config", "device", "req_states"),
    backends=("vllm-ascend",),
    why="Its runner builds a draft head's speculator from a table of its own.",
    remove_when="`head_proposers` goes.",
    replace=_with_proposers,
    process="worker",
)
