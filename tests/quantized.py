"""Quantized checkpoints, packed by each format's own tool, beside what they stand for in floats."""

import functools
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import types
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.models import DEEPSEEK, make_tiny

# On two ranks, a share of the 384 inputs cuts through a group of 128.
DENSE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "head_dim": 32}
DENSE |= {"num_attention_heads": 4, "attention_bias": True, "initializer_range": 0.06}
EXPERTS = DEEPSEEK | {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
EXPERTS |= {"moe_intermediate_size": 128, "q_lora_rank": 128, "initializer_range": 0.06}
EXPERTS |= {"kv_lora_rank": max(128, DEEPSEEK["kv_lora_rank"]), "qk_rope_head_dim": 64}
EXPERTS |= {"head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}


@functools.cache
def tools(*packages):
    """Their requirements would downgrade transformers, so they go into a folder of their own."""
    folder = tempfile.TemporaryDirectory()
    command = [Path(sys.executable).with_name("uv"), "pip", "install", "--quiet", "--no-deps"]
    # Only their Python is used, and some are built for no other machine.
    command += ["--python-platform", "x86_64-manylinux_2_28", "--python-version", "3.11"]
    subprocess.run([*command, "--target", folder.name, *packages], check=True)
    return folder


def _from_tool(module):
    """Without its package's `__init__`, which needs an older transformers."""
    top, folder = module.split(".")[0], tools("auto-gptq==0.7.1", "autoawq==0.2.7.post3")
    sys.modules.setdefault(top, types.ModuleType(top)).__path__ = [f"{folder.name}/{top}"]
    return importlib.import_module(module)


def _round(weight, bits, groups, symmetric):
    """Returns the scales and the zero points, and puts the nearest values into `weight`."""
    top, parts = 2**bits - 1, [weight[:, groups == it] for it in groups.unique()]
    low, high = (torch.stack([end(it, 1) for it in parts], 1) for end in (torch.amin, torch.amax))
    if symmetric:
        low, high = -(largest := torch.maximum(-low, high)), largest
    scales = ((high - low) / top).half().float()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    weight.copy_((codes - zeros[:, groups]) * scales[:, groups])
    return scales, zeros


def gptq(layers, bits=4, group_size=128, symmetric=True, order=None):
    """order: what shares an activation order, `inputs` as in real checkpoints, or `nothing`."""
    tool, tensors = _from_tool("auto_gptq.nn_modules.qlinear.qlinear_cuda"), {}
    for number, (name, layer) in enumerate(layers.items()):
        outputs, inputs = layer.weight.shape
        size = inputs if group_size < 0 else group_size
        seed = number if order == "nothing" or "down_proj" in name else 0
        places = torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))
        groups = (places if order else torch.arange(inputs)) // size
        packed = tool.QuantLinear(bits, group_size, inputs, outputs, bias=False)
        packed.pack(layer, *_round(layer.weight, bits, groups, symmetric), groups.int())
        tensors |= packed.state_dict(prefix=f"{name}.")
    config = {"bits": bits, "group_size": group_size, "sym": symmetric, "desc_act": bool(order)}
    return tensors, config | {"quant_method": "gptq"}


