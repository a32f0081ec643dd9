"""Quantized checkpoints over two ranks, whose shares cut through groups and blocks."""

import pytest

from tests import families, quantized
from tests.e2e.engines import acceptance, cpu_only, tiny_engine, volley
from tests.e2e.singlecard.test_quantized import check_scores, check_speculation_changes_nothing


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


@cpu_only
def test_gpt_oss_in_mxfp4_is_split_inside_its_blocks(tmp_path):
    _, floats, _ = families.make(tmp_path, "gpt-oss")
    settings = {"speculative_config": volley(None), "tensor_parallel_size": 2}
    with tiny_engine(families.in_mxfp4(tmp_path, floats), **settings) as llm:
        check_scores(floats, check_speculation_changes_nothing(llm), True, families.MXFP4_ERROR)
