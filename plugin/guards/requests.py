"""Refuses the requests that vLLM accepts and then cannot run.

vLLM meets these limits only in its worker, its scheduler, or the thread that decodes requests for
them. An error there ends the engine, and every request in it.
"""

import asyncio
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from vllm import envs
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core_client import _with_packed_prompt
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from . import RequestRefused

# The widths of the tables in vLLM's `sample/logit_bias.py`, which only a worker should import.
MAX_BIASES, MAX_ALLOWED_TOKENS, MAX_STOP_TOKENS = 1024, 1024, 128
# The worker keeps lengths in int32, seeds in int64 and penalties in float32.
INT32, INT64 = np.iinfo(np.int32), np.iinfo(np.int64)
SMALLEST_FLOAT32 = float(np.finfo(np.float32).smallest_subnormal)
# Requests reach several workers by pickle, which spends two of Python's 1,000 frames on each level
# of nesting. The rest is left for the engine's own stack.
MAX_NESTING = 400
ENCODING_ERRORS = (TypeError, ValueError, OverflowError, RecursionError)

# The parameter at fault, and what to tell the client.
Problem = tuple[str | None, str]


def check(request: EngineCoreRequest, config: VllmConfig) -> None:
    """`request` is as the engine would get it, with the model's own stop tokens added."""
    for parameter, message in _problems(request, config):
        raise RequestRefused(message, parameter=parameter)


def _problems(request: EngineCoreRequest, config: VllmConfig) -> Iterator[Problem]:
    if _will_be_encoded():  # First, because the other checks rely on each value's type.
        yield from _of_encoding(request)
    if (params := request.sampling_params) is not None:
        yield from _of_lengths(request, config)
        yield from _of_sampler_tables(params)
        yield from _of_numbers(params)
        yield from _of_vocabulary(params, config.model_config.get_vocab_size())
        yield from _of_extra_args(params.extra_args or {}, config)


def _will_be_encoded() -> bool:
    """False only for an offline engine in its caller's process. A server has an event loop."""
    return envs.VLLM_ENABLE_V1_MULTIPROCESSING or asyncio._get_running_loop() is not None


def _of_encoding(request: EngineCoreRequest) -> Iterator[Problem]:
    """Encodes and decodes it as vLLM will. Decoding checks types, and validates it again."""
    request = msgspec.structs.replace(request, mm_features=None, prompt_embeds=None)
    try:
        encoded = MsgpackEncoder().encode(_with_packed_prompt(request))
    except ENCODING_ERRORS as error:
        name = _unencodable_field(request)
        yield (
            name,
            f"{name} cannot be sent to the engine: {error}. Use valid Unicode, and Python's own "
            "numbers, with integers from -2**63 to 2**64 - 1.",
        )
        return
    try:
        MsgpackDecoder(EngineCoreRequest).decode(encoded)
    except VLLMValidationError as error:
        has_grown = error.parameter == "stop_token_ids"
        why = " The model's own end-of-sequence tokens count too." if has_grown else ""
        yield error.parameter, error.args[0] + why
    except ENCODING_ERRORS as error:
        yield None, f"A value in the request has the wrong type: {error}."


def _unencodable_field(request: EngineCoreRequest) -> str:
    fields = msgspec.structs.asdict(request.params) | msgspec.structs.asdict(request)
    for name, value in fields.items():
        try:
            MsgpackEncoder().encode(value)
        except ENCODING_ERRORS:
            return name
    return "prompt_token_ids"  # It encodes as it is, but not once packed into integers.


