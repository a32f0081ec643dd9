"""Refuses a damaged LoRA adapter where it arrives, and forgets the blocks of a replaced one."""

import functools
import inspect
from typing import Any

from .base import Patch

BACKENDS = "cpu", "ascend"
# It preempts the running requests, since their blocks are among those that must go.
RESET = {"reset_running_requests": True}


def _admission(engine: Any) -> Any:
    from ..guards.adapters import Admission

    return vars(engine).setdefault("volley_adapters", Admission())


def _checking(method: Any) -> Any:
    """`add_request` or `add_lora`, of the offline engine or the server's."""
    is_loading = method.__name__ == "add_lora"
    place = list(inspect.signature(method).parameters).index("lora_request") - 1

    def due(engine: Any, args: Any, kwargs: Any) -> Any:
        adapter = args[place] if place < len(args) else kwargs.get("lora_request")
        is_taken = adapter and engine.vllm_config.lora_config  # vLLM refuses any other.
        return adapter if is_taken and (is_loading or _admission(engine).is_due(adapter)) else None

    def offline(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (adapter := due(self, args, kwargs)):
            return method(self, *args, **kwargs)
        findings = self.collective_rpc(**_admission(self).question(adapter))
        if _admission(self).judge(adapter, findings, is_loading=is_loading):
            self.reset_prefix_cache(**RESET)
        return method(self, *args, **kwargs)

    async def served(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (adapter := due(self, args, kwargs)):
            return await method(self, *args, **kwargs)
        findings = await self.collective_rpc(**_admission(self).question(adapter))
        is_replaced = _admission(self).judge(adapter, findings, is_loading=is_loading)
        if is_replaced and not is_loading:
            await self.reset_prefix_cache(**RESET)
        result = await method(self, *args, **kwargs)
        if is_replaced and is_loading:  # Until now, requests have run on the old weights.
            await self.reset_prefix_cache(**RESET)
        return result

    return functools.wraps(method)(served if inspect.iscoroutinefunction(method) else offline)


def _of_engine(name: str, target: str) -> Patch:
    return Patch(
        name=f"adapter_checks.{name}",
        target=f"vllm.v1.engine.{target}",
        parameters=None,  # They are passed on as they come.
        backends=BACKENDS,
        why="A worker reads an adapter within a step, and cached blocks know only its path.",
        remove_when="A fault there fails only its request, and a block's hash covers the weights.",
        replace=_checking,
    )


REQUEST = _of_engine("request", "llm_engine:LLMEngine.add_request")
LOAD = _of_engine("load", "llm_engine:LLMEngine.add_lora")
SERVED_REQUEST = _of_engine("served_request", "async_llm:AsyncLLM.add_request")
SERVED_LOAD = _of_engine("served_load", "async_llm:AsyncLLM.add_lora")


def _blaming_the_client(load: Any) -> Any:
    from ..guards.adapters import CANNOT_SERVE

    @functools.wraps(load)
    async def load_lora_adapter(*args: Any, **kwargs: Any) -> Any:
        reply = await load(*args, **kwargs)
        if (error := getattr(reply, "error", None)) and CANNOT_SERVE in error.message:
            error.code, error.type = 400, "BadRequestError"
        return reply

    return load_lora_adapter


STATUS = Patch(
    name="adapter_checks.status",
    target="vllm.entrypoints.openai.models.serving:OpenAIServingModels.load_lora_adapter",
    parameters=("self", "request", "base_model_name"),
    backends=BACKENDS,
    why="vLLM answers 500 for any adapter that it finds and cannot load.",
    remove_when="It answers 400 for a validation error.",
    replace=_blaming_the_client,
    process="server",
)
