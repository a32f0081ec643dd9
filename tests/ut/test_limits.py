"""What start-up refuses, ignores and logs, and that each message gives its subject and its fix."""

import json
import logging
import re
from pathlib import Path

import pytest
from vllm.v1.worker.gpu.sample import logit_bias

from tests.e2e import edges
from tests.models import make_tiny
from vllm_volley.guards import requests


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    return caplog


def warnings_in(log):
    return [record.getMessage() for record in log.records if record.levelno >= logging.WARNING]


def test_the_limits_on_requests_are_the_widths_of_the_samplers_tables():
    assert requests.MAX_BIASES == logit_bias.MAX_NUM_LOGIT_BIAS_TOKENS
    assert requests.MAX_ALLOWED_TOKENS == logit_bias.MAX_NUM_ALLOWED_TOKEN_IDS
    assert requests.MAX_STOP_TOKENS == logit_bias.MAX_NUM_STOP_TOKEN_IDS


@pytest.mark.parametrize("workers", [1, 2])
def test_arguments_too_deep_to_pickle_are_refused_only_where_they_would_be_pickled(
    workers, configure
):
    config = configure({"tensor_parallel_size": workers})

    def problems(depth):
        return list(requests._of_extra_args(edges.nested(depth), config))

    assert not problems(400)
    assert len(problems(401)) == workers - 1


def in_groups(weights, **group):
    groups = {"all": {"targets": ["Linear"], "weights": weights, **group}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }


GROUPED = {"num_bits": 4, "strategy": "group", "group_size": 32}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": True}
OTHER_SCHEMES = {
    "GPTQ of 3 bits": GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 3}}},
    "GPTQ in the marlin format": GPTQ | {"checkpoint_format": "marlin"},
    "AWQ for gemv": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMV"},
    "AutoRound of 2 bits": GPTQ | {"quant_method": "auto-round", "bits": 2},
    "compressed-tensors W3A16": in_groups(GROUPED | {"num_bits": 3}),
    "compressed-tensors with a transform config": in_groups(GROUPED)
    | {"transform_config": {"a": 1}},
    "quark": {"quant_method": "quark"},
}


@pytest.mark.parametrize("role", ["target", "drafter"])
def test_another_scheme_is_refused_by_name_with_those_that_work(role, configure, tmp_path):
    paths = {name: make_tiny(tmp_path / name) for name in ("target", "drafter")}
    for name, quantization in OTHER_SCHEMES.items():
        add_to_config(paths[role], quantization_config=quantization)
        message = f"The {role} {paths[role]} cannot run.*support {name}. .*W4A16, GPTQ, AWQ"
        with pytest.raises(ValueError, match=message):
            configure({"model": paths["target"]}, method="volley", model=paths["drafter"])
    add_to_config(paths[role], quantization_config=in_groups(GROUPED | {"actorder": "group"}))
    configure({"model": paths["target"]}, method="volley", model=paths["drafter"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"quantization": "fp8_per_block"}, "fp8_per_block_static at load.*--quantization-config"),
        ({"quantization": "gptq"}, "no quantize_config.json, so it is not quantized"),
        ({"quantization": "online"}, "online with no --quantization-config"),
        ({"quantization": "int8_per_channel_weight_only", "load_format": "dummy"}, "format dummy"),
    ],
)
def test_flags_that_cannot_quantize_here_are_refused(flags, message, configure):
    with pytest.raises(ValueError, match=message):
        configure(flags, method="volley")


def test_vllms_own_refusal_of_a_drafters_config_names_the_drafter(configure, tmp_path):
    drafter = make_tiny(tmp_path / "drafter")
    add_to_config(drafter, quantization_config={"quant_method": "new"})
    with pytest.raises(ValueError, match=f"The drafter {drafter} cannot run. Unknown quantization"):
        configure(method="volley", model=drafter)


def add_to_config(folder, **fields):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def test_the_drafters_length_is_labelled_and_the_targets_is_not(configure, log):
    for _ in range(2):
        configure(drafter={"max_position_embeddings": 100})
    lines = [line for line in log.messages if "Using max model len" in line]
    assert lines[0] == "Using max model len 256"
    assert {line.startswith("Drafter: ") for line in lines if line.endswith("100")} == {True}
    assert lines[: len(lines) // 2] == lines[len(lines) // 2 :]


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ({"async_scheduling": True}, {}, "--async-scheduling. Drop the flag"),
        ({}, {"VLLM_CPU_KVCACHE_SPACE": "4"}, "VLLM_CPU_KVCACHE_SPACE. Set --kv-cache-memory"),
        ({}, {"VLLM_CPU_OMP_THREADS_BIND": "0-1"}, "VLLM_CPU_OMP_THREADS_BIND. Set OMP_NUM"),
        ({}, {"VLLM_CPU_NUM_OF_RESERVED_CPU": "1"}, "VLLM_CPU_NUM_OF_RESERVED_CPU. Set OMP_NUM"),
        ({"device_ids": [0]}, {}, "--device-ids. Set OMP_NUM_THREADS"),
        ({"cpu_offload_gb": 1}, {}, "--cpu-offload-gb. Drop the flag"),
        ({"cudagraph_capture_sizes": [1]}, {}, "--cudagraph-capture-sizes. Drop the flag"),
        ({"moe_backend": "triton"}, {}, "--moe-backend. Drop the flag"),
        ({}, {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}, "VLLM_SSM_CONV_STATE_LAYOUT. Unset it"),
        ({"mamba_cache_dtype": "float16"}, {}, "--mamba-cache-dtype. Drop the flag"),
        ({"optimization_level": 3}, {}, "-O3. Drop the flag"),
        ({"compilation_config": {"mode": 3}}, {}, "mode in --compilation-config, and uses NONE"),
        ({"compilation_config": {"cudagraph_mode": "FULL"}}, {}, "cudagraph_mode in --compil"),
        # These ask for what the backend does anyway.
        ({}, {}, None),
        ({"async_scheduling": False, "optimization_level": 0}, {}, None),
        ({"compilation_config": {"mode": 0, "cudagraph_mode": "NONE"}}, {}, None),
    ],
)
def test_a_setting_that_the_cpu_ignores_is_named_once_with_the_fix(
    arguments, variables, message, configure, log, monkeypatch
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    configure(arguments, drafter={})
    said = [line.partition("backend ignores ")[2] for line in log.messages if "ignores" in line]
    assert [line.startswith(message) for line in said] == ([True] if message else [])


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ({"kv_offloading_size": 1}, {}, "--kv-offloading-size. Drop the flag"),
        ({"offload_group_size": 2}, {}, "--offload-group-size. Drop the flag"),
        ({}, {"VLLM_BATCH_INVARIANT": "1"}, "VLLM_BATCH_INVARIANT. Unset it"),
    ],
)
def test_a_setting_that_would_fail_in_the_worker_is_refused_first(
    arguments, variables, message, configure, monkeypatch
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        configure(arguments)


@pytest.mark.parametrize(("drafter", "least"), [({}, 10), ({"pard_token": 3}, 17)])
def test_a_step_too_small_for_the_drafts_is_told_the_least_that_works(
    drafter, least, configure, log
):
    def with_steps_of(size):
        log.clear()
        configure({"max_num_batched_tokens": size}, drafter, num_speculative_tokens=8)
        return [line for line in warnings_in(log) if "--max-num-batched-tokens" in line]

    fix = f"Set --max-num-batched-tokens to {least} or more"
    with pytest.raises(ValueError, match=fix):
        with_steps_of(8)
    assert re.search(fix, *with_steps_of(least - 1))
    assert not with_steps_of(least)
