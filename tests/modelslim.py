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


def rotate(floats):
    """As its offline QuaRot does to a Qwen3: merges each norm's gain, and turns the stream."""
    torch.manual_seed(0)
    matrix = torch.linalg.qr(torch.randn(2 * floats["model.norm.weight"].shape)).Q.contiguous()
    norms = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "input_layernorm")
    norms |= dict.fromkeys(("gate_proj", "up_proj"), "post_attention_layernorm")
    for name, weight in floats.items():
        *path, kind, _ = name.split(".")
        if kind in ("o_proj", "down_proj"):
            weight.copy_(matrix.T @ weight)
        elif weight.ndim == 2:
            norm = ".".join([*path[:3], norms[kind]]) if kind in norms else "model.norm"
            gain = 1 if kind == "embed_tokens" else floats[f"{norm}.weight"]
            weight.copy_(weight * gain @ matrix)
    for name, weight in floats.items():
        if name.endswith(("layernorm.weight", "model.norm.weight")):
            weight.fill_(1)
    return matrix


def add_kv_scales(saver):
    attention, ones = "model.layers.0.self_attn", torch.ones(2, 32)
    cache = SimpleNamespace(kv_cache_scale=ones.flatten(), kv_cache_offset=0 * ones.flatten())
    saver.on_dynamic_cache(f"{attention}.key_states", cache)
    scheme = SimpleNamespace(dtype=QDType.INT8, scope=QScope.PER_HEAD)
    heads = SimpleNamespace(input_scale=ones[:, 0].clone(), x_q_scheme=scheme)
    saver.on_int8_activation_per_head(f"{attention}.fa_q", heads)


def write(source, folder, kinds, shifts_norms=False, is_rotated=False):
    """Makes `folder`/quantized and `folder`/floats. kinds: by a part of a layer's name."""
    floats, out = load_file(Path(source, "model.safetensors")), Path(folder, "quantized")
    out.mkdir(parents=True)
    config = ascendv1.AscendV1Config(save_directory=str(out))
    saver = ascendv1.AscendV1Saver(nn.Module(), config, SimpleNamespace())
    saver._global_torch_dtype_is_bf16 = not shifts_norms  # The two store `deq_scale` differently.
    add_kv_scales(saver)
    if is_rotated:
        info = ir.QuarotOfflineRotationInfo(global_rotation=rotate(floats))
        saver.on_quarot_extra_info_wrapper("", SimpleNamespace(rotation_info=info))
        scopes = {name: it.model_dump() for name, it in saver.json_optional_infos.items()}
        saver.json_writer.write("optional", scopes)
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
