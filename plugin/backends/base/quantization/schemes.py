"""What a checkpoint's config says of how its layers are stored."""

import copy
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from vllm.config import ModelConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from ....checkpoints import MODELSLIM_DESCRIPTION
from . import modelslim, readers
from .readers import Scheme

# The CPU's kernels take 32 inputs at a time, so each group of 16 is padded to that.
NVFP4 = Scheme("NVFP4", 8, readers.nvfp4)


def of_checkpoint(model: ModelConfig) -> list[Scheme]:
    """Includes those that cannot be read, so that the backend can refuse them by name."""
    config = model.model_arch_config.quantization_config
    method = (config["quant_method"] if config else model.quantization or "").lower()
    try:
        if method == "ascend":
            return list(modelslim.schemes(_file(model, MODELSLIM_DESCRIPTION)))
        if method.startswith("modelopt") and config:
            return list(_modelopt(config.get("quantization", config)))
        if method == "auto-round":
            return list(_auto_round(config))
        if "gptq" in method:
            return list(_gptq(config or _file(model, "quantize_config.json")))
        if "awq" in method:
            return [_awq(config or _file(model, "quant_config.json"))]
    except KeyError as error:
        raise ValueError(f"Its {method} config lacks {error}. Download it again.") from None
    except re.error as error:
        raise ValueError(
            f"Its {method} config has a faulty pattern: {error}. Correct it."
        ) from None
    if not config:
        return []
    if method == "compressed-tensors":
        return list(_compressed_tensors(config))
    if method in ("mxfp4", "gpt_oss_mxfp4"):
        return [Scheme("MXFP4", 4, readers.mxfp4)]
    return list(_fp8(config)) if method == "fp8" else [Scheme(method)]


def _file(model: ModelConfig, name: str) -> dict[str, Any]:
    if (content := get_hf_file_to_dict(name, model.model, model.revision)) is None:
        raise ValueError(
            f"It has no {name}, so it is not quantized with {model.quantization}. "
            "Drop --quantization, or choose a checkpoint that is."
        )
    return content


def _gptq(config: dict[str, Any]) -> Iterator[Scheme]:
    """`dynamic` maps a pattern to the settings of the layers that it matches, or to none."""
    for key in ("adapter", "rotation"):  # GPTQModel applies these as the model runs.
        if config.get(key):
            yield Scheme(f"GPTQ with its {key}")
    for pattern, changes in (config.get("dynamic") or {}).items():
        claims = re.compile(re.sub("^[+-]:", "", pattern)).match
        if pattern.startswith("-:") or changes is False:
            yield Scheme("GPTQ", claims=claims)  # It has no reader, since those layers are floats.
        else:
            yield _gptq_scheme(config | changes)._replace(claims=claims)
    yield _gptq_scheme(config)


def _gptq_scheme(config: dict[str, Any]) -> Scheme:
    version = config.get("checkpoint_format") or config.get("format") or "gptq"
    bits, size = config["bits"], max(config["group_size"], 0)
    name = "GPTQ" + f" of {bits} bits" * (bits not in readers.BY_BITS)
    name += f" in the {version} format" * (version not in ("gptq", "gptq_v2"))
    settings = {"symmetric": config.get("sym", True), "is_v1": version == "gptq"}
    settings |= {"bits": bits, "group_size": size, "ordered": config.get("desc_act") and size}
    return Scheme(name, bits, partial(readers.gptq, **settings))


def _awq(config: dict[str, Any]) -> Scheme:
    bits = config.get("w_bit") or config["bits"]
    size = max(config.get("q_group_size") or config["group_size"], 0)
    version = (config.get("version") or config.get("format") or "gemm").lower()
    name = "AWQ" + f" of {bits} bits" * (bits != 4) + f" for {version}" * (version != "gemm")
    return Scheme(name, bits, partial(readers.awq, group_size=size))


def _auto_round(config: dict[str, Any]) -> Iterator[Scheme]:
    """It packs as GPTQ or AWQ does. `extra_config` maps a name or a pattern to other settings."""
    packing = config.get("packing_format") or config.get("backend") or "auto_round:auto_gptq"

    def scheme(own: dict[str, Any]) -> Scheme:
        if own["bits"] >= 16:
            return Scheme("AutoRound")  # It has no reader, since those layers are floats.
        if (kind := own.get("data_type") or "int") != "int" or (own.get("act_bits") or 16) < 16:
            return Scheme(f"AutoRound in {kind} with inputs of {own.get('act_bits') or 16} bits")
        # Only when it packs for AutoGPTQ does it store each zero point less one.
        is_v1 = "gptq" in packing and "gptqmodel" not in packing
        layout = {
            "checkpoint_format": "gptq" if is_v1 else "gptq_v2",
            "version": "gemm",
        }
        found = (_awq if "awq" in packing else _gptq_scheme)(own | layout)
        return found._replace(name=re.sub("GPTQ|AWQ", "AutoRound", found.name))

    for name, changes in (config.get("extra_config") or {}).items():
        claims = re.compile(name if set(name) & set("*+?^$[(|\\") else f"{re.escape(name)}$").search
        yield scheme(config | changes)._replace(claims=claims)
    yield scheme(config)


