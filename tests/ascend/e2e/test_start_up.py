"""What is refused or adjusted before any work is done, and which device a worker takes."""

from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm import EngineArgs
from vllm.config import set_current_vllm_config

from tests.ascend.e2e.conftest import stand_in_only
from tests.e2e.engines import volley
from tests.e2e.test_doctor import volley as volley_command
from tests.models import make_tiny
from vllm_volley.backends.ascend.limits import limits


def configure(folder, model=(), **arguments):
    path = make_tiny(folder, **dict(model))
    return EngineArgs(path, skip_tokenizer_init=True, **arguments).create_engine_config()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "float32"}, "Set --dtype to bfloat16 or float16"),
        ({"speculative_config": volley(None, 16)}, "num_speculative_tokens to 15 or less"),
        ({"model": {"max_position_embeddings": 2**18 + 1}}, "--max-model-len to 262144 or less"),
        ({"max_num_seqs": 4097, "max_num_batched_tokens": 8192}, "Lower --max-num-seqs"),
        ({"use_fp64_gumbel": True}, "--use-fp64-gumbel. Drop"),
        ({"enable_lora": True}, "Ascend backend does not support LoRA"),
    ],
)
def test_a_setting_that_the_device_cannot_run_is_refused(arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        configure(tmp_path, **arguments)


def test_the_block_size_and_a_checkpoints_float32_are_adjusted(tmp_path):
    with mock.patch("vllm_volley.backends.ascend.platform.logger") as logger:
        config = configure(tmp_path, block_size=16)
    assert (config.cache_config.block_size, config.model_config.dtype) == (128, torch.bfloat16)
    assert logger.info.call_count == 1


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"head_size": 256}, "a head size of 256"),
        ({"num_heads": 130}, "65 heads for each KV head"),
        ({"num_heads": 258, "num_kv_heads": 258}, "258 attention heads on one device"),
        ({"sliding_window": 100}, "Set --max-model-len to 100 or less"),
        ({"logits_soft_cap": 50.0}, "capped attention scores"),
        ({"kv_lora_rank": 256, "head_size": 320}, r"sizes of \(256, 64\)"),
        ({"kv_lora_rank": 512, "head_size": 576}, "6 latent attention heads"),
    ],
)
def test_attention_that_the_operator_cannot_run_is_refused(layer, message, tmp_path):
    from vllm_volley.backends.ascend import attention, latent

    kind = latent.AscendLatentAttention if "kv_lora_rank" in layer else attention.AscendAttention
    settings = {"num_heads": 6, "num_kv_heads": 2, "head_size": 64, "scale": 1.0} | layer
    with set_current_vllm_config(configure(tmp_path)), pytest.raises(ValueError, match=message):
        kind(**settings)


def test_only_atlas_a2_and_a3_are_taken():
    for name in ("Ascend910B1", "Ascend910B2C", "Ascend910B4-1", "Ascend910_9391"):
        limits.enforce(limits.of_chip(name))
    for name in ("Ascend310P3", "Ascend910B", "Ascend910ProB", "Ascend950PR"):
        with pytest.raises(ValueError, match=f"the {name}. Use an Atlas A2 or A3"):
            limits.enforce(limits.of_chip(name))


def open_device(config, local_rank, rank):
    worker = import_module("vllm_volley.backends.ascend.worker")
    opened = SimpleNamespace(
        vllm_config=config, parallel_config=config.parallel_config, local_rank=local_rank, rank=rank
    )
    with mock.patch.multiple(worker, ascend=mock.DEFAULT, layers=mock.DEFAULT):
        worker.AscendWorker.open_device(opened)
    assert torch.empty(1, device="npu").device == opened.device
    torch.npu.set_device(torch.device("npu", 0))
    return opened.device.index


@stand_in_only
def test_ranks_8_to_15_of_two_machines_take_devices_0_to_7(tmp_path):
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "hidden_size": 64}
    config = configure(tmp_path, heads, tensor_parallel_size=16, nnodes=2, node_rank=1)
    assert [open_device(config, rank - 8, rank) for rank in range(8, 16)] == list(range(8))


@stand_in_only
def test_only_the_visible_devices_are_used(tmp_path, monkeypatch):
    config = configure(tmp_path, tensor_parallel_size=2)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,6")
    assert [open_device(config, rank, rank) for rank in (0, 1)] == [0, 1]
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "5")
    with pytest.raises(ValueError, match="more NPUs than the 1 that are visible"):
        open_device(config, 1, 1)


def test_the_doctor_finds_every_kernel_right():
    result = volley_command("doctor")
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("; matches its reference") == 8
