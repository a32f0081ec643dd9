"""Models that take other paths through the backend, each against transformers."""

import pytest

from tests.e2e import oracle
from tests.e2e.engines import (
    cpu_only,
    details,
    generate,
    greedy,
    tiny_engine,
    tiny_prompts,
    tokens_of,
)
from tests.models import DEEPSEEK, make_tiny

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MODELS = {
    "gpt2, with layer norms": ("gpt2", {"n_inner": 136, "head_dim": 12}),
    "llama with biases and a scaled rotary table": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE},
    ),
    "qwen2, which vLLM runs through transformers": ("qwen2", {}),
    "qwen3, with normed heads": ("qwen3", {"tie_word_embeddings": True}),
    "mistral, with a sliding window": ("mistral", {"sliding_window": 20}),
    "granite, with experts": (
        "granitemoe",
        {"num_local_experts": 8, "num_experts_per_tok": 3, "head_dim": 12},
    ),
    "deepseek, with latent attention": (
        "deepseek_v2",
        DEEPSEEK | {"q_lora_rank": None, "topk_method": "greedy", "n_group": 1, "topk_group": 1},
    ),
    "gemma2, with mixed layers and capped scores": (
        "gemma2",
        {"sliding_window": 20, "attn_logit_softcapping": 1.0, "tie_word_embeddings": True},
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def running(request, tmp_path_factory):
    model_type, config = MODELS[request.param]
    model = make_tiny(tmp_path_factory.mktemp(model_type), **config | {"model_type": model_type})
    with tiny_engine(model, enable_prefix_caching=False) as llm:
        yield llm, model


def test_greedy_output_equals_transformers(running):
    (llm, model), prompts = running, tiny_prompts()
    actual = tokens_of(generate(llm, prompts, greedy(24)))
    assert actual == [oracle.greedy_tokens(model, prompt, 24) for prompt in prompts]


@cpu_only
def test_a_request_gets_the_same_bits_alone_and_in_a_batch(running):
    (llm, _), prompts, params = running, tiny_prompts(), greedy(12, logprobs=3, prompt_logprobs=1)
    alone = [generate(llm, [prompt], params)[0] for prompt in prompts]
    assert details(generate(llm, prompts, params)) == details(alone)
