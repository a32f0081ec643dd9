"""Quantized checkpoints over two ranks, whose shares cut through groups and blocks."""

import pytest

from tests import families, quantized
from tests.e2e.engines import acceptance, cpu_only, generate, greedy, tiny_engine, volley
from tests.e2e.singlecard.test_quantized import (
    PROMPTS,
    check_scores,
    check_speculation_changes_nothing,
)
from tests.models import GLM, make_tiny


@cpu_only
@pytest.mark.parametrize(
    ("kind", "shape", "whole_experts"),
    [
        ("GPTQ, activation order", "DENSE", False),
        ("GPTQ, 8 bits in unlike orders", "EXPERTS", False),
        ("FP8 by block", "EXPERTS", False),
        ("W4A16, asymmetric", "EXPERTS", True),
    ],
)
def test_two_ranks_agree_with_transformers(kind, shape, whole_experts, tmp_path):
    model, floats = quantized.make(tmp_path, kind, getattr(quantized, shape))
    layout = {"tensor_parallel_size": 2, "enable_expert_parallel": whole_experts}
    with tiny_engine(model, speculative_config=volley(model), **layout) as llm:
        check_scores(floats, check_speculation_changes_nothing(llm), is_narrow="8" not in kind)
        assert acceptance(llm) > 0.8
        assert all(isinstance(target, str) for target, _ in llm.collective_rpc("replays"))


QWEN3_MOE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
WIDE = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
WIDE |= {"head_dim": 32, "num_attention_heads": 4, "initializer_range": 0.06}
DELTA_NET = families.QWEN3_5 | families.EXPERTS | {"shared_expert_intermediate_size": 128}


@cpu_only
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("FP8 by block, DeepSeek's names", QWEN3_MOE),
        ("GPTQ", DELTA_NET | {"model_type": "qwen3_5_moe_text"}),
        ("W8A16", DELTA_NET | {"model_type": "qwen3_next", "rope_parameters": None}),
        ("AWQ", GLM),
    ],
    ids=["Qwen3", "Qwen3.5", "Qwen3-Next", "GLM"],
)
def test_each_rank_loads_only_its_own_quantized_experts(kind, config, tmp_path):
    source = make_tiny(tmp_path / "source", **config | WIDE)
    model, floats = quantized.quantize(source, tmp_path, kind, only="experts")
    with tiny_engine(model, tensor_parallel_size=2, enable_expert_parallel=True) as llm:
        results = generate(llm, PROMPTS, greedy(12, logprobs=5))
    check_scores(floats, results, is_narrow="8" not in kind)


@cpu_only
@pytest.mark.parametrize("whole_experts", [False, True])
def test_gpt_oss_in_mxfp4_is_split_inside_its_blocks_or_by_expert(whole_experts, tmp_path):
    _, floats, _ = families.make(tmp_path, "gpt-oss")
    settings = {"speculative_config": volley(None), "tensor_parallel_size": 2}
    settings["enable_expert_parallel"] = whole_experts
    with tiny_engine(families.in_mxfp4(tmp_path, floats), **settings) as llm:
        check_scores(floats, check_speculation_changes_nothing(llm), True, families.MXFP4_ERROR)
