"""Drafting from the answers to earlier requests."""

import pytest
from vllm import SamplingParams, TokensPrompt

from tests.e2e.drafting import K, watch
from tests.e2e.engines import counter, generate, tiny_engine, tiny_prompts, tokens_of
from tests.e2e.oracle import repeat


@pytest.fixture(scope="module")
def llm(target):
    spec = {"method": "suffix", "num_speculative_tokens": K}
    with tiny_engine(
        target, speculative_config=spec | {"speculator_options": {"adaptive": False}}
    ) as llm:
        yield llm


def hot(count, seed):
    """The text does not repeat itself."""
    return SamplingParams(temperature=2, seed=seed, max_tokens=count, ignore_eos=True)


def test_drafts_follow_an_earlier_answer_through_rejections_chunks_and_prefix_hits(llm, plain):
    prompts = tiny_prompts([20, 70, 130], seed=11)
    params = [hot(30, seed) for seed in range(3)]
    answers = tokens_of(generate(plain, prompts, params))
    texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    # At first there is only the request's own text.
    _, steps = watch(llm, prompts[-1:], params[-1], answers[-1:])
    own = [(repeat(text, K, 1), drafts) for *_, guesses in steps for text, drafts in guesses]
    assert [drafts for found, drafts in own if found] == [found for found, _ in own if found] != []

    generate(llm, prompts, params)
    results, steps = watch(llm, prompts, params, answers)
    assert tokens_of(results) == answers
    assert all(result.num_cached_tokens for result in results)
    # No prompt is stored, so an answer is found by its own first tokens.
    starts = {len(prompt) + count for prompt in prompts for count in range(4)}
    guesses = [it for *_, guesses in steps for it in guesses if len(it[0]) not in starts]
    assert len(guesses) > 20
    for context, drafts in guesses:
        # A last step may accept tokens past the end of the answer.
        (text,) = (text for text in texts if text[: len(context)] == context[: len(text)])
        rest = text[len(context) :][:K]
        assert drafts[: len(rest)] == rest


def test_offline_the_requests_without_a_salt_share_answers_as_do_those_with_the_same(llm):
    (prompt,) = tiny_prompts([20], seed=12)

    def accepted(salt):
        before = counter(llm, "spec_decode_num_accepted_tokens")
        salted = {"cache_salt": salt} if salt else {}
        llm.generate(TokensPrompt(prompt_token_ids=prompt, **salted), hot(41, 9), use_tqdm=False)
        return counter(llm, "spec_decode_num_accepted_tokens") - before

    alone = accepted("a")
    assert alone < 5
    assert [accepted("b"), accepted(None)] == [alone] * 2
    assert accepted("a") == accepted("b") == accepted(None) >= 28
