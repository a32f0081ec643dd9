import functools

import pytest
from transformers import AutoTokenizer

from tests.e2e import oracle
from tests.e2e.engines import (
    PROMPT_LENGTHS,
    acceptance,
    cpu_only,
    engine,
    generate,
    greedy,
    tokens_of,
    volley,
)
from tests.models import DISTILGPT2, GPT2, SMOLLM, fetch

NEW_TOKENS = 40
TEXT = (
    "The lighthouse keeper climbed the stairs every evening at dusk, counting them as he went. "
    "There were one hundred and twelve, and the ninth from the top had creaked since the storm. "
    "From the gallery he could see the fishing boats come home, first the small ones and then the "
    "trawlers, each with a cloud of gulls behind it. He trimmed the wick, wound the clockwork and "
    "wrote the weather in the log. In winter the supply boat came once a month, if it came at all, "
    "and he learned to bake bread, mend nets and play chess against himself. His sister wrote from "
    "the city that he ought to give it up, that machines would do the work, and that there was "
    "a room for him above the shop. He read each letter twice and put it in the drawer."
)


@functools.cache
def prompts_and_answers(model):
    tokens = AutoTokenizer.from_pretrained(fetch(model)).encode(TEXT)
    prompts = [tokens[start : start + length] for start, length in enumerate(PROMPT_LENGTHS)]
    assert tuple(map(len, prompts)) == PROMPT_LENGTHS
    return prompts, oracle.published_answers(model, prompts, NEW_TOKENS)


@pytest.mark.parametrize("model", [SMOLLM, GPT2])
def test_greedy_output_equals_transformers_with_and_without_a_prefix_hit(model):
    prompts, answers = prompts_and_answers(model)
    with engine(model) as llm:
        missed, hit = (generate(llm, prompts, greedy(NEW_TOKENS)) for _ in range(2))
    assert (missed[-1].num_cached_tokens, hit[-1].num_cached_tokens) == (0, 128)
    assert tokens_of(missed) == answers
    assert tokens_of(hit) == answers


@pytest.mark.parametrize(("model", "drafter"), [(SMOLLM, SMOLLM), (GPT2, DISTILGPT2)])
@cpu_only
def test_an_int8_drafter_misses_some_drafts_and_changes_no_token(model, drafter):
    prompts, answers = prompts_and_answers(model)
    with engine(model, speculative_config=volley(fetch(drafter))) as llm:
        assert llm.collective_rpc("head_formats") == [["original", "fine_int8"]]
        assert tokens_of(generate(llm, prompts, greedy(NEW_TOKENS))) == answers
        assert 0.3 < acceptance(llm) < 1


@pytest.mark.parametrize("model", [pytest.param(SMOLLM, marks=pytest.mark.long), GPT2])
def test_a_model_drafting_for_itself_is_accepted(model):
    prompts, answers = prompts_and_answers(model)
    with engine(model, speculative_config=volley(model, draft_weights="original")) as llm:
        for _ in ("a prefix miss", "a prefix hit"):
            assert tokens_of(generate(llm, prompts, greedy(NEW_TOKENS))) == answers
        assert acceptance(llm) >= 0.99


@cpu_only
def test_speculation_changes_no_bit_in_bfloat16():
    prompts, _ = prompts_and_answers(SMOLLM)

    def log_probabilities(**arguments):
        with engine(SMOLLM, dtype="bfloat16", **arguments) as llm:
            results = generate(llm, prompts, greedy(NEW_TOKENS, logprobs=2))
        return [result.outputs[0].logprobs for result in results]

    assert log_probabilities(speculative_config=volley(SMOLLM)) == log_probabilities(max_num_seqs=2)
