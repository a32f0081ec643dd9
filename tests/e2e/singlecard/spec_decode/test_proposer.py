"""The proposer under other settings, and the methods that vLLM serves."""

import pytest
from vllm import SamplingParams
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from tests import heads
from tests.e2e import oracle
from tests.e2e.drafting import KINDS, PARD, language_model, watch, wrong_drafts
from tests.e2e.engines import (
    acceptance,
    counter,
    cpu_only,
    defaults,
    engine,
    generate,
    greedy,
    tiny_engine,
    tiny_prompts,
    tokens_of,
    volley,
)
from tests.models import TINY_VOCAB, add_tokenizer, make_tiny
from vllm_volley.backends import engine as volley_engine
from vllm_volley.spec_decode import traits
from vllm_volley.spec_decode.worker.runner import ModelRunner


def test_the_drafter_samples_with_the_targets_noise(target):
    with tiny_engine(target, speculative_config=volley(target, draft_weights="original")) as llm:
        generate(llm, tiny_prompts(), SamplingParams(temperature=0.8, max_tokens=30))
        assert acceptance(llm) >= 0.99


@pytest.mark.parametrize("kind", KINDS)
def test_preempted_requests_resume_with_the_same_text(kind, target, plain, tmp_path):
    spec, prompts = volley(KINDS[kind](tmp_path, target).path), tiny_prompts([30] * 6, seed=5)
    with tiny_engine(target, speculative_config=spec, num_gpu_blocks_override=20) as llm:
        actual = tokens_of(generate(llm, prompts, greedy(100)))
        assert counter(llm, "num_preemptions") > 0
    assert actual == tokens_of(generate(plain, prompts, greedy(100)))


