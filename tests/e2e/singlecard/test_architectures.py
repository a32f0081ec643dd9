"""Models that take other paths through the backend, each against transformers."""

import pytest

from tests.e2e import oracle
from tests.e2e.engines import generate, greedy, tiny_engine, tiny_prompts, tokens_of
from tests.models import make_tiny

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MODELS = {
    "llama with biases and a scaled rotary table": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE},
    ),
    "qwen2, which vLLM runs through transformers": ("qwen2", {}),
    "qwen3, with normed heads": ("qwen3", {"tie_word_embeddings": True}),
    "mistral, with a sliding window": ("mistral", {"sliding_window": 20}),
    "gemma2, with mixed layers and capped scores": (
        "gemma2",
        {"sliding_window": 20, "attn_logit_softcapping": 1.0, "tie_word_embeddings": True},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_greedy_output_equals_transformers(name, tmp_path):
    model_type, config = MODELS[name]
    model = make_tiny(tmp_path, model_type, **config)
    prompts = tiny_prompts()
    with tiny_engine(model) as llm:
        actual = tokens_of(generate(llm, prompts, greedy(24)))
    assert actual == [oracle.greedy_tokens(model, prompt, 24) for prompt in prompts]
