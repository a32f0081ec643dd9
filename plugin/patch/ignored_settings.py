"""Checks the engine's arguments as the user gave them: the model's path, and ignored settings."""

import functools
from typing import Any

from ..checkpoints import check_path
from .base import Patch


def _with_warnings(create_engine_config: Any) -> Any:
    @functools.wraps(create_engine_config)
    def create(self: Any, *args: Any, **kwargs: Any) -> Any:
        from vllm.platforms import current_platform

        check_path("target", self.model)
        config = create_engine_config(self, *args, **kwargs)
        current_platform.limits.warn_of_ignored(self, config)
        return config

    return create


PATCH = Patch(
    name="ignored_settings",
    target="vllm.engine.arg_utils:EngineArgs.create_engine_config",
    parameters=("self", "usage_context", "headless"),
    backends=("cpu", "ascend"),
    why="A platform's hooks run after vLLM fills in defaults, which hides what was asked for.",
    remove_when="A platform can see the engine's arguments.",
    replace=_with_warnings,
)
