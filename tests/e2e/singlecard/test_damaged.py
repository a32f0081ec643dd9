"""A quantized checkpoint that is damaged, or at odds with its config, is refused by the tensor."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import EngineArgs
from vllm.model_executor.model_loader import get_model

from tests import quantized
from tests.e2e.engines import cpu_only
from tests.e2e.test_doctor import findings
from tests.models import add_tokenizer, make_tiny

pytestmark = cpu_only
LAYER = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return add_tokenizer(make_tiny(tmp_path_factory.mktemp("source"), **quantized.DENSE))


def load(folder, **flags):
    """As a worker does, but in this process."""
    from vllm_volley.cli import dry_run

    config = EngineArgs(folder, **flags).create_engine_config()
    with dry_run.first_worker(config):
        return get_model(vllm_config=config)


def rewrite(folder, tensors, **changes):
    kept = {name: it.contiguous() for name, it in (tensors | changes).items() if it is not None}
    save_file(kept, Path(folder, "model.safetensors"))


def tensors_in(folder):
    return {name: it.clone() for name, it in load_file(Path(folder, "model.safetensors")).items()}


def faults(part, tensor):
    yield None
    yield tensor[:-1]
    yield torch.cat([tensor, tensor])
    yield tensor.view(torch.int8).to(torch.int16)
    if tensor.is_floating_point():
        yield tensor.float().index_fill(0, torch.tensor([0]), torch.nan).to(tensor.dtype)
    elif part == "g_idx":
        yield tensor + 1
    elif part == "weight_scale":
        yield torch.full_like(tensor, 255)


@pytest.mark.parametrize(
    "kind", ["GPTQ, activation order", "AWQ", "W4A16, asymmetric", "W8A8", "FP8 by block", "MXFP4"]
)
def test_every_fault_in_every_tensor_is_refused_naming_its_layer(kind, source, tmp_path):
    folder, _ = quantized.quantize(source, tmp_path, kind)
    tensors = tensors_in(folder)
    own = {name: it for name, it in tensors.items() if name.startswith(LAYER)}
    assert len(own) > 1
    for name, tensor in own.items():
        for spoiled in faults(name.rpartition(".")[2], tensor):
            rewrite(folder, tensors, **{name: spoiled})
            with pytest.raises(ValueError, match=rf"target {folder} cannot run.*{LAYER}\.\w+ "):
                load(folder)


@pytest.mark.parametrize(
    ("gone", "message"),
    [
        (LAYER, f"no tensors for {LAYER}.weight"),
        ("layers.0.self_attn.k_proj", "qkv_proj.weight whole, having 2 such as .*q_proj.qweight"),
        ("model.norm", "model.norm.weight"),
    ],
)
def test_a_whole_layer_that_is_missing_is_named(gone, message, source, tmp_path):
    folder, _ = quantized.quantize(source, tmp_path, "GPTQ")
    rewrite(folder, {name: it for name, it in tensors_in(folder).items() if gone not in name})
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_a_config_at_odds_with_its_tensors_fails_the_engine_and_the_doctor(source, tmp_path):
    folder, _ = quantized.quantize(source, tmp_path, "GPTQ")
    assert [it for it in findings(folder, folder) if not it.ok or "not checked" in it.detail] == []
    sound = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
    for changes, message in (
        ({"quantization_config": sound | {"group_size": 64}}, "down_proj.scales has the shape"),
        ({"quantization_config": sound, "intermediate_size": 256}, "qweight is too large"),
        ({"intermediate_size": 512}, "down_proj.qweight does not fit the model"),
    ):
        quantized.edit_config(folder, **changes)
        with pytest.raises(ValueError, match=message):
            load(folder)
        (failure,) = (it.detail for it in findings(folder) if not it.ok)
        assert message in failure


def test_layers_that_were_left_in_floats_load_without_copies_of_the_others(source, tmp_path):
    model = load(quantized.quantize(source, tmp_path / "mlp", "AWQ", only="mlp")[0])
    layer = model.model.layers[0]
    assert (layer.self_attn.o_proj.weight.numel(), layer.mlp.down_proj.weight.numel()) == (
        128**2,
        0,
    )


def test_rounding_at_load_takes_patterns_and_names_a_weight_that_is_not_finite(source, tmp_path):
    targets = {"re:.*down_proj": {"weight": "int4_per_group_32_asym"}}
    mlp = load(source, quantization_config={"targets": targets}).model.layers[0].mlp
    assert mlp.down_proj.quant_method.products[0].packed.weight_format == "int4"
    assert mlp.gate_up_proj.weight.numel()

    folder = str(shutil.copytree(source, tmp_path / "copy"))
    (tensors := tensors_in(folder))[f"{LAYER}.weight"][3, 5] = torch.inf
    rewrite(folder, tensors)
    with pytest.raises(ValueError, match=f"{LAYER}.weight holds a NaN or an infinity"):
        load(folder, quantization="int8_per_channel_weight_only")
