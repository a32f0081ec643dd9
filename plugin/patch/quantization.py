"""Sends quantized models to `backends.quantization`."""

import functools
from typing import Any

from .base import Patch


def _one_config(_: Any) -> Any:
    def get_quantization_config(model_config: Any, load_config: Any) -> Any:
        from ..backends.base.limits import about
        from ..backends.base.quantization.config import Quantization

        with about(model_config):
            return Quantization.of(model_config)

    return staticmethod(get_quantization_config)


def _with_deferred_weights(load: Any) -> Any:
    @functools.wraps(load)
    def load_weights(self: Any, model: Any, model_config: Any) -> None:
        from ..backends.base.limits import about
        from ..backends.base.quantization import loading

        if not loading.is_needed(model, model_config):
            return load(self, model, model_config)
        with about(model_config):
            return loading.load(self, model, model_config)

    return load_weights


CONFIG = Patch(
    name="quantization.config",
    target="vllm.config.vllm:VllmConfig._get_quantization_config",
    parameters=("model_config", "load_config"),
    backends=("cpu", "ascend"),
    why="vLLM's configs refuse activation order, and choose methods that call CUDA's kernels.",
    remove_when="Its kernel hooks reach experts, AWQ, activation order and rounding at load.",
    replace=_one_config,
)
LOADING = Patch(
    name="quantization.loading",
    target="vllm.model_executor.model_loader.default_loader:DefaultModelLoader.load_weights",
    parameters=("self", "model", "model_config"),
    backends=("cpu", "ascend"),
    why="A plugin can add a load format, but cannot change what the default one hands to a model.",
    remove_when="`quantization.config` goes.",
    replace=_with_deferred_weights,
    process="worker",
)
KV_CACHE = Patch(
    name="quantization.kv_cache",
    target="vllm.engine.arg_utils:resolve_kv_cache_dtype_string",
    parameters=("kv_cache_dtype", "model_config"),
    backends=("cpu", "ascend"),
    why="With `auto`, vLLM takes an FP8 KV cache from a ModelOpt checkpoint, and these have none.",
    remove_when="It asks the platform.",
    replace=lambda _: lambda kv_cache_dtype, model_config: kv_cache_dtype,
)
