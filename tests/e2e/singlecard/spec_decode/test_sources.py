"""Drafts from predictions, grammars, repeats and earlier answers, beside each kind of drafter."""

import json

import pytest
from vllm import SamplingParams, TokensPrompt
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from tests import families, respelled
from tests.e2e import counting, drafting, known_text, scripted
from tests.e2e.engines import (
    by_source,
    counter,
    cpu_only,
    defaults,
    details,
    engine,
    generate,
    generate_together,
    tiny_prompts,
    tokens_of,
)
from tests.models import END, add_characters
from vllm_volley.spec_decode.values import LONGEST_DRAFT

# Steps have room for several long drafts.
ROOMY = {"max_num_batched_tokens": 160}
SCHEMA = {
    "type": "object",
    "properties": {"addresscontrol": {"enum": ["north", "south"]}, "therestisforced": {"const": 7}},
    "required": ["addresscontrol", "therestisforced"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def steer(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        steer = scripted.use(patch, tmp_path_factory.mktemp("script"))
        steer(*scripted.VARIED)
        yield steer


def hot(count, seed=0, **settings):
    """The text does not repeat itself, and is the same once tokenized again."""
    allowed = list(range(END))
    return SamplingParams(
        temperature=2, seed=seed, max_tokens=count, allowed_token_ids=allowed, **settings
    )


def steps_for(llm, prompt, params, **more):
    """The answer, and the tokens that a step gave."""
    before = counter(llm, "spec_decode_num_accepted_tokens")
    (result,) = llm.generate(TokensPrompt(prompt_token_ids=prompt, **more), params, use_tqdm=False)
    count = len(result.outputs[0].token_ids)
    accepted = counter(llm, "spec_decode_num_accepted_tokens") - before
    return result, count / (count - min(accepted, count - 1))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("n_gram", {}),
        ("sequential", {}),
        ("pard", {"quantization": "int8_per_channel_weight_only"}),
        ("eagle3", {"tensor_parallel_size": 2}),
        ("dflash", {}),
        ("mtp", {}),
        *(
            pytest.param(it, {}, marks=pytest.mark.long)
            for it in ("pard2", "p_eagle", "mlp", "eagle", "mtp_modules", "dflash2", "dspark")
        ),
    ],
)
def test_a_sure_source_runs_past_any_drafters_k(kind, settings, steer, tmp_path):
    target, spec = counting.make(kind, tmp_path)
    with engine(add_characters(target), speculative_config=spec, **ROOMY | settings) as llm:
        assert known_text.check(llm) == 1 + LONGEST_DRAFT


@cpu_only
@pytest.mark.parametrize("kind", ["sequential", "pard-2", "hybrid", "eagle-3"])
def test_answers_are_plain_decodings_under_preemption(kind, steer, target, plain, tmp_path):
    prompts = tiny_prompts([3, 20, 40, 9])
    params = [hot(90, seed, logprobs=2, presence_penalty=0.3 * seed) for seed in range(3)]
    grammar = StructuredOutputsParams(json=SCHEMA)
    params.append(SamplingParams(seed=1, max_tokens=90, logprobs=2, structured_outputs=grammar))
    expected = generate(plain, prompts, params)
    for it, result in zip(params, expected, strict=True):
        text = result.outputs[0].text
        it.extra_args = {"prediction": text[:30] + "HW" + text[30:55] + text[60:]}
    spec = defaults(drafting.EVERY_KIND[kind](tmp_path, target).path)
    with engine(target, speculative_config=spec, **ROOMY) as llm:
        llm.collective_rpc("preempt_now_and_then")
        for source in "prediction", "answers":
            assert details(generate_together(llm, prompts, params)) == details(expected)
            assert by_source(llm, "accepted")[source] > 90
            for it in params:
                it.extra_args = None
        for kind in "verified", "accepted":
            assert by_source(llm, kind).total() == counter(llm, f"spec_decode_num_{kind}_tokens")


@cpu_only
class TestWithNoDrafter:
    @pytest.fixture(scope="class")
    def llm(self, target, steer):
        with engine(target, speculative_config={"method": "volley"}, **ROOMY) as llm:
            yield llm

    @pytest.mark.parametrize("seed", range(3))
    def test_a_prediction_finds_its_place_again(self, seed, llm, plain):
        (prompt,) = tiny_prompts([9], seed)
        (expected,) = generate(plain, [prompt], hot(200, seed))
        text = expected.outputs[0].text
        pieces = [text[it : it + 25] for it in range(0, 200, 25)]
        for salt, (prediction, least) in enumerate(
            [
                (text, 10),
                ("".join(f"{it[:-1]}H" for it in pieces), 5),
                ("".join(it[:-3] for it in pieces), 3),
                ("".join(f"{it}HWHW" for it in pieces), 5),
                (text[100:] + text[:100], 8),
            ]
        ):
            params = hot(200, seed, extra_args={"prediction": prediction})
            result, tokens = steps_for(llm, prompt, params, cache_salt=f"{seed} {salt}")
            assert tokens_of([result]) == tokens_of([expected])
            assert tokens >= least, salt
            assert params.extra_args == {"prediction": prediction}

    def test_a_prediction_serves_only_its_own_request(self, llm, plain):
        (prompt,) = tiny_prompts([9], 5)
        text = generate(plain, [prompt], hot(60))[0].outputs[0].text
        steps_for(llm, prompt, hot(2, extra_args={"prediction": text}))
        assert steps_for(llm, prompt, hot(60))[1] < 1.2
        off = hot(60, extra_args={"prediction": text, "volley": "off"})
        assert steps_for(llm, prompt, off)[1] == 1

    def test_offline_the_requests_without_a_salt_share_answers_as_do_those_with_one(self, llm):
        (prompt,) = tiny_prompts([20], seed=12)
        salts = {"cache_salt": "a"}, {"cache_salt": "b"}, {}
        assert max(steps_for(llm, prompt, hot(60, 9), **it)[1] for it in salts) < 1.2
        assert min(steps_for(llm, prompt, hot(60, 9), **it)[1] for it in salts) > 4

    @pytest.mark.parametrize("given", [7, {"content": "a"}, [{"type": "image"}], "a" * 2**19])
    def test_a_bad_prediction_is_refused(self, given, llm):
        with pytest.raises(VLLMValidationError, match="prediction"):
            generate(llm, [[1]], hot(2, extra_args={"prediction": given}))


@cpu_only
@pytest.mark.parametrize("backend", ["xgrammar", "guidance", "outlines"])
def test_no_draft_that_the_grammar_forbids_is_verified(backend, steer, target, tmp_path):
    spec = defaults(drafting.language_model(tmp_path).path)
    settings = {"speculative_config": spec, "structured_outputs_config": {"backend": backend}}
    with engine(target, **settings | ROOMY) as llm:
        grammar = StructuredOutputsParams(choice=[known_text.WORD])
        params = SamplingParams(max_tokens=60, structured_outputs=grammar)
        params.extra_args = {"prediction": known_text.WORD[:20] + "HHHH"}
        result, tokens = steps_for(llm, [1, 2], params)
        assert result.outputs[0].text == known_text.WORD
        assert tokens > (3 if backend == "outlines" else 10)
        assert by_source(llm, "verified").total() - by_source(llm, "accepted").total() <= 1
        params.structured_outputs = StructuredOutputsParams(json=SCHEMA)
        params.max_tokens, params.logit_bias = 99, {0: -100}
        result, tokens = steps_for(llm, [1, 2], params)
        assert json.loads(result.outputs[0].text)["therestisforced"] == 7
        assert tokens > 2


@cpu_only
@pytest.mark.parametrize("case", ["fixed", "hybrid target", "other tokenizer"])
def test_sources_stay_within_k_where_they_must(case, steer, target, tmp_path):
    spec = defaults(drafting.language_model(tmp_path / "drafter").path)
    if case == "fixed":
        spec["speculator_options"] = {"adaptive": False}
    elif case == "hybrid target":
        target = add_characters(families.make(tmp_path / "hybrid", "LFM2")[0])
    else:
        target, _, spec["model"] = respelled.pair(tmp_path, drafting.language_model)
    with engine(target, speculative_config=spec, **ROOMY) as llm:
        off, on = (hot(90, extra_args={"volley": it}) for it in ("off", "on"))
        expected = tokens_of(generate(llm, [[1, 2]], off))
        assert tokens_of(generate(llm, [[1, 2]], on)) == expected
        results, longest = known_text.longest_step(llm, [[1, 2]], [hot(90)])
        assert tokens_of(results) == expected
        assert by_source(llm, "accepted")["answers"] > 50
        assert longest in (range(6, 2 + LONGEST_DRAFT) if case == "other tokenizer" else [5])
