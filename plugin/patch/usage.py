"""Tells Volley whether an engine is a server's or one user's."""

import functools
from typing import Any

from .. import runtime
from .base import OWN_PLATFORMS, Patch


def _by_usage(create_engine_config: Any) -> Any:
    from vllm.usage.usage_lib import UsageContext

    @functools.wraps(create_engine_config)
    def create(self: Any, usage_context: Any = None, headless: bool = False) -> Any:
        if usage_context == UsageContext.OPENAI_API_SERVER:
            runtime.start("server")
        if usage_context in (UsageContext.OPENAI_API_SERVER, UsageContext.OPENAI_BATCH_RUNNER):
            runtime.start("chat")
        config = create_engine_config(self, usage_context, headless)
        # Any other way to make an engine may be part of someone's own server.
        is_offline = usage_context in (UsageContext.LLM_CLASS, UsageContext.OPENAI_BATCH_RUNNER)
        if is_offline and config.speculative_config:
            config.speculative_config.volley_is_offline = True
        return config

    return create


PATCH = Patch(
    name="usage",
    target="vllm.engine.arg_utils:EngineArgs.create_engine_config",
    parameters=("self", "usage_context", "headless"),
    backends=(*OWN_PLATFORMS, "vllm-ascend"),
    why="No hook runs in the API server unless VLLM_PLUGINS names it. No config says who asked.",
    remove_when="The engine's config holds its usage context, and a plugin can add middleware.",
    replace=_by_usage,
)
