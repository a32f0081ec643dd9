"""One check of predictions and grammars, for any backend and drafter, on a target that counts."""

import random
import re

import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.e2e import counting
from tests.e2e.engines import by_source, generate, tokens_of
from tests.models import CHARACTERS

WORD = "".join(random.Random(0).choices("abcdefHW0123456789", k=45))
PATTERN = f"{WORD[:7]}[g-w]{{3}}{WORD[7:]}[g-w]{{2}}"


def spelled(tokens):
    return "".join(CHARACTERS[it] for it in tokens)


def longest_step(llm, prompts, params):
    """The last results, and the most tokens that one step gave a request."""
    core, results, longest = llm.llm_engine, {}, 0
    for index, prompt in enumerate(prompts):
        core.add_request(str(index), {"prompt_token_ids": prompt}, params[index])
    lengths = dict.fromkeys(map(str, range(len(prompts))), 0)
    while core.has_unfinished_requests():
        for result in core.step():
            name, length = result.request_id, len(result.outputs[0].token_ids)
            results[name], longest = result, max(longest, length - lengths[name])
            lengths[name] = length
    return [results[name] for name in lengths], longest


def check(llm):
    """Raises if a text is wrong, or a source has few drafts accepted. Returns the longest step."""
    torch.manual_seed(2)
    texts = counting.texts(3, 6 + counting.LENGTH).tolist()
    prompts, answers = [it[:6] for it in texts], [it[6:] for it in texts]
    right, edited = spelled(answers[0]), spelled(answers[1])
    predictions = right, f"{edited[:15]}H{edited[16:30]}abc{edited[30:]}", "Hab" * 20
    params = [
        SamplingParams(temperature=0, max_tokens=counting.LENGTH, extra_args={"prediction": it})
        for it in predictions
    ]
    before = by_source(llm, "accepted")
    assert tokens_of(generate(llm, prompts, params)) == answers

    grammars = {"choice": [WORD]}, {"regex": PATTERN}
    params = [
        SamplingParams(seed=0, max_tokens=60, structured_outputs=StructuredOutputsParams(**it))
        for it in grammars
    ]
    params.append(SamplingParams(temperature=0, max_tokens=counting.LENGTH))
    (choice, regex, free), longest = longest_step(llm, prompts, params)
    assert choice.outputs[0].text == WORD
    assert re.fullmatch(PATTERN, regex.outputs[0].text), regex.outputs[0].text
    assert tokens_of([free]) == answers[2:]
    accepted = by_source(llm, "accepted") - before
    assert accepted["prediction"] > 15, accepted
    assert accepted["grammar"] > len(WORD), accepted
    return longest
