"""The quantization config that vLLM's layers see, whatever the checkpoint or the flags."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from vllm import envs
from vllm.config import ModelConfig
from vllm.config.quantization import QuantSpec, quant_key_name, resolve_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.transformers_utils.repo_utils import file_or_path_exists

from ....checkpoints import MODELSLIM_DESCRIPTION
from ....ops.weight_formats import INT4, INT8, TO_INT8, Rounding
from . import schemes

AT_LOAD = {
    # Finer than its name, since longer groups diverge more than llama.cpp's Q8_0 does.
    "int8_per_channel_static": Rounding(INT8, 32),
    "int8_per_group_32": Rounding(INT8, 32),
    "int4_per_group_32": Rounding(INT4, 32),
    "int4_per_group_32_asym": Rounding(INT4, 32, has_zeros=True),
}
# vLLM applies this one to experts alone, having no kernel for the rest.
ALL_TO_INT8 = "int8_per_channel_weight_only"
# In the config of a saved model, whose head stays in floats since the embeddings may share it.
ROUNDS_HEAD = "volley_int8_head"
# In the names of a vision encoder's layers.
SIGHT = re.compile(r"(^|\.)(visual|vision_\w+|connector|multi_modal_projector)\.")


class Deferred(NamedTuple):
    """Marks a parameter that has no memory until its values are loaded."""

    # What happens to them if the checkpoint has floats.
    rounding: Rounding | None
    # The fewest that a weight may then have.
    bits: int


class Quantization(QuantizationConfig):
    def __init__(self, model: ModelConfig) -> None:
        super().__init__()
        self.method, self.schemes = model.quantization, schemes.of_checkpoint(model)
        self.is_described = bool(model.model_arch_config.quantization_config)
        self.at_load = resolve_quantization_config(self.method, model.quantization_config)
        self.rounds_head = getattr(model.hf_config, ROUNDS_HEAD, False)

    @classmethod
    def of(cls, model: ModelConfig) -> Quantization | None:
        """Also notes in `model` the two cases that vLLM does not take for quantization."""
        if not model.quantization and _is_from_modelslim(model.model, model.revision):
            model.quantization = "ascend"
        if not model.quantization and model.quantization_config:
            model.quantization = "online"
        # An MTP head gets its target's method, but not the config. Its layers have that.
        is_head = model.runner == "draft" and model.quantization == "online"
        return cls(model) if model.quantization and not is_head else None

    def names(self) -> Iterator[str]:
        """Of all that it asks for, as in `Limits.schemes`."""
        yield from (scheme.name for scheme in self.schemes)
        if (args := self.at_load) is None:
            if self.method == "online":
                yield "online with no --quantization-config"
            elif not (self.schemes or self.is_described):
                yield f"{self.method} at load"
            return
        for given in filter(None, (args.linear, args.moe, *(args.targets or {}).values())):
            yield f"{_weight_name(given)} at load"

    def rounding(self, prefix: str, kind: str) -> Rounding | None:
        """For a layer whose checkpoint has floats. kind: `linear`, `moe` or `head`."""
        from vllm.model_executor.layers.quantization.online import base

        if kind == "head" and self.rounds_head:
            return TO_INT8
        if SIGHT.search(prefix):  # It runs once for a picture, and a small one rounds badly.
            return None
        args, fused = self.at_load, self.packed_modules_mapping
        if args is None or base.should_ignore_layer(prefix, args.ignore, fused, use_fnmatch=True):
            return None
        if args.targets is not None:
            found = base._find_matching_targets(prefix, args.targets, fused)
            return AT_LOAD[_weight_name(args.targets[found[0]])] if found else None
        given = args.moe if kind == "moe" else args.linear
        if given is None and self.method != ALL_TO_INT8:
            return None
        # No later layer averages out the error of a head, so it keeps 8 bits.
        if kind == "head":
            return TO_INT8
        return AT_LOAD["int8_per_channel_static" if given is None else _weight_name(given)]

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        """vLLM's own for unquantized weights, so that its loaders work as they do for those."""
        from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        if isinstance(layer, RoutedExperts):
            method, kind = UnquantizedFusedMoEMethod(layer.moe_config), "moe"
        elif isinstance(layer, LinearBase):
            method, kind = UnquantizedLinearMethod(), "linear"
        else:
            return None
        # Routers are small and sensitive, and latent attention takes its projection apart.
        if prefix.rpartition(".")[2] not in ("gate", "router", "kv_b_proj"):
            rounding = self.rounding(prefix, kind)
            bits = [it.bits for it in self.schemes] or [rounding.format.bits if rounding else 16]
            _defer(method, Deferred(rounding, min(bits)))
        return method

    def get_name(self) -> Any:
        return "volley"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Quantization:
        raise NotImplementedError("Use `Quantization.of`.")


def _is_from_modelslim(name: str, revision: str | None) -> bool:
    """Such checkpoints are published on ModelScope, so no other hub is asked."""
    may_be = envs.VLLM_USE_MODELSCOPE or Path(name).exists()
    return may_be and file_or_path_exists(name, MODELSLIM_DESCRIPTION, revision)


def _weight_name(given: str | QuantSpec) -> str:
    if isinstance(given, str):
        return "int8_per_channel_static" if given == ALL_TO_INT8 else given
    name = str(quant_key_name(given.weight))
    return name + " with a Hadamard rotation" * bool(given.hadamard_size)


def _defer(method: Any, mark: Deferred) -> None:
    def create_weights(layer: nn.Module, *args: Any, **kwargs: Any) -> None:
        with torch.device("meta"):
            type(method).create_weights(method, layer, *args, **kwargs)
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if name.endswith("weight"):
                vars(parameter)["deferred"] = mark
            elif name.endswith("_bias"):  # Experts make theirs here too.
                real = nn.Parameter(torch.zeros(parameter.shape, dtype=parameter.dtype), False)
                vars(real).update(vars(parameter))
                setattr(layer, name, real)

    method.create_weights = create_weights


def stored_bytes(parameter: nn.Parameter) -> int:
    """At least what it takes once loaded."""
    mark = getattr(parameter, "deferred", None)
    return parameter.numel() * mark.bits // 8 if mark else parameter.nbytes
