"""The proposer under other settings, and the methods that the host serves."""

import pytest
from vllm import SamplingParams

from tests.e2e.drafting import PARD, language_model, mlp, p_eagle
from tests.e2e.engines import (
    acceptance,
    counter,
    engine,
    generate,
    greedy,
    tiny_engine,
    tiny_prompts,
    tokens_of,
    volley,
)
from tests.models import TINY_VOCAB, add_tokenizer, make_tiny


def test_the_drafter_samples_with_the_targets_noise(target):
    with tiny_engine(target, speculative_config=volley(target, draft_weights="original")) as llm:
        generate(llm, tiny_prompts(), SamplingParams(temperature=0.8, max_tokens=30))
        assert acceptance(llm) >= 0.99


@pytest.mark.parametrize(
    ("make", "config"),
    [(language_model, {}), (language_model, PARD), (p_eagle, {}), (mlp, {})],
    ids=["sequential", "pard", "p-eagle", "mlp"],
)
def test_preempted_requests_resume_with_the_same_text(make, config, target, plain, tmp_path):
    spec, prompts = volley(make(tmp_path, target, **config).path), tiny_prompts([30] * 6, seed=5)
    with tiny_engine(target, speculative_config=spec, num_gpu_blocks_override=20) as llm:
        actual = tokens_of(generate(llm, prompts, greedy(100)))
        assert counter(llm, "num_preemptions") > 0
    assert actual == tokens_of(generate(plain, prompts, greedy(100)))


@pytest.mark.parametrize(
    ("spec", "arguments"),
    [
        pytest.param({"num_speculative_tokens": 1}, {}, id="one draft"),
        pytest.param({}, {"block_size": 48}, id="48 a block"),
        pytest.param({"method": "draft_model", "speculator_options": None}, {}, id="host method"),
    ],
)
def test_other_settings_give_the_same_text(spec, arguments, target, plain):
    prompts, spec = tiny_prompts(), volley(target, draft_weights="original") | spec
    with tiny_engine(target, speculative_config=spec, **arguments) as llm:
        actual = tokens_of(generate(llm, prompts, greedy(30)))
        assert acceptance(llm) >= 0.99
    assert actual == tokens_of(generate(plain, prompts, greedy(30)))


@pytest.mark.parametrize(
    "spec",
    [
        {"method": "volley"},
        {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2},
    ],
    ids=["volley", "ngram"],
)
def test_with_no_model_drafts_come_from_the_requests_own_text(spec, target, plain):
    prompts, params = tiny_prompts(), greedy(60, allowed_token_ids=[1, 2, 3])
    with tiny_engine(target, speculative_config=spec) as llm:
        actual = tokens_of(generate(llm, prompts, params))
        assert 0.15 < acceptance(llm) < 1
    assert actual == tokens_of(generate(plain, prompts, params))


@pytest.mark.parametrize("padding", [-4, 30])
def test_vocabularies_may_differ_by_padding(padding, plain, tmp_path):
    target = add_tokenizer(make_tiny(tmp_path / "target"))
    drafter = add_tokenizer(make_tiny(tmp_path / "drafter", vocab_size=TINY_VOCAB + padding))
    prompts = tiny_prompts()
    with engine(target, speculative_config=volley(drafter)) as llm:
        actual = tokens_of(generate(llm, prompts, greedy(30, detokenize=False)))
    assert actual == tokens_of(generate(plain, prompts, greedy(30)))
