"""What is refused or adjusted before any work is done, and which device a worker takes."""

import itertools
import os
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm import EngineArgs
from vllm.config import KVTransferConfig, set_current_vllm_config

from tests.ascend.e2e.conftest import simulated_npu_only
from tests.e2e.engines import volley
from tests.families import DELTA_NET, EXPERTS
from tests.models import DEEPSEEK, TINY
from vllm_volley.backends.ascend import cores, graph_budget
from vllm_volley.backends.ascend.limits import limits

NEXT = {"model_type": "qwen3_next"} | DELTA_NET | EXPERTS
MOONCAKE = KVTransferConfig(kv_connector="MooncakeConnector", kv_role="kv_both")


def save_config(folder, model_type="llama", **config):
    """A tiny model with no weights."""
    config = AutoConfig.for_model(model_type, **TINY | config)
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]
    config.save_pretrained(folder)
    return str(folder)


def heads(count, kv_count):
    return {"num_attention_heads": count, "num_key_value_heads": kv_count, "hidden_size": 2 * count}


def configure(folder, model=(), **arguments):
    path = save_config(folder, **dict(model))
    return EngineArgs(path, skip_tokenizer_init=True, **arguments).create_engine_config()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "float32"}, "Set --dtype to bfloat16 or float16"),
        ({"speculative_config": volley(None, 16)}, "num_speculative_tokens to 15 or less"),
        ({"profiler_config": {"profiler": "cuda"}}, 'Set "profiler" to "torch"'),
        ({"model": DEEPSEEK | {"index_topk": 8}}, "sparse attention.*run Volley on vllm-ascend"),
        ({"all2all_backend": "deepep_low_latency"}, "reach experts.*run Volley on vllm-ascend"),
        ({"kv_transfer_config": MOONCAKE}, "KV connector Mooncake.*run Volley on vllm-ascend"),
        ({"max_num_seqs": 4097, "max_num_batched_tokens": 8192}, "Lower --max-num-seqs"),
        ({"model": NEXT, "speculative_config": volley(None, 8)}, "DeltaNet. Set .* to 7 or less"),
        ({"model": NEXT | {"linear_key_head_dim": 256}}, "DeltaNet heads of 256"),
        ({"model": NEXT | {"linear_num_value_heads": 66}}, "66 DeltaNet heads on one device"),
        ({"use_fp64_gumbel": True}, "--use-fp64-gumbel. Drop"),
        ({"model": DEEPSEEK, "enable_lora": True}, "LoRA with latent attention"),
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


@pytest.mark.parametrize("role", ["target", "drafter"])
@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"head_dim": 272}, "an attention head size of 272"),
        (heads(130, 2), "65 query heads for each KV head"),
        (heads(258, 258), "258 attention heads on one device"),
        ({"model_type": "gemma2"}, "capped attention scores"),
        (DEEPSEEK | {"kv_lora_rank": 256}, r"sizes of \(256, 64\)"),
        (DEEPSEEK | heads(130, 130), "130 latent attention heads"),
        (DEEPSEEK | {"n_routed_experts": 1028}, "1028 experts on one device"),
    ],
)
def test_a_model_that_the_operators_cannot_run_is_refused_by_its_config(
    role, model, message, tmp_path
):
    path = save_config(tmp_path / "refused", **model)
    if role == "drafter":
        # A drafter with experts needs a target that has some.
        target = save_config(tmp_path / "target", **DEEPSEEK if "q_lora_rank" in model else {})
        arguments = {"model": target, "speculative_config": volley(path)}
    else:
        arguments = {"model": path}
    with pytest.raises(ValueError, match=f"The {role} .* cannot run.*{message}"):
        EngineArgs(skip_tokenizer_init=True, **arguments).create_engine_config()


def test_expert_parallelism_lifts_the_limit_on_experts(tmp_path):
    model = DEEPSEEK | {"n_routed_experts": 1028}
    config = configure(tmp_path, model, tensor_parallel_size=2, enable_expert_parallel=True)
    assert config.model_config.get_num_experts() == 1028


def test_a_layer_with_sizes_of_its_own_is_refused_as_it_is_built(tmp_path):
    from vllm_volley.backends.ascend.attention import AscendAttention

    with set_current_vllm_config(configure(tmp_path)), pytest.raises(ValueError, match="of 512"):
        AscendAttention(num_heads=6, num_kv_heads=2, head_size=512, scale=1.0)


@pytest.mark.parametrize("requests", [1, 7, 256, 4096])
@pytest.mark.parametrize("num_drafts", [4, 15])
def test_the_default_graphs_fit_the_streams_of_the_costliest_layout(
    requests, num_drafts, tmp_path, monkeypatch
):
    monkeypatch.setenv("HCCL_OP_EXPANSION_MODE", "HOST")
    layout = SimpleNamespace(
        tensor_parallel_size=2, data_parallel_size=2, enable_expert_parallel=True
    )
    spec = volley(save_config(tmp_path / "drafter"), num_drafts, adaptive=True)
    steps = {"max_num_seqs": requests, "max_num_batched_tokens": 8192}
    config = configure(tmp_path, speculative_config=spec, **steps)
    sizes = config.compilation_config.decode_cudagraph_capture_request_sizes
    assert len(sizes) <= 18
    assert (sizes[0], sizes[-1]) == (1, min(requests, 512))
    assert all(3 * (before + 1) > 2 * size for before, size in itertools.pairwise(sizes))
    assert graph_budget.planned(config) <= 162 < graph_budget.affordable(layout)


