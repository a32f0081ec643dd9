"""Requests drawn from the edges of their parameters' ranges, and a model that can reach them."""

import math
import random

import numpy as np
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import GenerationConfig, PreTrainedTokenizerFast
from vllm import SamplingParams, TokensPrompt
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RepetitionDetectionParams, StructuredOutputsParams

from tests.models import CHARACTERS, make_tiny

# More tokens than any of the sampler's tables holds.
VOCAB = 1100
END, END_OF_TURN, THINK, THOUGHT = range(VOCAB - 4, VOCAB)
# Only the tokenizer has this one, as Gemma 3's has an image token that its text models lack.
IMAGE = "<image>"
CONTEXT = 64
# The requests that are drawn from one seed.
ROUND = 32
ENGINE = {
    "max_model_len": CONTEXT,
    "max_logprobs": 2 * VOCAB,
    "scheduling_policy": "priority",
    "reasoning_config": {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"},
}


def make_model(folder, **config):
    words = [*CHARACTERS, *(f"x{i}" for i in range(END - len(CHARACTERS)))]
    tokenizer = Tokenizer(BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    tokenizer.add_tokens(["<turn>", "<think>", "</think>", IMAGE], special_tokens=True)
    tokenizer.save_pretrained(folder)
    path = make_tiny(folder, vocab_size=VOCAB, eos_token_id=END, **config)
    GenerationConfig(eos_token_id=[END, END_OF_TURN]).save_pretrained(folder)
    return path


def ids(count):
    return list(range(count))


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


WIDTHS = [2**bits + step for bits in (31, 32, 63, 64) for step in (-2, -1, 0)]
WRONG_TYPES = [2.0, 2.5, np.int64(2), True]
COUNTS = [0, 1, 2, *WIDTHS, *WRONG_TYPES]
FLOATS = [0, 5e-324, 1e-46, 1e-45, 1e-38, 1e-5, 1 - 1e-9, 1, math.inf, math.nan, np.float32(0.5)]
ID_LISTS = [[], [0], [END], [VOCAB - 1], [VOCAB], [-1], [0, 0], [1.0], (1, 2), [np.int64(1)]]
ID_LISTS += [ids(count) for count in (126, 127, 128, 129, 256, 257, 1024, 1025)]
LOGPROBS = [-1, 0, 1, VOCAB, VOCAB + 1, 2 * VOCAB, False, *WRONG_TYPES]
BIASES = [100, 1e38, 1e300, -1e300, math.inf, -math.inf, math.nan, 2**64, np.float32(1)]

PARAMETERS = {
    "n": [2, 3, 7],
    "temperature": [*FLOATS, 0, 0, 2],
    "top_p": FLOATS,
    "min_p": FLOATS,
    "top_k": [-1, VOCAB, VOCAB + 1, *COUNTS],
    "presence_penalty": [-2, 2, math.nan],
    "frequency_penalty": [-2, 2, math.nan],
    "repetition_penalty": [*FLOATS, 3e38, 1e39, 1e308],
    "seed": [-2, -1, -(2**63), -(2**63) - 1, "1", *COUNTS],
    "max_tokens": [None, CONTEXT, 2**31 - CONTEXT, 2**40, *COUNTS],
    "min_tokens": [1, 1, 6, CONTEXT, 2**31 - CONTEXT, *WRONG_TYPES],
    "ignore_eos": [True, 1],
    "stop": ["a", "\ud800", ["a" * 10000], ["\0"]],
    "stop_token_ids": ID_LISTS,
    "allowed_token_ids": ID_LISTS,
    "logprob_token_ids": ID_LISTS,
    "logit_bias": [{token: bias} for token in (0, END) for bias in BIASES]
    + [dict.fromkeys(tokens, 1.0) for tokens in ID_LISTS],
    "bad_words": [[IMAGE], ["a" + IMAGE], [IMAGE + "a"], ["a" * 1024], ["a" * 1025], ["Ġ"], ["é"]]
    + [[str(i) for i in range(count)] for count in (128, 129)],
    "logprobs": LOGPROBS,
    "prompt_logprobs": LOGPROBS,
    "prompt_logprob_start": COUNTS,
    "flat_logprobs": [True],
    "detokenize": [False],
    "stream_interval": COUNTS,
    "skip_reading_prefix_cache": [False, True],
    "thinking_token_budget": COUNTS,
    "trace_decode_token_ids": [[1]],
    "repetition_detection": [
        RepetitionDetectionParams(size, 0, count)
        for size in (1, 2**63, 2**64)
        for count in (2, 2**63)
    ],
    "structured_outputs": [
        {"regex": ""},
        {"regex": "[ab]{70}"},
        {"regex": "é"},
        {"choice": ["a", "Hello"]},
        {"json": {"enum": [2**70]}},
        {"json_object": True},
    ],
    "extra_args": [
        {"volley": "off"},
        {"volley": ["off"]},
        {"a": object()},
        {1: "\ud800"},
        {"kv_transfer_params": "a"},
        {"kv_transfer_params": {"do_remote_prefill": True, "remote_prefill_cached_tokens": -1}},
        {"ec_transfer_params": 1},
        nested(200),
    ],
}
# Repeats give the n-gram drafter matches, and 17 tokens leave one past a cached block.
PROMPTS = [
    [1],
    [THINK],
    [1, 2] * 8 + [1],
    [THINK, 3] * 20,
    [5] * (CONTEXT - 2),
    [5] * (CONTEXT - 1),
]
ODD_PROMPTS = [[], [5] * CONTEXT, [VOCAB], [-1], [1.5], (1, 2), [np.int64(1)], [True]]
PRIORITIES = [-1, -(2**63), -(2**63) - 1, *COUNTS]
SALTS = ["a", "\ud800", 1]


def draw(rng):
    """Most values are refused alone, so few are drawn at a time, or little would reach a worker."""

    def seldom(values, usual):
        return rng.choice(values) if rng.random() < 0.1 else usual

    names = rng.sample(sorted(PARAMETERS), rng.randint(1, 3))
    settings = {"max_tokens": 6} | {name: rng.choice(PARAMETERS[name]) for name in names}
    tokens = seldom(ODD_PROMPTS, rng.choice(PROMPTS))
    if len(tokens) > 1 and rng.random() < 0.05:
        settings["prompt_logprob_token_ids"] = [rng.choice(ID_LISTS[1:6])] * (len(tokens) - 1)
    prompt = TokensPrompt(prompt_token_ids=tokens, cache_salt=seldom(SALTS, None))
    return prompt, settings, seldom(PRIORITIES, 0)


def submit(llm, name, prompt, settings, priority=0):
    if constraint := settings.get("structured_outputs"):
        settings = settings | {"structured_outputs": StructuredOutputsParams(**constraint)}
    llm.llm_engine.add_request(name, prompt, SamplingParams(**settings), priority=priority)


def finish(llm):
    """The last output of each request that is in the engine, by its name."""
    outputs = {}
    while llm.llm_engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in llm.llm_engine.step()}
    return outputs


def answer_beside(llm, requests):
    """Runs them beside an ordinary request. Returns its tokens, and how many were answered."""
    ordinary = {"temperature": 0, "max_tokens": 10, "ignore_eos": True}
    submit(llm, "ordinary", TokensPrompt(prompt_token_ids=[7, 8, 9, 7, 8]), ordinary)
    taken = {}
    for index, (prompt, settings, priority) in enumerate(requests):
        try:
            submit(llm, str(index), prompt, settings, priority)
        except (ValueError, VLLMValidationError):  # vLLM's own refusals are not ValueErrors.
            continue
        taken[str(index)] = settings
    outputs = finish(llm)
    assert outputs.keys() == {"ordinary", *taken}
    for name, settings in taken.items():
        assert outputs[name].finished, settings
        for answer in outputs[name].outputs:
            assert all(0 <= token < VOCAB for token in answer.token_ids), settings
            # A grammar can leave no token to choose, and vLLM then fails that request alone.
            assert answer.finish_reason != "error" or "structured_outputs" in settings, settings
    return list(outputs["ordinary"].outputs[0].token_ids), len(taken)


def run_round(llm, seed):
    rng = random.Random(seed)
    return answer_beside(llm, [draw(rng) for _ in range(ROUND)])
