"""One check of a drafter that is often right, for any backend and any layout of ranks."""

import numpy as np
from vllm import SamplingParams

from tests.e2e import counting
from tests.e2e.engines import counter, generate, greedy, tokens_of
from vllm_volley.spec_decode.config import spec

KINDS = *counting.HEADS, "suffix"


def seeded(count, length):
    return [SamplingParams(temperature=0.7, seed=i, max_tokens=length) for i in range(count)]


def plain(params):
    params = params.clone()
    params.extra_args = {"volley": "off"}
    return params


def drafts(llm):
    return np.array(
        [counter(llm, f"spec_decode_num_{it}_tokens") for it in ("accepted", "verified")]
    )


def check_text_and_acceptance(llm, count=24, length=28):
    """Greedy text is known. Returns the seeded text, which must be that of undrafted requests."""
    is_suffix = spec.of(llm.llm_engine.vllm_config.speculative_config).name == "suffix"
    if is_suffix:  # Prompts are not stored, so the first drafts of each answer are wasted.
        length = 28
    prompts, answers = (it[:count] for it in counting.prompts_and_answers())
    params = seeded(count, length)
    expected = tokens_of(generate(llm, prompts, list(map(plain, params))))
    if is_suffix:
        # It needs answers to go on, and those that were switched off have left none.
        assert tokens_of(generate(llm, prompts, params)) == expected
        generate(llm, prompts, greedy(length))
    before = drafts(llm)
    assert tokens_of(generate(llm, prompts, params)) == expected
    assert tokens_of(generate(llm, prompts, greedy(length))) == [it[:length] for it in answers]
    accepted, verified = drafts(llm) - before
    if is_suffix:  # Its drafts run on to long odds, so it is judged by the text that they give.
        verified = 2 * count * length
    assert accepted / verified > 0.7, (accepted, verified)
    return expected
