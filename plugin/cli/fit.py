"""Whether a target and a drafter fit each other, the layout and memory, from their configs."""

import math
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import pydantic
import torch
from vllm import EngineArgs
from vllm.platforms import current_platform

from ..backends.cpu import memory
from ..spec_decode import formats
from .doctor import Finding

# A model's config, its parallel config, and what knows the shapes of its weights.
Part = tuple[Any, Any, formats.Format]


def check(args: Namespace) -> Iterator[Finding]:
    names = "tensor_parallel_size", "data_parallel_size", "max_model_len"
    settings = {name: getattr(args, name) for name in names}
    spec = {"method": "volley", "model": args.draft} if args.draft else None
    try:
        config = EngineArgs(args.target, speculative_config=spec, **settings).create_engine_config()
    except (ValueError, OSError, RuntimeError) as error:
        problem = str(error)
        if isinstance(error, pydantic.ValidationError):
            problem = " ".join(part["msg"].removeprefix("Value error, ") for part in error.errors())
        yield Finding("models", "config", " ".join(problem.split()), ok=False)
        return

    target = config.model_config
    yield Finding("models", "target", f"{target.architecture}, {target.max_model_len} tokens")
    parts: list[Part] = [(target, config.parallel_config, formats.LanguageModel(target.hf_config))]
    if spec := config.speculative_config:
        draft, parallel = spec.draft_model_config, spec.draft_parallel_config
        kind = formats.recognise(draft.hf_config)
        layout = f"K up to {spec.num_speculative_tokens}, draft TP {parallel.tensor_parallel_size}"
        yield Finding("models", "drafter", f"{kind.name}, {layout}; its vocabulary fits")
        parts.append((draft, parallel, kind))
    yield _memory(config, parts)


def _memory(config: Any, parts: list[Part]) -> Finding:
    """The least that a worker needs: its weights, and a cache for one request of full length."""
    weights = cache = 0
    for model, parallel, kind in parts:
        if model.quantization or not (shapes := kind.weight_shapes(())):
            return Finding("models", "memory", f"not checked: the size of {model.model} is unknown")
        shards = parallel.tensor_parallel_size
        shards *= parallel.data_parallel_size if model.is_moe else 1
        weights += sum(map(math.prod, shapes.values())) * model.dtype.itemsize // shards
        if kind.needs.kv_cache:
            heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
            token = heads * model.get_head_size() * (1 if model.use_mla else 2)
            cache += token * config.model_config.max_model_len * model.dtype.itemsize

    workers = config.parallel_config.world_size_across_dp
    if current_platform.device_type == "cpu":
        free = memory.measure().share(workers).free
    elif workers > (count := current_platform.device_count()):
        detail = f"The layout needs {workers} devices, and {count} are visible."
        return Finding("models", "layout", detail, False, "Lower the parallel sizes")
    else:
        free, _ = torch.accelerator.get_memory_info()
    needs = f"{weights / memory.GIB:.1f} GiB of weights and {cache / memory.GIB:.1f} of cache"
    detail = f"a worker needs about {needs}, and has {free / memory.GIB:.1f} free"
    if weights + cache <= free:
        return Finding("models", "memory", detail)
    fix = "Lower --max-model-len" if weights < free else "Choose a smaller model, or more devices"
    return Finding("models", "memory", detail, False, fix)
