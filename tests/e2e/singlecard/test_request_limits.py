"""No request ends an engine: each is answered or refused, and the one beside it completes."""

import contextlib
import math

import pytest
from vllm import SamplingParams, TokensPrompt

from tests.e2e import edges
from tests.e2e.engines import ON_CPU, counter, engine, generate, greedy, tokens_of, volley

# With the options that users get by default.
DRAFTERS = {"plain": None, "n-gram": {}, "sequential": {"noise": 0.02}, "pard": {"pard_token": 3}}
PROMPT = [1, 2, 3]
INT32_MAX, INT64_MAX = 2**31 - 1, 2**63 - 1


def biases(count):
    return dict.fromkeys(range(count), 1.0)


# What is just within a limit, what is past it, and what the refusal says.
LIMITS = {
    "logit_bias": ({"logit_bias": biases(1024)}, {"logit_bias": biases(1025)}, "limit is 1024"),
    "allowed_token_ids": (
        {"allowed_token_ids": edges.ids(1024)},
        {"allowed_token_ids": edges.ids(1025)},
        "limit is 1024",
    ),
    # The model has two end tokens of its own.
    "stop_token_ids with min_tokens": (
        {"stop_token_ids": edges.ids(126), "min_tokens": 1},
        {"stop_token_ids": edges.ids(127), "min_tokens": 1},
        "at most 128 stop tokens",
    ),
    "stop_token_ids and the model's own": (
        {"stop_token_ids": edges.ids(127)},
        {"stop_token_ids": edges.ids(128)},
        "max number is 128.*model's own",
    ),
    "the last child's seed": (
        {"n": 2, "seed": INT64_MAX - 1},
        {"n": 2, "seed": INT64_MAX},
        f"to {INT64_MAX - 1} with n=2",
    ),
    "a seed of 64 bits": ({"seed": INT64_MAX}, {"seed": 2**64 - 1}, f"to {INT64_MAX}"),
    "a seed of 65 bits": ({"seed": -(2**63)}, {"seed": 2**64}, "seed cannot be sent"),
    "max_tokens": (
        {"max_tokens": INT32_MAX - len(PROMPT)},
        {"max_tokens": 2**40},
        f"at most {INT32_MAX - len(PROMPT)}",
    ),
    "a count that is a float": ({"max_tokens": 2}, {"max_tokens": 2.0}, "wrong type"),
    "NaN": ({"logit_bias": {0: -math.inf}}, {"logit_bias": {0: math.nan}}, "cannot hold NaN"),
    "repetition_penalty": (
        {"repetition_penalty": 1.5e-45},
        {"repetition_penalty": 1e-46},
        "at least 1.4",
    ),
    "logprobs": ({"logprobs": edges.VOCAB}, {"logprobs": edges.VOCAB + 1}, "at most 1100"),
    "bad_words": (
        {"bad_words": [edges.IMAGE + "a"]},
        {"bad_words": [edges.IMAGE]},
        "token 1100.* 0 to 1099",
    ),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return edges.make_model(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def llm(request, target, tmp_path_factory):
    arguments = {}
    if (config := DRAFTERS[request.param]) is not None:
        drafter = edges.make_model(tmp_path_factory.mktemp("drafter"), **config) if config else None
        arguments["speculative_config"] = {"method": "volley", "model": drafter}
    with engine(target, **edges.ENGINE, **arguments) as llm:
        yield llm


@pytest.mark.parametrize("llm", DRAFTERS, indirect=True)
def test_each_limit_is_reached_and_a_request_past_it_is_told_the_limit(llm):
    prompt = TokensPrompt(prompt_token_ids=PROMPT)
    for name, (within, past, message) in LIMITS.items():
        with pytest.raises(ValueError, match=message):
            llm.generate([prompt] * 2, [greedy(4), SamplingParams(**past)], use_tqdm=False)
        (result,) = llm.generate(prompt, SamplingParams(**within), use_tqdm=False)
        assert {answer.finish_reason for answer in result.outputs} <= {"stop", "length"}, name


@pytest.mark.parametrize("llm", DRAFTERS, indirect=True)
def test_requests_from_the_edges_leave_the_one_beside_them_unharmed(llm, request, pytestconfig):
    alone, _ = edges.answer_beside(llm, [])
    # Each engine has its own seeds.
    seeds = [f"{request.node.name} {index}" for index in range(pytestconfig.option.seeds)]
    answered = 0
    for seed in seeds:
        tokens, count = edges.run_round(llm, seed)
        # On an accelerator, a score varies with the batch.
        assert tokens == alone if ON_CPU else len(tokens) == len(alone), seed
        answered += count
    assert 0.2 < answered / (edges.ROUND * len(seeds)) < 0.8


def test_the_smallest_step_that_start_up_names_verifies_every_draft(target, tmp_path):
    spec = volley(edges.make_model(tmp_path, pard_token=3), 8)
    with engine(target, speculative_config=spec, max_num_batched_tokens=17) as llm:
        generate(llm, [edges.ids(40)], greedy(20))
        steps = counter(llm, "spec_decode_num_drafts")
        assert counter(llm, "spec_decode_num_draft_tokens") == 8 * steps > 0


def test_the_longest_prompt_runs_beside_drafts_without_chunked_prefill(target, tmp_path):
    spec = {"method": "volley", "model": edges.make_model(tmp_path, pard_token=3)}
    arguments = {"enable_chunked_prefill": False, "max_num_batched_tokens": edges.CONTEXT}
    with engine(target, **edges.ENGINE, **arguments, speculative_config=spec) as llm:
        (answer,) = tokens_of(generate(llm, [[5] * (edges.CONTEXT - 1)], greedy(1)))
    assert len(answer) == 1


def test_a_prompt_that_no_step_could_hold_is_refused_instead_of_waiting_for_ever(target):
    arguments = {"enable_chunked_prefill": False, "max_num_scheduled_tokens": 20}
    with contextlib.ExitStack() as stack:
        try:
            llm = stack.enter_context(engine(target, **edges.ENGINE, **arguments))
        except ValueError as error:
            if "one step fits only 20" in str(error):
                pytest.skip("from 0.36, vLLM refuses to start such an engine")
            raise
        with pytest.raises(ValueError, match=r"21 tokens.*at most 20.*--enable-chunked-prefill"):
            generate(llm, [[5] * 21], greedy(2))
        assert len(tokens_of(generate(llm, [[5] * 20], greedy(2)))[0]) == 2
