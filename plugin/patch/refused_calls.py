"""Refuses an engine's calls that the backend cannot serve, before they change anything."""

import functools
from typing import Any

from .base import Patch


def _refusing(name: str, method: Any, limits: Any) -> Any:
    from ..guards import RequestRefused

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if name == "sleep" and not (args[0] if args else kwargs.get("level", 1)):
            return method(self, *args, **kwargs)  # Level 0 only pauses the scheduler.
        raise RequestRefused(limits.refusal(*limits.refused_calls[name]))

    return call


def _with_refusals(engine: Any) -> Any:
    from vllm.platforms import current_platform

    limits = current_platform.limits
    for name in limits.refused_calls.keys() & vars(engine).keys():
        setattr(engine, name, _refusing(name, getattr(engine, name), limits))
    return engine


SERVER, OFFLINE = (
    Patch(
        name=f"refused_calls.{name}",
        target=f"vllm.v1.engine.{target}",
        parameters=None,
        backends=("cpu", "ascend"),
        why="The engine aborts its requests and pauses before the worker can refuse, and stays so.",
        remove_when="The engine asks the platform first.",
        replace=_with_refusals,
    )
    for name, target in (("server", "async_llm:AsyncLLM"), ("offline", "llm_engine:LLMEngine"))
)
