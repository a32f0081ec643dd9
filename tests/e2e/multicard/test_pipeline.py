"""A target in two stages, with several batches in flight."""

import pytest

from tests import adapters, quantized
from tests.e2e import counting, known_text, oracle, scripted, unchanged
from tests.e2e.engines import acceptance, cpu_only, defaults, engine, tiny_engine, tiny_prompts
from tests.models import add_characters

pytestmark = cpu_only
STAGES = {"pipeline_parallel_size": 2}


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(it, marks=() if it in ("pard", "eagle3") else pytest.mark.long)
        for it in (*counting.DRAFTERS, *counting.HEADS)
    ],
)
def test_drafts_are_accepted_and_change_nothing_while_k_changes(kind, tmp_path, monkeypatch):
    script, (target, spec) = scripted.use(monkeypatch, tmp_path), counting.make(kind, tmp_path)
    script(*scripted.VARIED)
    prompts = unchanged.as_prompts(counting.texts(6, 35).tolist())
    with engine(
        add_characters(target), speculative_config=spec, **STAGES, **unchanged.TIGHT
    ) as llm:
        results = unchanged.check(llm, prompts)
        assert acceptance(llm) > 0.6
        known_text.check(llm)
    assert oracle.score_errors(target, results).max() < 0.001


def test_the_planner_drafts_by_the_clock_for_quantized_stages_with_an_adapter(tmp_path):
    model, floats = quantized.make(tmp_path, "W8A16")
    request, merged = adapters.make(floats, tmp_path, 1, size=0.01)
    prompts = unchanged.as_prompts(tiny_prompts([40, 17, 70, 33]))
    settings = STAGES | unchanged.TIGHT | {"enable_lora": True}
    with tiny_engine(model, speculative_config=defaults(floats), **settings) as llm:
        results = unchanged.check(llm, prompts, request)
        assert any(it.name == "vllm:volley_estimated_gain" for it in llm.get_metrics())
    assert oracle.score_errors(merged, results).max() < 0.001
