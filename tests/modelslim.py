"""Writes checkpoints with ModelSlim's own rounding and saver. `quantized.modelslim` runs this."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from msmodelslim import ir
from msmodelslim.core.quant_service.modelslim_v1.save import ascendv1
from msmodelslim.ir.api import calculate_qparam, dequantize, quantize
from msmodelslim.ir.qal import QDType, QScope, QStorage
from safetensors.torch import load_file, save_file
from torch import nn

from tests.quantized import linear_layers

LAYERS = {
    "W8A8": ir.W8A8StaticFakeQuantLinear,
    "W8A8_DYNAMIC": ir.W8A8DynamicPerChannelFakeQuantLinear,
    "W4A8_DYNAMIC": ir.W4A8DynamicFakeQuantLinear,
}
SAVE = dict(zip(LAYERS, ("w8a8_static", "w8a8_dynamic_per_channel", "w4a8_dynamic"), strict=True))


def write(source, folder, kinds, shifts_norms=False):
    """Makes `folder`/quantized and `folder`/floats. kinds: by a part of a layer's name."""
    floats, out = load_file(Path(source, "model.safetensors")), Path(folder, "quantized")
    out.mkdir(parents=True)
    config = ascendv1.AscendV1Config(save_directory=str(out))
    saver = ascendv1.AscendV1Saver(nn.Module(), config, SimpleNamespace())
    saver._global_torch_dtype_is_bf16 = not shifts_norms  # The two store `deq_scale` differently.
    rest, ends = dict(floats), (torch.tensor(-4.6), torch.tensor(5.4))
    inputs = calculate_qparam(*ends, QDType.INT8, QScope.PER_TENSOR, False)
    for name, layer in linear_layers(floats).items():
        kind = next(kind for part, kind in kinds.items() if part in name)
        weight, dtype = layer.weight.data.T, QDType.INT4 if "W4" in kind else QDType.INT8
        scales = calculate_qparam(weight.amin(0), weight.amax(0), dtype, QScope.PER_CHANNEL, True)
        codes = quantize(QStorage(QDType.FLOAT, weight), scales)
        floats[f"{name}.weight"] = rounded = dequantize(codes, scales).value.T.contiguous()
        del rest[f"{name}.weight"]
        bias = rest.pop(f"{name}.bias", None)
        # It adds to a norm's outputs what the layers after it take away again.
        if shifts_norms and name.endswith(("gate_proj", "up_proj")):
            shift = torch.linspace(-0.5, 0.5, len(weight))
            rest[f"{name.split('.mlp')[0]}.post_attention_layernorm.bias"] = shift
            bias = -rounded @ shift
        getattr(saver, f"on_{SAVE[kind]}")(name, LAYERS[kind](inputs, scales, codes.T, bias))
    for name, tensor in rest.items():
        saver.write_tensor(name, "FLOAT", tensor)
    saver.json_writer.close()
    saver.safetensors_writer.close()
    for file in Path(source).glob("*.json"):
        shutil.copy(file, out)
    save_file(floats, shutil.copytree(source, Path(folder, "floats")) / "model.safetensors")


with torch.no_grad():
    for job in json.loads(sys.argv[1]):
        write(*job)