def awq(layers):
    tool, tensors = _from_tool("awq.modules.linear.gemm"), {}
    for name, layer in layers.items():
        scales, zeros = _round(layer.weight, 4, torch.arange(layer.in_features) // 64, False)
        packed = tool.WQLinear_GEMM.from_linear(layer, 4, 64, scales=scales.T, zeros=zeros.T)
        tensors |= packed.state_dict(prefix=f"{name}.")
    config = {"bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
    return tensors, config | {"quant_method": "awq"}


def compressed_tensors(layers, preset, weights=None, inputs=None):
    """weights, inputs: changes to the preset."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as tool

    scheme = tool.preset_name_to_scheme(preset, ["Linear"]).model_dump()
    scheme["weights"] |= weights or {}
    scheme["input_activations"] = inputs or scheme["input_activations"]
    model = nn.ModuleList(layers.values())
    tool.apply_quantization_config(model, tool.QuantizationConfig(config_groups={"all": scheme}))
    rounded = []
    for layer in model:
        weight, args = layer.weight.data, layer.quantization_scheme.weights
        rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        height, width = args.block_structure or (len(weight) // rows, weight.shape[1] // columns)
        padded = nn.functional.pad(weight, (0, 0, 0, -len(weight) % height))
        blocks = padded.view(rows, height, columns, width)
        if (overall := getattr(layer, "weight_global_scale", None)) is not None:
            overall.copy_(tool.utils.generate_gparam(weight.min(), weight.max()))
        ends = blocks.amin((1, 3)), blocks.amax((1, 3))
        scales, zeros = tool.utils.calculate_qparams(*ends, args, overall)
        layer.weight_scale.data = scales.view(layer.weight_scale.shape)
        layer.weight_zero_point.data = zeros.view(layer.weight_scale.shape)
        rounded.append(
            tool.fake_quantize(
                weight, layer.weight_scale, layer.weight_zero_point, args, global_scale=overall
            )
        )
        if hasattr(layer, "input_scale"):
            layer.input_scale.fill_(0.04)
            layer.input_zero_point.data.copy_(
                torch.tensor(0 if layer.quantization_scheme.input_activations.symmetric else 9)
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    tensors = {}
    for (name, layer), weight in zip(layers.items(), rounded, strict=True):
        tensors |= layer.state_dict(prefix=f"{name}.")
        layer.weight = nn.Parameter(weight)
    return tensors, config


def fp8(layers):
    """As DeepSeek and Qwen publish it, which differs from compressed-tensors only in names."""
    tensors, _ = compressed_tensors(layers, "FP8_BLOCK")
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
    renamed = {name.replace("_scale", "_scale_inv"): it for name, it in tensors.items()}
    return renamed, config | {"weight_block_size": [128, 128]}


def model_opt(layers, algorithm):
    """Its tensors are those of compressed-tensors, under other names, and its scale multiplies."""
    preset = {"NVFP4": "NVFP4A16", "FP8": "FP8"}.get(algorithm, "FP8_DYNAMIC")
    tensors, _ = compressed_tensors(layers, preset)
    for name in layers if algorithm == "NVFP4" else ():
        tensors[f"{name}.weight"] = tensors.pop(f"{name}.weight_packed")
        tensors[f"{name}.weight_scale_2"] = 1 / tensors.pop(f"{name}.weight_global_scale")[0]
        tensors[f"{name}.input_scale"] = torch.tensor(0.01)
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": []}
    return tensors, {"producer": {"name": "modelopt"}, "quantization": settings}


def auto_round_as_awq(layers):
    tensors, config = awq(layers)
    changes = {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}
    return tensors, config | changes


def auto_round(layers):
    """It packs as GPTQ does. Here the last projection of each layer has settings of its own."""
    wide = {name: it for name, it in layers.items() if "down_proj" in name}
    tensors, config = gptq({name: it for name, it in layers.items() if name not in wide})
    config |= {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
    config["extra_config"] = {name: {"group_size": 64, "sym": False} for name in wide}
    return tensors | gptq(wide, group_size=64, symmetric=False)[0], config


def preset(name, **changes):
    return partial(compressed_tensors, preset=name, **changes)


STATIC = {"num_bits": 8, "strategy": "tensor", "dynamic": False, "symmetric": False}
WRITERS = {
    "W8A8": preset("W8A8"),
    "W8A8, static": preset("W8A8", weights={"strategy": "tensor"}, inputs=STATIC),
    "W8A16": preset("W8A16"),
    "W4A16": preset("W4A16"),
    "W4A16, asymmetric": preset("W4A16_ASYM", weights={"group_size": 32}),
    "GPTQ": gptq,
    "GPTQ, activation order": partial(gptq, group_size=64, symmetric=False, order="inputs"),
    "GPTQ, 8 bits in unlike orders": partial(gptq, bits=8, group_size=64, order="nothing"),
    "AWQ": awq,
    "FP8 by tensor": preset("FP8"),
    "FP8 by channel": preset("FP8_DYNAMIC"),
    "FP8 by block": preset("FP8_BLOCK"),
    "FP8 by block, DeepSeek's names": fp8,
    "MXFP4": preset("MXFP4A16"),
    "NVFP4": preset("NVFP4A16"),
    "NVFP4, ModelOpt's": partial(model_opt, algorithm="NVFP4"),
    "FP8, ModelOpt's": partial(model_opt, algorithm="FP8"),
    "FP8 by channel, ModelOpt's": partial(model_opt, algorithm="FP8_PER_CHANNEL_PER_TOKEN"),
    "AutoRound": auto_round,
    "AutoRound, as AWQ": auto_round_as_awq,
}


def linear_layers(tensors, only=""):
    """A layer for each matrix that tools quantize, whatever class transformers has for it."""
    layers = {}
    for name, weight in tensors.items():
        if "_proj" in name and only in name and weight.ndim == 2:
            layer = layers[name.removesuffix(".weight")] = nn.Linear(1, 1, bias=False)
            layer.weight = nn.Parameter(weight.float().clone(), requires_grad=False)
            layer.out_features, layer.in_features = weight.shape
    return layers


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@torch.no_grad()
def quantize(source, folder, kind, only=""):
    """Returns the quantized checkpoint of `source`, and one of floats with the same values."""
    floats = load_file(Path(source, "model.safetensors"))
    layers = linear_layers(floats, only)
    tensors, config = WRITERS[kind](layers)
    rounded = {f"{name}.weight": layer.weight.data for name, layer in layers.items()}
    rest = {name: it for name, it in floats.items() if name not in rounded}
    paths = [str(shutil.copytree(source, Path(folder, name))) for name in ("quantized", "floats")]
    for path, own in zip(paths, (tensors, rounded), strict=True):
        own = {name: it.contiguous() for name, it in own.items()}
        save_file(rest | own, Path(path, "model.safetensors"), {"format": "pt"})
    if "producer" in config:
        Path(paths[0], "hf_quant_config.json").write_text(json.dumps(config))
    else:
        edit_config(paths[0], quantization_config=config)
    return paths


def make(folder, kind, config=DENSE):
    return quantize(make_tiny(Path(folder, "source"), **config), folder, kind)


def modelslim(*jobs):
    """Each job is the arguments of `tests.modelslim.write`. The tool must not find an NPU."""
    packages = "msmodelslim==26.1.0", "easydict==1.13", "wcmatch", "bracex", "pygtrie", "scipy"
    variables = {"PYTHONPATH": tools(*packages).name, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    command = [sys.executable, "-m", "tests.modelslim", json.dumps(jobs, default=str)]
    subprocess.run(command, check=True, env=os.environ | variables)
