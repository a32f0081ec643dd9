"""One check that speculation changes nothing, under prefix caching and preemption."""

from vllm import SamplingParams

from tests.e2e.engines import counter, details, greedy
from tests.e2e.trained_heads import plain

# Room for one request of the longest context, and so not for a batch of a test's prompts.
TIGHT = {"max_model_len": 128, "num_gpu_blocks_override": 11}
COUNT = 24


def check(llm, prompts, adapters=None):
    """Returns greedy results with log-probabilities. The engine must be made to preempt."""

    def run(params):
        return llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)

    seeded = SamplingParams(seed=1, max_tokens=COUNT, logprobs=3, ignore_eos=True)
    for params in (seeded, greedy(COUNT, logprobs=5)):
        results = run(params)
        assert details(results) == details(run(plain(params)))
    assert counter(llm, "spec_decode_num_accepted_tokens") > 0
    assert counter(llm, "num_preemptions") > 0
    return results


def as_prompts(texts):
    return [{"prompt_token_ids": it} for it in texts]