def test_more_graphs_than_there_are_streams_for_are_refused(tmp_path):
    spec = volley(save_config(tmp_path / "drafter"), adaptive=True)
    settings = {"speculative_config": spec, "max_num_seqs": 512, "max_num_batched_tokens": 8192}
    sizes = {"decode_cudagraph_capture_request_sizes": list(range(1, 513))}
    configure(tmp_path, compilation_config=sizes, **settings)
    with pytest.raises(ValueError, match=r"\d+ graphs, since a device has streams for 880"):
        configure(tmp_path, compilation_config=sizes, tensor_parallel_size=2, **settings)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TASK_QUEUE_ENABLE", "2"),
        ("PYTORCH_NPU_ALLOC_CONF", "page_size:1g, pin_memory_expandable_segments: True"),
    ],
)
def test_a_variable_that_breaks_capture_is_refused_with_graphs_only(
    name, value, tmp_path, monkeypatch
):
    monkeypatch.setenv(name, value)
    configure(tmp_path, enforce_eager=True)
    with pytest.raises(ValueError, match=f"{name}.* or add --enforce-eager"):
        configure(tmp_path)


def test_the_allocator_and_hccl_get_defaults_unless_the_user_chose(tmp_path):
    with mock.patch.dict(os.environ):
        for name in ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "HCCL_OP_EXPANSION_MODE"):
            os.environ.pop(name, None)
        with mock.patch.dict(os.environ):
            configure(tmp_path)
            assert os.environ["PYTORCH_NPU_ALLOC_CONF"] == "expandable_segments:True"
            assert os.environ["HCCL_OP_EXPANSION_MODE"] == "AIV"
        os.environ.update(PYTORCH_ALLOC_CONF="max_split_size_mb:64", HCCL_OP_EXPANSION_MODE="HOST")
        configure(tmp_path)
        assert "PYTORCH_NPU_ALLOC_CONF" not in os.environ
        assert os.environ["HCCL_OP_EXPANSION_MODE"] == "HOST"
        os.environ["PYTORCH_NPU_ALLOC_CONF"] = "expandable_segments:True"
        with pytest.raises(ValueError, match="Unset one of them"):
            configure(tmp_path)


def test_a_million_tokens_of_context_are_taken(tmp_path):
    config = configure(tmp_path, {"max_position_embeddings": 2**20})
    assert config.model_config.max_model_len == 2**20


def test_each_additional_setting_that_is_not_followed_is_named(tmp_path):
    with mock.patch("vllm_volley.backends.base.limits.logger") as logger:
        configure(tmp_path, additional_config={"enable_cpu_binding": False, "eplb_config": {}})
    ((_, _, what, fix),) = (it.args for it in logger.warning.call_args_list)
    assert what == "eplb_config in --additional-config"
    assert "vllm-ascend" in fix


def test_a_buffer_for_expert_dispatch_is_not_given_to_every_group(tmp_path, monkeypatch):
    for asked, used in ("1024", "200"), ("64", "64"):
        monkeypatch.setenv("HCCL_BUFFSIZE", asked)
        configure(tmp_path)
        assert os.environ["HCCL_BUFFSIZE"] == used


@pytest.mark.parametrize(
    ("stated", "arguments", "expected"),
    [
        ("float32", {}, "float32"),
        ("float32", {"mamba_ssm_cache_dtype": "bfloat16"}, "bfloat16"),
        (None, {}, "bfloat16"),
        (None, {"dtype": "float16"}, "float32"),
    ],
)
def test_states_keep_the_checkpoints_precision(stated, arguments, expected, tmp_path):
    config = configure(tmp_path, NEXT | {"mamba_ssm_dtype": stated}, **arguments)
    assert config.cache_config.mamba_ssm_cache_dtype == expected


TOPOLOGY = """      NPU0  NPU1  NPU2  CPU Affinity
NPU0  X     HCCS  HCCS  8-15
NPU1  HCCS  X     HCCS  8-15
NPU2  HCCS  HCCS  X     0-3,16-17
"""


@pytest.mark.parametrize(
    ("topology", "allowed", "expected"),
    [
        (TOPOLOGY, range(18), [[8, 9, 10, 11], [12, 13, 14, 15], [0, 1, 2, 3, 16, 17]]),
        (TOPOLOGY, range(12), [None, None, [0, 1, 2, 3]]),
        ("", range(10), [[0, 1, 2], [3, 4, 5], [6, 7, 8]]),
    ],
)
def test_each_worker_gets_cores_of_its_own_near_its_device(topology, allowed, expected):
    def bound(device):
        with (
            mock.patch.object(cores.subprocess, "check_output", return_value=topology),
            mock.patch.object(cores, "glob", return_value=range(3)),
            mock.patch("os.sched_getaffinity", return_value=set(allowed)),
            mock.patch("os.sched_setaffinity") as set_affinity,
        ):
            cores.bind(device)
        return set_affinity.call_args and set_affinity.call_args.args[1]

    assert list(map(bound, range(3))) == expected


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


@simulated_npu_only
def test_ranks_8_to_15_of_two_machines_take_devices_0_to_7(tmp_path):
    config = configure(tmp_path, heads(16, 16), tensor_parallel_size=16, nnodes=2, node_rank=1)
    assert [open_device(config, rank - 8, rank) for rank in range(8, 16)] == list(range(8))


@simulated_npu_only
def test_only_the_visible_devices_are_used(tmp_path, monkeypatch):
    config = configure(tmp_path, tensor_parallel_size=2)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,6")
    assert [open_device(config, rank, rank) for rank in (0, 1)] == [0, 1]
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "5")
    with pytest.raises(ValueError, match="more NPUs than the 1 that are visible"):
        open_device(config, 1, 1)
