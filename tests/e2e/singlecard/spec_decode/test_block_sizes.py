"""Drafters whose blocks are not the target's."""

import pytest
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from tests.e2e.drafting import MIXED_LAYERS, PARD, K, language_model, watch, wrong_drafts
from tests.e2e.engines import (
    cpu_only,
    generate,
    greedy,
    tiny_engine,
    tiny_prompts,
    tokens_of,
    volley,
)
from vllm_volley.backends.cpu.attention import CpuAttentionBackend


class BlocksOf32(CpuAttentionBackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [32]


# With half the target's KV heads, a block of twice the tokens takes the same memory.
NARROW = {"num_key_value_heads": 1}
CASES = {
    "its backend cannot run the target's size": (
        (NARROW | PARD, "CUSTOM", 16),
        {"target": {16}, "draft": {32}, "draft kernels": {32}},
    ),
    "full and sliding-window layers, in parallel": (
        (NARROW | MIXED_LAYERS | PARD, None, 16),
        {"target": {16}, "draft": {32}, "draft kernels": {32}},
    ),
    "full and sliding-window layers, in sequence": (
        (NARROW | MIXED_LAYERS, None, 16),
        {"target": {16}, "draft": {32}, "draft kernels": {32}},
    ),
    "its kernel's block is smaller than the cache's": (
        (NARROW | PARD, "CUSTOM", 48),
        {"target": {48}, "draft": {96}, "draft kernels": {32}},
    ),
}


@pytest.fixture(autouse=True)
def _custom_backend():
    register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.BlocksOf32")
    yield
    AttentionBackendEnum.CUSTOM.clear_override()


@pytest.mark.parametrize("name", CASES)
@cpu_only
def test_drafts_are_right_with_the_groups_block_size_and_wrong_with_the_global_one(
    name, target, plain, tmp_path
):
    (config, backend, block_size), expected = CASES[name]
    drafter, prompts = language_model(tmp_path, **config), tiny_prompts()
    answers = tokens_of(generate(plain, prompts, greedy(30)))
    spec = volley(drafter.path, K, draft_weights="original") | {"attention_backend": backend}
    settings = {"block_size": block_size, "prefix_cache_retention_interval": None}
    with tiny_engine(target, speculative_config=spec, **settings) as llm:
        (sizes,) = llm.collective_rpc("block_sizes")
        assert sizes.pop("global") == block_size
        assert {name: set(found) for name, found in sizes.items()} == expected
        assert (len(sizes["draft"]) > 1) == ("layer_types" in config)

        for cached in (0, 96):
            results, steps = watch(llm, prompts, greedy(30), answers)
            assert not wrong_drafts(drafter, steps)
            assert tokens_of(results) == answers
            assert results[-1].num_cached_tokens >= cached

        llm.collective_rpc("use_the_global_block_size")
        _, steps = watch(llm, tiny_prompts([70], seed=9), greedy(10))
        assert wrong_drafts(drafter, steps)