@pytest.mark.parametrize(
    ("spec", "arguments"),
    [
        pytest.param({"num_speculative_tokens": 1}, {}, id="one draft"),
        pytest.param({}, {"block_size": 48}, id="48 a block"),
        pytest.param({"method": "draft_model", "speculator_options": None}, {}, id="vllm's method"),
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
        volley(None, 5),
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


def test_a_parallel_drafters_later_drafts_follow_a_repeat_in_the_text(target, plain, tmp_path):
    drafter, prompts = language_model(tmp_path, **PARD), tiny_prompts([3, 40, 240])
    spec = volley(drafter.path, draft_weights="original", copy_repeats=True)
    with tiny_engine(target, speculative_config=spec) as llm:
        results, steps = watch(llm, prompts, greedy(40))
    assert tokens_of(results) == tokens_of(generate(plain, prompts, greedy(40)))

    def drafts(context, count):
        own = drafter.drafts(context, 4)
        return (own[:1] + (oracle.repeat(context + own[:1], 3, shortest=3) or own[1:]))[:count]

    assert wrong_drafts(drafter, steps, limit=200)
    short = [(0, 0, [guess for guess in guesses if len(guess[0]) < 200]) for *_, guesses in steps]
    assert not wrong_drafts(drafter._replace(drafts=drafts), short)


@pytest.mark.parametrize("padding", [-4, 30])
def test_vocabularies_may_differ_by_padding(padding, plain, tmp_path):
    target = add_tokenizer(make_tiny(tmp_path / "target"))
    drafter = add_tokenizer(make_tiny(tmp_path / "drafter", vocab_size=TINY_VOCAB + padding))
    prompts = tiny_prompts()
    with engine(target, speculative_config=volley(drafter)) as llm:
        actual = tokens_of(generate(llm, prompts, greedy(30, detokenize=False)))
    assert actual == tokens_of(generate(plain, prompts, greedy(30)))


@pytest.mark.parametrize(
    "config", [{}, PARD, {"model_type": "gpt2"}], ids=["sequential", "pard", "learned positions"]
)
def test_drafting_stops_at_the_end_of_a_short_drafters_context(config, target, plain, tmp_path):
    drafter = language_model(tmp_path, max_position_embeddings=50, **config)
    prompts, spec = tiny_prompts([5, 45, 50, 130]), volley(drafter.path, draft_weights="original")
    answers = tokens_of(generate(plain, prompts, greedy(60)))
    with tiny_engine(target, speculative_config=spec) as llm:
        results, steps = watch(llm, prompts, greedy(60), answers)
        assert tokens_of(results) == answers
        assert not wrong_drafts(drafter, steps, limit=50)
        drafted = counter(llm, "spec_decode_num_drafts")
        generate(llm, prompts[2:], greedy(10))
        assert counter(llm, "spec_decode_num_drafts") == drafted > 0


def test_a_longrope_model_that_drafts_for_itself_is_accepted_past_its_short_length(tmp_path):
    half, shape = 16, {"hidden_size": 192, "head_dim": 32, "original_max_position_embeddings": 64}
    rope = {"rope_type": "longrope", "short_factor": [1.0] * half, "long_factor": [4.0] * half}
    model = make_tiny(tmp_path, "phi3", rope_parameters=rope, **shape)
    with tiny_engine(model, speculative_config=volley(model, draft_weights="original")) as llm:
        generate(llm, tiny_prompts([10, 100]), greedy(21))
        assert counter(llm, "spec_decode_num_accepted_tokens") == 2 * 16


def test_preemption_still_follows_priority(target):
    """The request that came first has the lowest priority, so it waits and ends last."""
    settings = {"scheduling_policy": "priority", "num_gpu_blocks_override": 18}
    prompts = [{"prompt_token_ids": it} for it in tiny_prompts([20, 20])]
    with tiny_engine(target, speculative_config=volley(None, 1), **settings) as llm:
        core, ended = llm.llm_engine, []
        core.add_request("low", prompts[0], greedy(230), priority=9)
        core.step()
        core.add_request("high", prompts[1], greedy(230), priority=0)
        while core.has_unfinished_requests():
            ended += [result.request_id for result in core.step() if result.finished]
        assert counter(llm, "num_preemptions") > 0
    assert ended == ["high", "low"]


def test_a_table_gives_k_for_each_size_of_batch(target, plain):
    table = [(1, 1, 3), (2, 3, 1), (4, 6, 0)]
    spec = defaults(target) | {"num_speculative_tokens_per_batch_size": table}
    prompts, params = tiny_prompts([5] * 6), [greedy(n) for n in (8, 8, 8, 24, 24, 60)]
    answers = tokens_of(generate(plain, prompts, params))
    with tiny_engine(target, speculative_config=spec) as llm:
        results, steps = watch(llm, prompts, params)
    assert tokens_of(results) == answers
    lengths = {(len(guesses), len(drafts)) for _, _, guesses in steps for _, drafts in guesses}
    assert {(1, 3), (3, 1)} <= lengths <= {(1, 3), (2, 1), (3, 1)}


@cpu_only
@pytest.mark.parametrize("kind", ["pard", "n-gram"])
def test_on_another_plugins_platform_it_drafts_under_vllms_own_scheduler_and_runner(
    kind, target, plain, tmp_path, monkeypatch, capfd
):
    monkeypatch.setattr(traits, "of_platform", traits.DeviceTraits)
    monkeypatch.setattr(volley_engine, "install_scheduler", lambda config: None)
    for method in ("load_model", "execute_model"):
        monkeypatch.setattr(ModelRunner, method, getattr(GPUModelRunner, method))
    drafter, prompts = KINDS[kind](tmp_path, target), tiny_prompts()
    answers = tokens_of(generate(plain, prompts, greedy(30)))
    with tiny_engine(target, speculative_config=defaults(drafter.path)) as llm:
        assert llm.llm_engine.vllm_config.scheduler_config.scheduler_cls is None
        results, steps = watch(llm, prompts, greedy(30), answers)
        assert acceptance(llm) > 0.2
    assert tokens_of(results) == answers
    assert not (drafter.drafts and wrong_drafts(drafter, steps))
    assert "K = 4, rejection acceptance" in "".join(capfd.readouterr())


def test_a_bad_checkpoint_stops_start_up_with_its_cause(target, tmp_path, capfd):
    config, weights = heads.Mlp().checkpoint()
    del weights["head.2.weight"]
    spec = volley(heads.save(tmp_path, config, weights))
    with pytest.raises((RuntimeError, ValueError)), tiny_engine(target, speculative_config=spec):
        pass
    assert "lacks head.2.weight. Download it again" in "".join(capfd.readouterr())