def _of_lengths(request: EngineCoreRequest, config: VllmConfig) -> Iterator[Problem]:
    tokens = request.prompt_embeds if request.prompt_token_ids is None else request.prompt_token_ids
    # A prompt that is streamed in may grow to fill the context.
    longest = config.model_config.max_model_len if request.resumable else len(tokens)
    if request.sampling_params.max_tokens > (limit := INT32.max - longest):
        yield (
            "max_tokens",
            f"max_tokens can be at most {limit} with this prompt. For as many tokens as fit in "
            "the context, set it to None.",
        )

    scheduler, spec = config.scheduler_config, config.speculative_config
    step = scheduler.max_num_batched_tokens - (spec.max_num_new_slots_for_drafting if spec else 0)
    step = min(step, scheduler.max_num_scheduled_tokens or step)
    # It would wait for ever at the head of the queue, with every later request behind it.
    if not scheduler.enable_chunked_prefill and len(tokens) > step:
        yield (
            "prompt",
            f"The prompt has {len(tokens)} tokens, and without chunked prefill a step takes at "
            f"most {step}. Shorten it, or start the engine with --enable-chunked-prefill.",
        )


def _of_sampler_tables(params: SamplingParams) -> Iterator[Problem]:
    for name, limit in (("logit_bias", MAX_BIASES), ("allowed_token_ids", MAX_ALLOWED_TOKENS)):
        if (count := len(getattr(params, name) or ())) > limit:
            yield name, f"{name} has {count} entries, and the limit is {limit}."
    if params.min_tokens and (count := len(params.all_stop_token_ids)) > MAX_STOP_TOKENS:
        yield (
            "stop_token_ids",
            f"With min_tokens, a request can have at most {MAX_STOP_TOKENS} stop tokens. This one "
            f"has {count}, counting the model's own end-of-sequence tokens.",
        )


def _of_numbers(params: SamplingParams) -> Iterator[Problem]:
    highest = INT64.max - (params.n - 1)
    if params.seed is not None and not INT64.min <= params.seed <= highest:
        why = f" with n={params.n}, since each answer takes the next seed" if params.n > 1 else ""
        yield "seed", f"seed must be from {INT64.min} to {highest}{why}."
    # Each of these turns logits into NaN, and the sampler would then pick a forbidden token.
    if params.repetition_penalty < SMALLEST_FLOAT32:
        yield "repetition_penalty", f"repetition_penalty must be at least {SMALLEST_FLOAT32}."
    if any(bias != bias for bias in (params.logit_bias or {}).values()):
        yield "logit_bias", "logit_bias cannot hold NaN. To forbid a token, give it -inf."


def _of_vocabulary(params: SamplingParams, size: int) -> Iterator[Problem]:
    for name in ("logprobs", "prompt_logprobs"):  # --max-logprobs may allow more.
        if (getattr(params, name) or 0) > size:
            yield name, f"{name} can be at most {size}, the size of the model's vocabulary."
    # The sampler writes to the logits of these tokens. They come from the tokenizer or from the
    # generation config, which may know more tokens than the model.
    for name, tokens in (
        ("bad_words", [word[-1] for word in params.bad_words_token_ids or ()]),
        ("min_tokens", params.all_stop_token_ids if params.min_tokens else ()),
    ):
        if outside := [token for token in tokens if not 0 <= token < size]:
            yield (
                name,
                f"{name} would hold back token {outside[0]}, but the model's tokens run from 0 to "
                f"{size - 1}. Change or remove {name}.",
            )


def _of_extra_args(extra_args: dict[str, Any], config: VllmConfig) -> Iterator[Problem]:
    for name in ("kv_transfer_params", "ec_transfer_params"):
        if not isinstance(extra_args.get(name) or {}, dict):
            yield name, f"{name} must be an object."
    has_one_worker = config.parallel_config.distributed_executor_backend == "uni"
    if not has_one_worker and _nests_deeper(extra_args, MAX_NESTING):
        yield "extra_args", f"Extra arguments can nest at most {MAX_NESTING} levels deep."


def _nests_deeper(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        children = (it.values() if isinstance(it, dict) else it for it in level)
        level = [it for group in children for it in group if isinstance(it, (dict, list, tuple))]
        if not level:
            return False
    return True
