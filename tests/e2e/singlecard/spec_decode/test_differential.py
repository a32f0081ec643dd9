"""Random engines under random traffic, against plain decoding. For a long run: --seeds 300."""

import itertools
import os
import random

from vllm import SamplingParams, TokensPrompt
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.utils.system_utils import get_mp_context

from tests import quantized
from tests.e2e import scripted
from tests.e2e.drafting import EVERY_KIND
from tests.e2e.engines import counter, cpu_only, defaults, details, engine, generate, tokens_of
from tests.models import CHARACTERS, END, GLM, ON_CPU, TINY_VOCAB, make_speaking

NUM_REQUESTS = 40
DTYPES = "float32", "bfloat16", "float16"
# As saved, quantized at load, and in two quantized checkpoints.
FORMATS = None, "int8_per_channel_weight_only", "W8A8", "FP8 by channel"


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))


def random_engine(rng):
    block_size = rng.choice([16, 32, 48])
    return {
        "block_size": block_size,
        "max_num_batched_tokens": rng.choice([16, 23, 64, 300]),
        "max_num_seqs": rng.choice([1, 3, 8, 16]),
        "num_gpu_blocks_override": rng.choice([350, 500, 5000]) // block_size,
        "enable_prefix_caching": rng.random() < 0.8,
    }


def random_prompts(rng):
    stems = [rng.choices(range(TINY_VOCAB), k=250) for _ in range(3)]
    return [
        rng.choice(stems)[: rng.choice([1, 15, 16, 32, 47, rng.randint(1, 120), 245])]
        + rng.choices(range(TINY_VOCAB), k=rng.choice([0, 1, 5]))
        for _ in range(NUM_REQUESTS)
    ]


def random_params(rng):
    def word():
        return "".join(rng.choices(CHARACTERS[1:], k=rng.randint(1, 2)))

    max_tokens, temperature = rng.randint(1, 50), rng.choice([0, 0.5, 1, 1.5])
    options = {
        "top_k": rng.randint(1, 9),
        "top_p": rng.uniform(0.3, 1),
        "min_p": rng.uniform(0, 0.4),
        "repetition_penalty": rng.uniform(0.7, 2),
        "presence_penalty": rng.uniform(-1, 2),
        "frequency_penalty": rng.uniform(-0.2, 1),
        "logit_bias": {rng.randrange(TINY_VOCAB): rng.uniform(-3, 3)},
        "logprobs": rng.randint(0, 5),
        "prompt_logprobs": rng.randint(0, 2),
        "stop": [word(), word()],
        "n": 2 if temperature else 1,
        "extra_args": {"volley": "off"},
    }
    constraints = {
        "allowed_token_ids": rng.sample(range(END), 5),
        "bad_words": [word(), word(), word()],
        "min_tokens": rng.randint(0, max_tokens),
        "stop_token_ids": [rng.randrange(END)],
        "ignore_eos": True,
    }
    if rng.random() < 0.15:  # Together with a grammar, those might leave no token.
        constraints = {"structured_outputs": StructuredOutputsParams(regex=r"([a-i]{3}-){9}")}
    else:
        constraints = {name: value for name, value in constraints.items() if rng.random() < 0.3}
    return SamplingParams(
        temperature=temperature,
        seed=rng.randrange(2**40),
        max_tokens=max_tokens,
        **{name: value for name, value in options.items() if rng.random() < 0.25} | constraints,
    )


def serve(target, arguments, prompts, params, answers, seed):
    """Runs in a process of its own, stepping the engine, so that a seed fixes every arrival."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    rng, finished, aborted = random.Random(seed), {}, set()
    with engine(target, **arguments) as llm:
        texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        llm.collective_rpc("watch_drafts", args=(rng.sample(texts, len(texts) * 3 // 4),))
        core, arrived = llm.llm_engine, 0
        while arrived < len(prompts) or core.has_unfinished_requests():
            while arrived < len(prompts) and rng.random() < 0.4:
                params[arrived].output_kind = RequestOutputKind.FINAL_ONLY
                prompt = TokensPrompt(prompt_token_ids=prompts[arrived])
                core.add_request(str(arrived), prompt, params[arrived])
                arrived += 1
            running = sorted(set(range(arrived)) - set(finished) - aborted)
            if running and rng.random() < 0.02:
                aborted.add(index := rng.choice(running))
                core.abort_request([str(index)])
            if core.has_unfinished_requests():
                finished |= {int(result.request_id): details([result]) for result in core.step()}
        pool = core.engine_core.engine_core.scheduler.kv_cache_manager.block_pool
        return finished, aborted, pool.get_usage(), counter(llm, "spec_decode_num_accepted_tokens")


def draw(seed):
    """The kinds take turns, so that few seeds cover them. The other two do not depend on that."""
    rng = random.Random(f"formats {seed}")
    # A GPU's rounding varies with the batch.
    dtypes, formats = (DTYPES, FORMATS) if ON_CPU else (DTYPES[:1], FORMATS[:1])
    return list(EVERY_KIND)[seed % len(EVERY_KIND)], rng.choice(dtypes), rng.choice(formats)


@cpu_only
def test_a_long_run_meets_every_kind_in_every_dtype_and_weight_format():
    drawn = {draw(seed) for seed in range(3000)}
    assert drawn == set(itertools.product(EVERY_KIND, DTYPES, FORMATS))


def test_any_mix_gives_plain_decodings_results(seed, tmp_path, monkeypatch):
    """With the default options. K follows a script and the clock by turns."""
    script = [*scripted.VARIED * 2, *[scripted.CLOCK] * 30]
    scripted.use(monkeypatch, tmp_path)(*script)
    rng, (kind, dtype, weight_format) = random.Random(seed), draw(seed)
    target = make_speaking(tmp_path / "target", **GLM if kind == "mtp" else {})
    drafter = EVERY_KIND[kind](tmp_path / "drafter", target)
    model = {"dtype": dtype}
    if weight_format in quantized.WRITERS:
        only = "self_attn" if kind == "mtp" else ""
        target, _ = quantized.quantize(target, tmp_path, weight_format, only)
    elif weight_format:
        model["quantization"] = weight_format
    spec = defaults(drafter.path, rng.randint(1, 5 if kind == "mlp" else 9))
    arguments = random_engine(rng) | model | {"speculative_config": spec}
    prompts = random_prompts(rng)
    params = [random_params(rng) for _ in prompts]
    with engine(target, **model) as reference:
        expected = generate(reference, prompts, params)
    answers = [tokens_of([result])[0] for result in expected]

    with get_mp_context().Pool(1) as pool:
        finished, aborted, cache_in_use, num_accepted = pool.apply(
            serve, (target, arguments, prompts, params, answers, seed)
        )

    assert set(finished) == set(range(NUM_REQUESTS)) - aborted
    for index, actual in finished.items():
        assert actual == details([expected[index]]), (arguments, params[index])
    assert cache_in_use == 0
    assert num_accepted > 0
