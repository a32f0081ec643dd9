"""Replay against the same model run layer by layer."""

import pytest

from tests.e2e.engines import (
    cpu_only,
    details,
    generate,
    greedy,
    tiny_engine,
    tiny_prompts,
    volley,
)
from tests.models import make_tiny

pytestmark = cpu_only
# Requests end one by one, so the batch takes every size.
PROMPTS, PARAMS = tiny_prompts([3, 17, 40, 1, 9]), [greedy(n, logprobs=2) for n in range(6, 26, 4)]


def keep_outputs(model):
    model.kept = []
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: model.kept.append(out))


@pytest.fixture(autouse=True)
def _functions_may_be_sent(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])  # vLLM's own, and transformers'.
def test_replay_has_the_bits_of_eager_and_yields_to_a_hook_that_keeps_tensors(model_type, tmp_path):
    model, settings = make_tiny(tmp_path, model_type), {"dtype": "bfloat16"}
    with tiny_engine(model, enforce_eager=True, **settings) as llm:
        expected = details(generate(llm, PROMPTS, PARAMS))
        assert llm.collective_rpc("replays") == [[]]
    with tiny_engine(model, speculative_config=volley(model), **settings) as llm:
        assert details(generate(llm, PROMPTS, PARAMS)) == expected
        assert min(*llm.collective_rpc("replays")) > 1
        llm.apply_model(keep_outputs)
        assert details(generate(llm, PROMPTS, PARAMS)) == expected
        assert "keeps a tensor" in llm.collective_rpc("replays")[0][0]
