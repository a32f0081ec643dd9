"""Goes through a checkpoint, and presents each quantized matrix as one unquantized weight."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ....checkpoints import load_weights
from ....runtime import with_progress
from .readers import Matrix, Scheme, Stored, misfit, stacked_mxfp4

# A layer that has one of these is quantized.
SIGNS = {"qweight", "qzeros", "weight_packed", "weight_scale", "weight_scale_inv", "deq_scale"}
# Calibration for what stays in 16 bits here, or is rounded more finely than it was calibrated.
CALIBRATION = {"input_scale", "input_zero_point", "output_scale", "activation_scale", "kv_scale"}
CALIBRATION |= {f"{it}_{part}" for it in "qkv" for part in ("scale", "zero_point")}
CALIBRATION |= {"kv_cache_scale", "kv_cache_offset", "input_global_scale"}
# ModelSlim keeps more of attention's in layers of these names.
CALIBRATING_LAYERS = {"fa_q", "fa_k", "fa_v"}
MISTRAL_NAMES = {"qscale_weight": "weight_scale", "qscale_act": "input_scale"}
# A mapped file stays in memory as far as it has been read, so it is mapped afresh this often.
MOST_MAPPED_BYTES = 1 << 28


class Source(NamedTuple):
    name: str
    matrix: Matrix


def placeholder(source: Source, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(source.matrix.outputs, source.matrix.inputs, dtype=dtype, device="meta")
    vars(tensor.untyped_storage())["source"] = source
    return tensor


def source_of(tensor: Tensor) -> Source | None:
    """For a placeholder, or any view of one."""
    return getattr(tensor.untyped_storage(), "source", None) if tensor.is_meta else None


class Checkpoint:
    def __init__(
        self, files: Sequence[str], is_safetensors: bool, schemes: Sequence[Scheme], role: str
    ) -> None:
        self.is_safetensors, self.schemes, self.role = is_safetensors, schemes, role
        self.opened: dict[str, dict[str, Tensor]] = {}
        self.mapped_bytes = 0
        self.homes = {name: file for file in files for name in self._open(file)}
        # The name of the tensor that was handed out last, and the calibration that was left out.
        self.latest = ""
        self.left_out: set[str] = set()

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """A quantized matrix comes as a placeholder on the meta device. See `source_of`."""
        layers: dict[str, dict[str, str]] = defaultdict(dict)
        for name in sorted(self.homes):
            layer, _, part = name.rpartition(".")
            if (last := layer.rpartition(".")[2]) in CALIBRATING_LAYERS:
                self.left_out.add(f"{last}.{part}")
            else:
                layers[layer][MISTRAL_NAMES.get(part, part)] = name
        for layer, names in with_progress(layers.items(), f"Loading the {self.role}'s weights"):
            stored = Stored(layer, {part: self._tensor(name) for part, name in names.items()})
            if stored.unused & {"gate_up_proj_blocks", "down_proj_blocks"}:
                yield from self._stacked_experts(stored, dtype)
            weight = stored.tensors.get("weight")
            if SIGNS & stored.unused or (weight is not None and weight.itemsize == 1):
                stored, matrix = self._read(stored)
                main = next(it for it in ("qweight", "weight_packed", "weight") if it in stored)
                self.latest = names[main]
                yield f"{layer}.weight", placeholder(Source(self.latest, matrix), dtype)
            self.left_out |= stored.unused & CALIBRATION
            for part in sorted(stored.unused - CALIBRATION):
                self.latest, tensor = names[part], stored.tensors[part]
                if tensor.itemsize == 1 and tensor.ndim > 1 and tensor.dtype != torch.bool:
                    stored.refuse(part, "is quantized in a layout that Volley does not read")
                yield self.latest, tensor

    def _stacked_experts(self, stored: Stored, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """gpt-oss stacks a layer's experts. vLLM also takes them one by one, transposed."""
        for theirs, ours in ("gate_up_proj", "w13"), ("down_proj", "w2"):
            self.latest = f"{stored.layer}.{theirs}_blocks"
            for index, (matrix, bias) in enumerate(stacked_mxfp4(stored, theirs)):
                weight = placeholder(Source(self.latest, matrix), dtype)
                yield f"{stored.layer}.{index}.{ours}_weight", weight.T
                yield f"{stored.layer}.{index}.{ours}_bias", bias

    def _read(self, layer: Stored) -> tuple[Stored, Matrix]:
        """By the first of the layer's schemes that fits. If none does, the nearest says why."""
        part = min(SIGNS & layer.unused, default="weight")
        failures = [(99, misfit(f"{layer.layer}.{part}", "has no scheme in the config"))]
        claimant = next((it for it in self.schemes if it.claims and it.claims(layer.layer)), None)
        for scheme in [claimant] if claimant else [it for it in self.schemes if not it.claims]:
            if scheme.reader is None:
                continue
            stored = Stored(layer.layer, layer.tensors)
            try:
                matrix = scheme.reader(stored)
                if stray := stored.unused - CALIBRATION - {"bias"}:
                    stored.refuse(min(stray), f"has no place in this {scheme.name} layer")
                return stored, matrix
            except ValueError as error:
                failures.append((len(stored.unused), error))
        raise min(failures, key=lambda it: it[0])[1]

    def _tensor(self, name: str) -> Tensor:
        if self.mapped_bytes > MOST_MAPPED_BYTES and self.is_safetensors:
            self.opened, self.mapped_bytes = {}, 0
        tensor = self._open(self.homes[name])[name]
        self.mapped_bytes += tensor.nbytes
        return tensor

    def _open(self, file: str) -> dict[str, Tensor]:
        if file not in self.opened:
            self.opened[file] = load_weights(Path(file), self.is_safetensors, self.role)
        return self.opened[file]
