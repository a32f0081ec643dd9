"""Whether an engine would start with a target and a drafter. It follows the engine's own steps."""

import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pydantic
import torch
from vllm import EngineArgs
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from .. import runtime
from ..advice import serve_command
from ..backends.base.quantization.config import stored_bytes
from ..backends.cpu import memory
from ..spec_decode.config import candidates, heads
from ..spec_decode.config import spec as draft_spec
from ..spec_decode.worker import weights
from . import dry_run, engine
from .doctor import NOT_CHECKED, Finding

WEIGHT_FILES = (".safetensors", ".bin", ".pt")
SIZES = ("tensor_parallel_size", "data_parallel_size", "max_model_len")


def check(args: Namespace) -> Iterator[Finding]:
    try:
        config = configure(args)
    except Exception as error:  # vLLM refuses with many types, assertions among them.
        yield _failure("config", error)
        return
    yield from _describe(config)
    if not config.speculative_config:
        yield from _candidates(config, args)
    try:
        cached_tokenizer_from_config(config.model_config)
    except Exception as error:
        yield _failure("target's tokenizer", error)
    try:
        runtime.start_worker()
        with dry_run.first_worker(config):
            yield from _in_a_worker(config)
    except Exception as error:
        yield _failure("layers", error)


def _in_a_worker(config: VllmConfig) -> Iterator[Finding]:
    target, spec = dry_run.build_target(config), config.speculative_config
    has_drafter = dry_run.has_drafter(config)
    models = [target, dry_run.build_drafter(config)] if has_drafter else [target]
    current_platform.update_block_size_for_backend(config)
    layers = get_kv_cache_layer_configs(config).values()
    cache_bytes = sum(layer.max_memory_usage_bytes(config) for layer in layers)
    weight_bytes = sum(stored_bytes(weight) for model in models for weight in model.parameters())
    yield Finding("models", "layers", "the backend takes them all")

    # Safetensors files are mapped, and a copy to the meta device reads nothing.
    load = partial(get_model_loader(config.load_config).load_weights, target, config.model_config)
    yield _weights("target", config.model_config, load)
    if has_drafter:
        yield _weights(
            "drafter", spec.draft_model_config, partial(_load_drafter, config, models[1])
        )
    stages = config.parallel_config.pipeline_parallel_size
    yield _memory(config, weight_bytes // stages, cache_bytes // stages)


def _load_drafter(config: VllmConfig, drafter: torch.nn.Module) -> None:
    spec = config.speculative_config
    if heads.is_adopted(spec):
        weights.check_mtp(config)
    elif (found := draft_spec.find(spec)) and found.format:
        weights.check(found.format, config)
        if not spec.draft_model_config.quantization:
            return
    get_model_loader(get_draft_load_config(config)).load_weights(drafter, spec.draft_model_config)


def configure(args: Namespace) -> VllmConfig:
    refused = {name: engine.REFUSED[name] for name in ("model", "hf_token")}
    if args.draft:
        refused |= dict.fromkeys(engine.SPECULATION, "Give it or --draft, not both")
    arguments = {name: getattr(args, name) for name in SIZES} | engine.parse(
        args.engine_flags, refused
    )
    if args.draft:
        arguments["speculative_config"] = {"method": "volley", "model": args.draft}
    arguments["safetensors_load_strategy"] = "lazy"  # Or files on a network drive are read whole.
    return EngineArgs(args.target, **arguments).create_engine_config()


def _failure(name: str, error: Exception) -> Finding:
    # A bare assertion says nothing but its own line.
    problem = str(error) or f"Stopped at `{traceback.extract_tb(error.__traceback__)[-1].line}`."
    if isinstance(error, pydantic.ValidationError):
        problem = " ".join(part["msg"].removeprefix("Value error, ") for part in error.errors())
    detail = " ".join(" ".join([problem, *getattr(error, "__notes__", ())]).split())
    # A layer that computes with its weights cannot be built without them, yet it may run.
    if isinstance(error, dry_run.NeedsData):
        return Finding("models", name, f"{NOT_CHECKED}: {detail}")
    return Finding("models", name, detail, ok=False)


def _describe(config: VllmConfig) -> Iterator[Finding]:
    target = config.model_config
    yield Finding("models", "target", f"{target.architecture}, {target.max_model_len} tokens")
    if (spec := config.speculative_config) and not draft_spec.in_use(config):
        yield Finding("models", "drafter", f"vLLM's own {spec.method}")
    elif spec:
        found = draft_spec.of(spec)
        detail = f"{found.name}, K up to {spec.num_speculative_tokens}"
        if dry_run.has_drafter(config):
            detail += f", draft TP {spec.draft_parallel_config.tensor_parallel_size}"
        if found.format:
            token_map = found.format.token_map
            detail += f"; {token_map.describe()}" if token_map else "; its vocabulary fits"
        yield Finding("models", "drafter", detail)


def _candidates(config: VllmConfig, args: Namespace) -> Iterator[Finding]:
    """In the order in which `"model": "auto"` tries them."""
    for model, what in candidates.of(config.model_config):
        spec = {"method": "volley", "model": model}
        command = serve_command(args.target, engine.flags_of(args), spec)
        yield Finding("models", "candidate", f"{what}: {command}")


def _weights(role: str, model: ModelConfig, load: Callable[[], None]) -> Finding:
    """Checks the files that are in a local folder. It downloads none."""
    name = f"{role}'s weights"
    if not any(file.suffix in WEIGHT_FILES for file in Path(model.model).glob("*")):
        return Finding("models", name, f"{NOT_CHECKED}: they are not in a local folder")
    try:
        with dry_run.DetectMissingData():
            load()
    except Exception as error:
        return _failure(name, error)
    return Finding("models", name, "fit its config")


def _memory(config: VllmConfig, weight_bytes: int, cache_bytes: int) -> Finding:
    """The least that a worker needs: its weights, and a cache for one request of full length."""
    workers = config.parallel_config.world_size_across_dp
    if current_platform.device_type == "cpu":
        total, free = memory.measure().share(workers)
        left = memory.Memory(total, free - weight_bytes)
        room = memory.kv_cache_bytes(
            left,
            requested=config.cache_config.kv_cache_memory_bytes,
            utilization=config.cache_config.gpu_memory_utilization,
            in_use=weight_bytes,
            one_request=cache_bytes,
            max_requests=1,
        )
    elif workers > (count := current_platform.device_count()):
        detail = f"The layout needs {workers} devices, and {count} are visible."
        return Finding("models", "layout", detail, False, "Lower the parallel sizes")
    else:
        free, total = torch.accelerator.get_memory_info()
        budget = total * config.cache_config.resolved_gpu_memory_utilization
        if budget > free:
            detail = f"vLLM takes {_gib(budget)} of a device by default, and {_gib(free)} is free."
            fix = "Free the device, or serve with a lower --gpu-memory-utilization"
            return Finding("models", "memory", detail, False, fix)
        room = config.cache_config.kv_cache_memory_bytes or int(budget) - weight_bytes

    needs = f"{_gib(weight_bytes)} of weights and {_gib(cache_bytes)} of cache"
    detail = f"a worker needs about {needs}, and has {_gib(free)} free"
    if cache_bytes <= room:
        return Finding("models", "memory", detail)
    fix = "Lower --max-model-len" if room > 0 else "Choose a smaller model, or more devices"
    return Finding("models", "memory", detail, False, fix)


def _gib(size: float) -> str:
    return f"{size / memory.GIB:.1f} GiB"
