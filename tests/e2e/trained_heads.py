"""One check of a drafter that is often right, for any backend and any layout of ranks."""

from vllm import SamplingParams

from tests.e2e import counting
from tests.e2e.engines import acceptance, generate, greedy, tokens_of

KINDS = *counting.HEADS, "suffix"


def seeded(count, length):
    return [SamplingParams(temperature=0.7, seed=i, max_tokens=length) for i in range(count)]


def plain(params):
    params = params.clone()
    params.extra_args = {"volley": "off"}
    return params


def check_text_and_acceptance(llm, count=24, length=28):
    """Greedy text is known. Returns the seeded text, which must be that of undrafted requests."""
    prompts, answers = (it[:count] for it in counting.prompts_and_answers())
    params = seeded(count, length)
    # This comes first, so that a suffix drafter has answers to go on.
    expected = tokens_of(generate(llm, prompts, list(map(plain, params))))
    assert tokens_of(generate(llm, prompts, params)) == expected
    assert tokens_of(generate(llm, prompts, greedy(length))) == [it[:length] for it in answers]
    assert acceptance(llm) > 0.7
    return expected