def _modelopt(config: dict[str, Any]) -> Iterator[Scheme]:
    algorithm = str(config["quant_algo"]).upper()
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        yield from _fp8({})
    elif algorithm in ("NVFP4", "W4A16_NVFP4"):
        yield NVFP4
    else:
        yield Scheme(f"ModelOpt's {algorithm}")


def _fp8(config: dict[str, Any]) -> Iterator[Scheme]:
    is_e4m3 = re.fullmatch("(float8_|fp8_)?e4m3(fn)?", (config.get("fmt") or "e4m3").lower())
    name = "FP8" if is_e4m3 else f"FP8 in {config['fmt']}"
    stated = config.get("weight_block_size")
    for block in [tuple(stated)] if stated else [(0, 0), (1, 0)]:
        reader = partial(readers.bytes_in_blocks, dtype=torch.float8_e4m3fn, block=block)
        yield Scheme(name, 8, reader)


def _compressed_tensors(config: dict[str, Any]) -> Iterator[Scheme]:
    from vllm.model_executor.layers.quantization import get_quantization_config

    config = copy.deepcopy(config)
    transforms, sparsity = (
        config.pop(f"{it}_config", None) or {} for it in ("transform", "sparsity")
    )
    if transforms.get("config_groups", transforms):
        yield Scheme("compressed-tensors with a transform config")
        return
    if sparsity.get("format", "dense") != "dense":  # A dense format stores the zeros too.
        yield Scheme(f"compressed-tensors in the {sparsity['format']} format")
        return
    groups = [it for it in (config.get("config_groups") or {}).values() if it.get("weights")]
    by_name, by_pattern, by_class = [], [], []
    for group in groups:
        # The library's parser now refuses activation order, which its older checkpoints have.
        ordered = group["weights"].pop("actorder", None) in (True, "group", "dynamic")
        alone = config | {"config_groups": {"group": group}}
        parsed: Any = get_quantization_config("compressed-tensors").from_config(alone)
        for target, own in parsed.target_scheme_map.items():
            is_packed = (own["format"] or parsed.quant_format) == "pack-quantized"
            scheme = _config_group(own["weights"], own["input_activations"], is_packed, ordered)
            if target.startswith("re:"):
                by_pattern.append(scheme._replace(claims=re.compile(target[3:]).match))
            elif target[0].islower():
                by_name.append(scheme._replace(claims=target.__eq__))
            else:
                by_class.append(scheme)
    # The library's own order. Its names are the model's, which a checkpoint may spell otherwise,
    # so where no group names a class, a layer that none claims takes the first that fits.
    named = [*by_name, *by_pattern]
    yield from (*named, *(by_class or (it._replace(claims=None) for it in named)))


def _config_group(weights: Any, inputs: Any, is_packed: bool, ordered: bool) -> Scheme:
    bits, size, strategy = weights.num_bits, weights.group_size or 0, weights.strategy
    block: Any = tuple(weights.block_structure or (strategy != "tensor", max(size, 0)))
    in_blocks = partial(readers.bytes_in_blocks, block=block)
    if weights.type == "float":
        if bits == 8 and "group" not in strategy:
            return Scheme("FP8", 8, partial(in_blocks, dtype=torch.float8_e4m3fn))
        if bits == 4 and strategy == "tensor_group":
            return NVFP4
        name = f"MXFP{bits}"
        return Scheme(name, bits, readers.mxfp4)
    name = f"compressed-tensors W{bits}A{inputs.num_bits if inputs else 16}"
    if is_packed and not inputs:
        settings = {"bits": bits, "group_size": block[1], "symmetric": weights.symmetric}
        return Scheme(name, bits, partial(readers.packed_integers, **settings, ordered=ordered))
    name += " with zero points" * (not weights.symmetric) + " by group" * bool(inputs and block[1])
    name += " without packing" * (bits < 8 and not inputs)
    is_static = bool(inputs) and not inputs.dynamic
    return Scheme(name, bits, partial(in_blocks, dtype=torch.int8, is_static=is_static), is_static)
