"""What a checkpoint's config says of how its layers are stored."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from vllm.config import ModelConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from . import modelslim, readers
from .readers import Scheme


def of_checkpoint(model: ModelConfig) -> list[Scheme]:
    """Includes those that cannot be read, so that the backend can refuse them by name."""
    config = model.model_arch_config.quantization_config
    method = (config["quant_method"] if config else model.quantization or "").lower()
    try:
        if method == "ascend":
            return list(modelslim.schemes(_file(model, modelslim.DESCRIPTION)))
        if "gptq" in method:
            return list(_gptq(config or _file(model, "quantize_config.json")))
        if "awq" in method:
            return [_awq(config or _file(model, "quant_config.json"))]
    except KeyError as error:
        raise ValueError(f"Its {method} config lacks {error}. Download it again.") from None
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
    version = config.get("checkpoint_format") or config.get("format") or "gptq"
    # `dynamic` changes the settings of some layers.
    for own in (config, *(config | it for it in (config.get("dynamic") or {}).values())):
        bits, size = own["bits"], max(own["group_size"], 0)
        name = "GPTQ" + f" of {bits} bits" * (bits not in readers.BY_BITS)
        name += f" in the {version} format" * (version not in ("gptq", "gptq_v2"))
        settings = {"symmetric": own.get("sym", True), "is_v1": version == "gptq"}
        settings |= {"bits": bits, "group_size": size, "ordered": own.get("desc_act") and size}
        yield Scheme(name, bits, partial(readers.gptq, **settings))


def _awq(config: dict[str, Any]) -> Scheme:
    bits = config.get("w_bit") or config["bits"]
    size = max(config.get("q_group_size") or config["group_size"], 0)
    version = (config.get("version") or config.get("format") or "gemm").lower()
    name = "AWQ" + f" of {bits} bits" * (bits != 4) + f" for {version}" * (version != "gemm")
    return Scheme(name, bits, partial(readers.awq, group_size=size))


def _fp8(config: dict[str, Any]) -> Iterator[Scheme]:
    name = "FP8" if config.get("fmt", "e4m3") == "e4m3" else f"FP8 in {config['fmt']}"
    stated = config.get("weight_block_size")
    for block in [tuple(stated)] if stated else [(0, 0), (1, 0)]:
        reader = partial(readers.bytes_in_blocks, dtype=torch.float8_e4m3fn, block=block)
        yield Scheme(name, 8, reader)


def _compressed_tensors(config: dict[str, Any]) -> Iterator[Scheme]:
    from vllm.model_executor.layers.quantization import get_quantization_config

    for part in ("transform", "sparsity"):
        if config.get(f"{part}_config"):
            yield Scheme(f"compressed-tensors with a {part} config")
            return
    # The library's parser now refuses activation order, which its older checkpoints have.
    config = copy.deepcopy(config)
    weights = [group.get("weights") or {} for group in config.get("config_groups", {}).values()]
    ordered = {it.pop("actorder", None) for it in weights} <= {True, "group", "dynamic"}
    parsed: Any = get_quantization_config("compressed-tensors").from_config(config)
    for group in parsed.target_scheme_map.values():
        is_packed = (group["format"] or parsed.quant_format) == "pack-quantized"
        yield _config_group(group["weights"], group["input_activations"], is_packed, ordered)


def _config_group(weights: Any, inputs: Any, is_packed: bool, ordered: bool) -> Scheme:
    bits, size, strategy = weights.num_bits, weights.group_size or 0, weights.strategy
    block: Any = tuple(weights.block_structure or (strategy != "tensor", max(size, 0)))
    in_blocks = partial(readers.bytes_in_blocks, block=block)
    if weights.type == "float":
        if bits == 8 and "group" not in strategy:
            return Scheme("FP8", 8, partial(in_blocks, dtype=torch.float8_e4m3fn))
        name = f"{'NV' if strategy == 'tensor_group' else 'MX'}FP{bits}"
        return Scheme(name, bits, readers.mxfp4)
    name = f"compressed-tensors W{bits}A{inputs.num_bits if inputs else 16}"
    if is_packed and not inputs:
        settings = {"bits": bits, "group_size": block[1], "symmetric": weights.symmetric}
        return Scheme(name, bits, partial(readers.packed_integers, **settings, ordered=ordered))
    name += " with zero points" * (not weights.symmetric) + " by group" * bool(inputs and block[1])
    name += " without packing" * (bits < 8 and not inputs)
    is_static = bool(inputs) and not inputs.dynamic
    return Scheme(name, bits, partial(in_blocks, dtype=torch.int8, is_static=is_static), is_static)
