"""Writes a checkpoint with the matrices that an engine would quantize at load already quantized.

The format is compressed-tensors' `pack-quantized`, so it fits any CPU and any number of ranks.
"""

import json
import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from ....checkpoints import load_weights
from ....ops.weight_formats import Quantized, Rounding
from ....runtime import with_progress
from .config import ROUNDS_HEAD
from .readers import misfit

# A file is written once it would hold so many bytes, which bounds the memory that this takes.
FILE_BYTES = 1 << 30


def quantized_shapes(model: nn.Module) -> dict[str, tuple[int, int]]:
    """By name in the checkpoint, for a model that was built and loaded with no memory."""
    heights, widths = Counter[str](), {}
    for parameter in model.parameters():
        if (mark := getattr(parameter, "deferred", None)) and mark.rounding:
            for name, values, _ in vars(parameter.untyped_storage())["slot"].pieces.values():
                heights[name] += len(values)
                widths[name] = values.shape[1] if values.stride(1) == 1 else 0
    return {name: (heights[name], width) for name, width in widths.items()}


def _tensors_of(layer: str, matrix: Quantized) -> dict[str, Tensor]:
    codes = F.pad(matrix.codes, (0, -matrix.codes.shape[1] % (32 // matrix.format.bits)))
    if matrix.format.bits == 4:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    narrow = matrix.scales.bfloat16()
    return {
        f"{layer}.weight_packed": codes.contiguous().view(torch.int32),
        f"{layer}.weight_scale": narrow if narrow.float().equal(matrix.scales) else matrix.scales,
        f"{layer}.weight_shape": torch.tensor(matrix.codes.shape),
    }


def _config(rounding: Rounding, left_out: Sequence[str]) -> dict[str, Any]:
    weights = {"num_bits": rounding.format.bits, "type": "int", "symmetric": True}
    weights |= {"strategy": "group", "group_size": rounding.group_size}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": sorted({"lm_head", *left_out}),
    }


def write(
    files: Sequence[Path],
    out: Path,
    shapes: Mapping[str, tuple[int, int]],
    rounding: Rounding,
    quantize: Callable[[Tensor, Rounding], Quantized],
) -> None:
    """files: the source's weights, which have its other files beside them."""
    pending: dict[str, Tensor] = {}
    homes: dict[str, str] = {}
    left_out = []

    def flush() -> None:
        name = f"model-{len(set(homes.values())) + 1:05}.safetensors"
        save_file(pending, out / name, {"format": "pt"})
        shutil.copymode(out / "config.json", out / name)  # It starts as its owner's alone.
        homes.update(dict.fromkeys(pending, name))
        pending.clear()

    for file in files[0].parent.iterdir():
        if (
            file.suffix in (".json", ".jinja", ".model", ".txt", ".py")
            and ".index" not in file.name
        ):
            shutil.copyfile(file, out / file.name)
    for file in files:
        tensors = load_weights(file, file.suffix == ".safetensors", "model")
        for name, tensor in with_progress(tensors.items(), f"Quantizing {file.name}"):
            if sum(it.nbytes for it in pending.values()) > FILE_BYTES:
                flush()
            layer = name.removesuffix(".weight")
            if name not in shapes:
                pending[name] = tensor.clone(memory_format=torch.contiguous_format)
                left_out += [layer] * (tensor.ndim == 2)
            elif shapes[name] != tensor.shape or layer == name:
                fix = "Serve it with the flags that quantize at load"
                raise misfit(name, "is stacked or transposed, which the format cannot hold", fix)
            elif (matrix := quantize(tensor, rounding)).scales.isfinite().all():
                pending |= _tensors_of(layer, matrix)
            else:
                raise misfit(name, "holds a NaN or an infinity")
    flush()
    index = {"metadata": {}, "weight_map": homes}
    (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    config = json.loads((out / "config.json").read_bytes())
    config |= {"quantization_config": _config(rounding, left_out), ROUNDS_HEAD: True}
    (out / "config.json").write_text(json.dumps(config, indent=2))
