"""Starting engines, and reading what they did."""

import contextlib
import gc
import math
import random
from collections import Counter

import pytest
from vllm import LLM, SamplingParams, TokensPrompt
from vllm.platforms import current_platform

from tests.models import ON_CPU, TINY_VOCAB

# Steps this small split most prompts into chunks, and mix them with decoding requests.
SMALL = {
    "dtype": "float32",
    "block_size": 16,
    "max_model_len": 256,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 6,
    "worker_extension_cls": "tests.e2e.spy.DraftSpy",
}
# Several engines run at once, and each would take most of a GPU.
SHARE = {} if ON_CPU else {"gpu_memory_utilization": 0.15, "kv_cache_memory_bytes": 1 << 29}
SMALL |= SHARE
cpu_only = pytest.mark.skipif(not ON_CPU, reason="only the CPU backend promises this")
# On both sides of the edges of 16-token blocks.
PROMPT_LENGTHS = (1, 2, 15, 16, 17, 31, 33, 70, 130)


def require_devices(arguments):
    count = arguments.get("tensor_parallel_size", 1) * arguments.get("data_parallel_size", 1)
    if not ON_CPU and current_platform.device_count() < count:
        pytest.skip(f"it needs {count} devices")


@contextlib.contextmanager
def engine(model, **arguments):
    require_devices(arguments)
    gc.freeze()  # Otherwise most of a start goes on collecting the imported modules' objects.
    # A process has one set of metrics, so a plain engine beside a speculating one leaves them be.
    llm = LLM(model, disable_log_stats="speculative_config" not in arguments, **SMALL | arguments)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def tiny_engine(model, **arguments):
    return engine(model, skip_tokenizer_init=True, **arguments)


def defaults(drafter, num_drafts=4):
    """The options that users get."""
    return {"method": "volley", "model": drafter, "num_speculative_tokens": num_drafts}


def volley(drafter, num_drafts=4, **options):
    """For tests of the drafts themselves: K is fixed, and every draft is the model's own."""
    options = {"adaptive": False, "copy_repeats": False} | options
    return defaults(drafter, num_drafts) | {"speculator_options": options}


def tiny_prompts(lengths=PROMPT_LENGTHS, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(TINY_VOCAB), k=length) for length in lengths]


def greedy(count, **settings):
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **settings)


def generate(llm, prompts, params):
    prompts = [TokensPrompt(prompt_token_ids=prompt) for prompt in prompts]
    return llm.generate(prompts, params, use_tqdm=False)


def generate_together(llm, prompts, params):
    """Queues every prompt before the first step."""
    llm.sleep(level=0)
    llm.enqueue([{"prompt_token_ids": it} for it in prompts], params)
    llm.wake_up()
    return llm.wait_for_completion(use_tqdm=False)


def tokens_of(results):
    return [list(output.token_ids) for result in results for output in result.outputs]


class Near(float):
    __hash__ = None

    def __eq__(self, other):
        return math.isclose(self, other, abs_tol=1e-3)


def details(results):
    """All that a client can see of each answer. On a GPU, a score varies with the batch."""

    def near(value):
        return value if ON_CPU or value is None else Near(value)

    def scores(positions):
        return positions and [
            position and {token: (near(it.logprob), it.rank) for token, it in position.items()}
            for position in positions
        ]

    return [
        (
            scores(result.prompt_logprobs),
            list(output.token_ids),
            output.text,
            scores(output.logprobs),
            near(output.cumulative_logprob),
            output.finish_reason,
            output.stop_reason,
        )
        for result in results
        for output in result.outputs
    ]


def counter(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


def by_source(llm, kind):
    """kind: "verified" or "accepted"."""
    metrics = (it for it in llm.get_metrics() if it.name == f"vllm:volley_{kind}_tokens")
    return Counter({it.labels["source"]: it.value for it in metrics})


def acceptance(llm):
    accepted = counter(llm, "spec_decode_num_accepted_tokens")
    return accepted / counter(llm, "spec_decode_num_verified_tokens")


def accepted_by_position(llm):
    name = "vllm:spec_decode_num_accepted_tokens_per_pos"
    (accepted,) = (metric.values for metric in llm.get_metrics() if metric.name == name)
    return [count / counter(llm, "spec_decode_num_drafts") for count in accepted]
