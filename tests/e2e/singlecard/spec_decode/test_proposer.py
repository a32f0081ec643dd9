"""The proposer on tiny models. The drafters are perturbed copies of the target."""

from types import SimpleNamespace

import pytest
from vllm import SamplingParams

from tests.e2e import oracle
from tests.e2e.engines import (
    SMALL,
    acceptance,
    counter,
    generate,
    greedy,
    tiny_engine,
    tiny_prompts,
    tokens_of,
    volley,
)
from tests.models import make_tiny

K = 4
PARD = {"pard_token": 7, "spd_type": "pard"}
MIXED_LAYERS = {
    "model_type": "ministral",
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
DRAFTERS = {
    "sequential": {},
    "pard": PARD,
    "pard with more layers than the target": PARD | {"num_hidden_layers": 7},
    "sequential in several cache groups": MIXED_LAYERS,
    "pard in several cache groups": PARD | MIXED_LAYERS,
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def plain(target):
    with tiny_engine(target) as llm:
        yield llm


@pytest.fixture(scope="module", params=DRAFTERS)
def drafting(request, target, tmp_path_factory):
    config = DRAFTERS[request.param]
    drafter = make_tiny(tmp_path_factory.mktemp("drafter"), noise=0.005, **config)
    with tiny_engine(
        target, speculative_config=volley(drafter, K, draft_weights="original")
    ) as llm:
        num_groups = len(llm.collective_rpc("draft_block_sizes")[0])
        assert (num_groups > 1) == ("layer_types" in config)
        yield SimpleNamespace(
            llm=llm, model=drafter, parallel="pard_token" in config, num_groups=num_groups
        )


def watch(drafting, prompts, params):
    """Generates, checks every draft against transformers, and returns the results and steps."""
    drafting.llm.collective_rpc("watch_drafts")
    results = generate(drafting.llm, prompts, params)
    (steps,) = drafting.llm.collective_rpc("watched_drafts")
    expected = oracle.pard_drafts if drafting.parallel else oracle.greedy_tokens
    guesses = [guess for _, _, guesses in steps for guess in guesses]
    assert len(guesses) >= len(prompts)
    for context, drafts in guesses:
        usable = min(K, SMALL["max_model_len"] - len(context))
        assert usable <= 0 or drafts[:usable] == expected(drafting.model, context, usable)
    return results, steps


def test_drafts_equal_a_plain_transformers_loop(drafting, plain):
    prompts = tiny_prompts()
    results, _ = watch(drafting, prompts, greedy(30))
    assert tokens_of(results) == tokens_of(generate(plain, prompts, greedy(30)))
    assert 0 < acceptance(drafting.llm) < 1


def test_a_prefix_hit_finds_no_scratch_in_the_drafters_cache(drafting):
    prompts = tiny_prompts([10, 45, 100], seed=1)
    answers = tokens_of(generate(drafting.llm, prompts, greedy(40)))
    continued = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    results, _ = watch(drafting, continued, greedy(8))
    assert [result.num_cached_tokens for result in results] == [48, 80, 128]


def test_a_parallel_drafter_runs_one_pass_and_one_attention_update_a_step(drafting):
    _, steps = watch(drafting, tiny_prompts([20, 90], seed=2), greedy(10))
    passes = 1 if drafting.parallel else K
    assert {(step[0], step[1]) for step in steps} == {(passes, passes * drafting.num_groups)}


def test_output_runs_cleanly_up_to_the_end_of_the_context(drafting, plain):
    prompts = tiny_prompts([240, 250, 253, 255], seed=3)
    results, _ = watch(drafting, prompts, greedy(50))
    assert list(map(len, tokens_of(results))) == [16, 6, 3, 1]
    assert tokens_of(results) == tokens_of(generate(plain, prompts, greedy(50)))


def test_seeded_samples_and_log_probabilities_are_plain_decodings(drafting, plain):
    settings = [
        {"temperature": 1.0, "n": 2},
        {"temperature": 0.7, "top_p": 0.9, "logprobs": 3},
        {"temperature": 1.3, "top_k": 5, "prompt_logprobs": 1},
        {"temperature": 0.8, "min_p": 0.2, "stop_token_ids": [3, 9], "min_tokens": 6},
        {"temperature": 0.0, "repetition_penalty": 1.5, "frequency_penalty": 0.3},
        {"temperature": 0.9, "presence_penalty": 1.0, "logit_bias": {5: 2.0}},
        {"temperature": 1.0, "allowed_token_ids": [1, 2, 3, 4]},
    ]
    params = [
        SamplingParams(seed=seed, max_tokens=30, detokenize=False, **setting)
        for seed, setting in enumerate(settings)
    ]
    prompts = tiny_prompts([5, 20, 90, 16, 33, 8, 40], seed=4)

    def run(llm):
        return [
            (result.prompt_logprobs, list(output.token_ids), output.logprobs, output.finish_reason)
            for result in generate(llm, prompts, params)
            for output in result.outputs
        ]

    assert run(drafting.llm) == run(plain)


def test_the_drafter_samples_with_the_targets_noise(target):
    with tiny_engine(target, speculative_config=volley(target, draft_weights="original")) as llm:
        generate(llm, tiny_prompts(), SamplingParams(temperature=0.8, max_tokens=30))
        assert acceptance(llm) >= 0.99


@pytest.mark.parametrize("config", [{}, PARD], ids=["sequential", "pard"])
def test_preempted_requests_resume_with_the_same_text(config, target, plain, tmp_path):
    spec = volley(make_tiny(tmp_path, noise=0.005, **config))
    prompts = tiny_prompts([30] * 6, seed=5)
    with tiny_engine(target, speculative_config=spec, num_gpu_blocks_override=20) as llm:
        actual = tokens_of(generate(llm, prompts, greedy(100)))
        assert counter(llm, "num_preemptions") > 0
    assert actual == tokens_of(generate(plain, prompts, greedy(100)))


@pytest.mark.parametrize(
    ("spec", "arguments"),
    [
        pytest.param({"num_speculative_tokens": 1}, {}, id="one draft"),
        pytest.param({}, {"block_size": 48}, id="larger blocks"),
        pytest.param({"method": "draft_model", "speculator_options": None}, {}, id="host method"),
    ],
)
def test_other_settings_give_the_same_text(spec, arguments, target, plain):
    prompts, spec = tiny_prompts(), volley(target, draft_weights="original") | spec
    with tiny_engine(target, speculative_config=spec, **arguments) as llm:
        actual = tokens_of(generate(llm, prompts, greedy(30)))
        assert acceptance(llm) >= 0.99
    assert actual == tokens_of(generate(plain, prompts, greedy(30)))
