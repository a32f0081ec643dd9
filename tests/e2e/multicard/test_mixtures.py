"""Pictures, embeddings and hybrids where they meet ranks, stages and the connector."""

import pytest
import torch

from tests import families, pictures
from tests.e2e import oracle, unchanged
from tests.e2e.engines import cpu_only, details, engine, greedy, tiny_prompts, volley
from tests.e2e.singlecard.test_connector import cached, through
from tests.e2e.trained_heads import plain
from tests.models import add_tokenizer, make_tiny

pytestmark = cpu_only
SCORED = greedy(12, logprobs=5)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("Gemma 3", {"tensor_parallel_size": 2}), ("Qwen3-VL", {"pipeline_parallel_size": 2})],
)
def test_pictures_on_two_ranks_come_back_from_a_folder(family, layout, tmp_path):
    model, placeholder = pictures.make(tmp_path / "target", family)
    prompts, spec = pictures.prompts(placeholder), volley(make_tiny(tmp_path / "drafter"))
    settings = layout | through(tmp_path / "blocks", "kv_both") | {"enable_prefix_caching": False}
    with engine(model, speculative_config=spec, **settings) as llm:
        first = [llm.generate(it, SCORED)[0] for it in prompts]
        again = llm.generate(prompts, plain(SCORED))
    assert not any(cached(first))
    assert all(cached(again))
    assert details(first) == details(again)
    assert pictures.score_errors(model, prompts, first).max() < 0.001


def test_a_hybrid_speculates_in_two_stages_without_async_scheduling(tmp_path):
    _, model, _ = families.make(tmp_path, "Qwen3.5")
    prompts = unchanged.as_prompts(tiny_prompts([5, 40, 70]))
    settings = {"pipeline_parallel_size": 2, "async_scheduling": False, "skip_tokenizer_init": True}
    with engine(model, speculative_config=volley(model), **settings) as llm:
        results = llm.generate(prompts, SCORED)
        assert details(results) == details(llm.generate(prompts, plain(SCORED)))
    assert oracle.score_errors(model, results).max() < 0.001


def test_a_quantized_decoder_embeds_on_two_ranks(tmp_path):
    model, texts = add_tokenizer(make_tiny(tmp_path, "qwen3")), tiny_prompts([3, 70])
    settings = {"tensor_parallel_size": 2, "quantization": "int8_per_channel_weight_only"}
    with engine(model, runner="pooling", **settings) as llm:
        results = llm.embed(unchanged.as_prompts(texts))
    for text, result in zip(texts, results, strict=True):
        expected = oracle.load(model).model(torch.tensor([text]))[0][0, -1].detach()
        assert torch.cosine_similarity(torch.tensor(result.outputs.embedding), expected, 0) > 0.999
