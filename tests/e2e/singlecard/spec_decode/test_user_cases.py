"""Ways in which speculation has failed elsewhere. Each result must be plain decoding's.

The engines have the default options. Drafts are steered to be right, so that each case falls in
the middle of accepted ones. K is held steady, then follows a script, and then the clock.
"""

import itertools
import json
import re

import pytest
from vllm import SamplingParams, TokensPrompt
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams

from tests.e2e import scripted
from tests.e2e.drafting import EVERY_KIND, K, watch
from tests.e2e.engines import (
    counter,
    cpu_only,
    defaults,
    details,
    engine,
    generate,
    greedy,
    tiny_prompts,
    tokens_of,
    volley,
)
from tests.models import END, ON_CPU

# One for each way of drafting. The differential test always has the others too.
USUAL = "sequential", "pard", "suffix", "hybrid", "eagle-3"
OTHERS = "p-eagle", "mlp", "n-gram", "pard-2"
KINDS = [*USUAL, *(pytest.param(it, marks=pytest.mark.long) for it in OTHERS)]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["red", "blue"]}, "b": {"type": "boolean"}},
    "required": ["a", "b"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield scripted.use(monkeypatch, tmp_path_factory.mktemp("script"))


@pytest.fixture(autouse=True)
def _steady(script):
    script(K)


@pytest.fixture(scope="module", params=KINDS)
def llm(request, script, target, tmp_path_factory):
    drafter = EVERY_KIND[request.param](tmp_path_factory.mktemp("drafter"), target)
    # A script reaches only an engine that was forked. With no model, only a fixed K has a drafter.
    spec = defaults if ON_CPU and request.param != "suffix" else volley
    with engine(target, speculative_config=spec(drafter.path, K)) as llm:
        yield llm


@pytest.fixture
def same(llm, plain, script):
    def same(prompts, params, answers=None):
        """`answers` may run on past the end of the output."""
        expected = generate(plain, prompts, params)
        answers = answers or [list(result.outputs[0].token_ids) for result in expected]
        for lengths, all_right in (([K], True), (scripted.VARIED, False), ([scripted.CLOCK], True)):
            script(*lengths)
            results, _ = watch(llm, prompts, params, answers, all_right)
            assert details(results) == details(expected)
        return [output for result in expected for output in result.outputs]

    return same


def sampled(seed=0, **settings):
    return SamplingParams(**{"seed": seed, "max_tokens": 24, "ignore_eos": True} | settings)


def test_prompt_log_probabilities_span_chunks_beside_decoding_requests(same):
    scored = greedy(9, prompt_logprobs=2, logprobs=2)
    same(tiny_prompts([3, 8, 150, 1, 70]), [greedy(40), greedy(40), scored, scored, scored])


@pytest.mark.parametrize("kind", ["string", "token", "end of text"])
def test_a_stop_inside_accepted_drafts_ends_the_output_there(kind, same, plain):
    prompts, endless = tiny_prompts([6] * 12, seed=1), sampled(logit_bias={END: 2.0})
    full = [result.outputs[0] for result in generate(plain, prompts, endless)]
    params = [
        sampled(logit_bias={END: 2.0}, logprobs=1, **stop)
        for i, output in enumerate(full)
        for stop in [
            {
                "string": {"stop": [output.text[i : i + 2] or "never"]},
                "token": {"stop_token_ids": [output.token_ids[i]]},
                "end of text": {"ignore_eos": False},
            }[kind]
        ]
    ]
    outputs = same(prompts, params, [list(output.token_ids) for output in full])
    stopped = [output for output in outputs if output.finish_reason == "stop"]
    assert len({len(output.token_ids) % (K + 1) for output in stopped}) >= 3


def test_of_a_stop_and_max_tokens_in_one_step_the_earlier_sets_the_reason(same, plain):
    prompts = tiny_prompts([9], seed=2)
    (answer,) = tokens_of(generate(plain, prompts, sampled()))
    assert answer[3] not in answer[:3]
    params = [sampled(max_tokens=count, stop_token_ids=[answer[3]]) for count in (3, 4, 5)]
    outputs = same(prompts * 3, params, [answer] * 3)
    assert [output.finish_reason for output in outputs] == ["length", "stop", "stop"]


def test_each_sampling_option_holds_at_every_draft_position(same, plain):
    settings = [
        {"min_tokens": 8, "ignore_eos": False, "logit_bias": {END: 9.0}},
        {"min_p": 0.3},
        {"top_k": 3},
        {"top_p": 0.6},
        {"temperature": 0.4},
        {"logit_bias": {5: 2.0}},
        {"allowed_token_ids": [1, 2, 3, 4]},
        {"repetition_penalty": 2.0},
        {"presence_penalty": 2.0},
        {"frequency_penalty": 1.0},
    ]
    prompts = tiny_prompts([7] * (len(settings) + 1), seed=3)
    free = generate(plain, prompts, sampled())
    settings.append({"bad_words": [re.search(r"\w\w\w", free[-1].outputs[0].text)[0]]})
    params = [sampled(logprobs=2, **setting) for setting in settings]
    outputs = same(prompts, params)
    assert all(
        list(output.token_ids) != tokens
        for output, tokens in zip(outputs, tokens_of(free), strict=True)
    ), "an option made no difference"
    same(prompts, params, tokens_of(free))  # Drafts that the options should now refuse.


def test_chosen_tokens_are_scored(same):
    same(tiny_prompts([4, 9]), [sampled(logprob_token_ids=[3, 30]), sampled(logprobs=4)])


def test_n_samples_are_independent(same):
    assert len({output.text for output in same([[1, 2, 3]], sampled(n=4))}) == 4


def test_a_seed_holds_beside_unseeded_requests(llm, plain):
    prompts, params = tiny_prompts([5] * 5), [sampled(7), *[sampled(None, top_p=0.8)] * 4]
    expected = details(generate(plain, prompts[:1], params[0]))
    first, second = (details(generate(llm, prompts, params)) for _ in range(2))
    assert first[:1] == second[:1] == expected
    assert first[1:] != second[1:]


def test_structured_output_is_valid_though_drafts_break_the_grammar(same):
    shapes = [
        {"json": SCHEMA},
        {"regex": r"[0-9]{3}-[a-f]{9}"},
        {"grammar": 'root ::= "[" ("an" | "the"){5} "]"'},
        {"choice": ["Hello World", "Hello there"]},
    ]
    params = [
        SamplingParams(
            seed=0,
            max_tokens=150,
            logit_bias={0: -5.0},
            logprobs=1,
            structured_outputs=StructuredOutputsParams(**shape),
        )
        for shape in shapes
    ]
    texts = [output.text for output in same(tiny_prompts([3] * 5), [*params, sampled()])]
    assert json.loads(texts[0]).keys() == {"a", "b"}
    assert re.fullmatch(shapes[1]["regex"], texts[1])
    assert re.fullmatch(r"\[(an|the){5}\]", texts[2])
    assert texts[3] in shapes[3]["choice"]


@pytest.mark.parametrize("allowed", [None, [1, 2, 3, 4, 5]])
def test_beam_search_finds_the_same_beams(allowed, llm, plain):
    prompts = [TokensPrompt(prompt_token_ids=prompt) for prompt in tiny_prompts([3, 16])]
    params = BeamSearchParams(beam_width=3, max_tokens=5, allowed_token_ids=allowed)

    def beams(llm):
        results = llm.beam_search(prompts, params)
        return [(beam.tokens, beam.cum_logprob) for result in results for beam in result.sequences]

    assert beams(llm) == beams(plain)


def test_the_prefix_cache_hits_as_often_as_without_speculation(llm, plain):
    prompts = tiny_prompts([17, 32, 33, 100], seed=9)

    def hits(llm):
        generate(llm, prompts, greedy(5))
        return [result.num_cached_tokens for result in generate(llm, prompts, greedy(5))]

    assert hits(llm) == hits(plain) == [16, 16, 32, 96]


def test_one_request_can_turn_drafting_off(llm, plain):
    prompts, seeds = tiny_prompts([5, 20], seed=4), itertools.count()

    def run(*switches):
        """Returns which requests the drafter drafted for, and whether any draft was verified."""
        hot = {"temperature": 2, "max_tokens": 21, "ignore_eos": True}
        params = [SamplingParams(seed=next(seeds), **hot) for _ in switches]
        answers = tokens_of(generate(plain, prompts, params))
        for own, switch in zip(params, switches, strict=True):
            own.extra_args = {"volley": switch}
        before = counter(llm, "spec_decode_num_drafts")
        results, steps = watch(llm, prompts, params, answers, all_right=True)
        assert tokens_of(results) == answers
        texts = [text for *_, guesses in steps for text, drafts in guesses if drafts]
        drafted = [any(text[: len(prompt)] == prompt for text in texts) for prompt in prompts]
        assert bool(steps) == any(drafted)
        return drafted, counter(llm, "spec_decode_num_drafts") > before

    assert run("on", "on") == ([True, True], True)
    assert run("off", "on") == ([False, True], True)
    assert run("off", "off") == ([False, False], False)
    with pytest.raises(VLLMValidationError, match='Set it to "on" or "off"'):
        run(False, False)


@pytest.mark.parametrize("fault", ["nan", "inf", pytest.param("ids", marks=cpu_only)])
def test_a_broken_drafter_costs_only_speed(fault, llm, plain):
    if llm.llm_engine.vllm_config.speculative_config.method in ("ngram", "suffix"):
        pytest.skip("its drafts are copied from text")
    prompts = tiny_prompts([4, 30, 70], seed=5)
    params = [greedy(20, logprobs=1), sampled(logprobs=1), sampled(frequency_penalty=1.0)]
    llm.collective_rpc("spoil_drafter", args=(fault,))
    try:
        results, steps = watch(llm, prompts, params)
    finally:
        llm.collective_rpc("spoil_drafter", args=(None,))
        llm.reset_prefix_cache()
    assert details(results) == details(generate(plain, prompts, params))
    # Later drafts may be copied from the text.
    assert 0 < len({drafts[0] for step in steps for _, drafts in step[2] if drafts}) <= 2
