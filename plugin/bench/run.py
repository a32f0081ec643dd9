"""A whole run, from the engine's settings to the report. This is the side that imports vLLM."""

import platform
import sys
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config

from .. import conversations
from ..spec_decode import traits
from ..spec_decode.scheduling.sources import prediction
from . import measure, report

# The length of the untimed answers that come first. They pay for whatever runs only once.
WARM_UP_TOKENS = 8


def check_platform() -> None:
    if not traits.of_platform().has_volley_engine:
        raise ValueError(
            "This needs one of Volley's backends, where a request can turn drafting off. On "
            f"{type(current_platform).__name__} both sides would be the same. `volley doctor` "
            "says how the backend was chosen. Here, run `vllm bench throughput` with and without "
            "--speculative-config instead."
        )


def engine_arguments(given: dict[str, Any], concurrency: list[int]) -> dict[str, Any]:
    if given.get("enable_prefix_caching"):
        raise ValueError(
            "With prefix caching, the side that goes second would skip its prompts. "
            "Drop --enable-prefix-caching."
        )
    arguments = {"enable_prefix_caching": False, "max_num_seqs": max(concurrency)} | given
    if arguments["max_num_seqs"] < max(concurrency):
        raise ValueError(
            f"--max-num-seqs {arguments['max_num_seqs']} cannot run {max(concurrency)} requests "
            "at once. Raise it, or lower --concurrency."
        )
    return arguments


def tokenize(model_config: Any, prompts: list[conversations.Conversation]) -> list[list[int]]:
    tokenizer, limit = cached_tokenizer_from_config(model_config), model_config.max_model_len
    tokenized: list[list[int]] = []
    for number, messages in enumerate(prompts, 1):
        tokenized.append(tokens := measure.Prompt(conversations.tokenize(tokenizer, messages)))
        if "settings" in messages[0]:
            try:
                _add_settings(tokens, messages[0])
            except (ValueError, VLLMValidationError) as error:
                problem = " ".join(str(error).split())
                raise ValueError(f"Prompt {number} is not a valid request: {problem}") from None
        if not tokens:
            raise ValueError(f"The target's tokenizer makes nothing of prompt {number}. Remove it.")
        if len(tokens) >= limit:
            raise ValueError(
                f"Prompt {number} has {len(tokens)} tokens, and the context holds {limit}. "
                "Shorten it, or raise --max-model-len."
            )
    return tokenized


def _add_settings(prompt: measure.Prompt, first: dict[str, Any]) -> None:
    """As a server would take them, if its tool parser has no format of its own."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.sampling_params import StructuredOutputsParams
    from vllm.tool_parsers.utils import get_json_schema_from_tools

    request = ChatCompletionRequest(messages=[], tools=first.get("tools"), **first["settings"])
    prompt.structured_outputs = request.extract_structured_outputs()
    if schema := get_json_schema_from_tools(request.tool_choice, request.tools):
        prompt.structured_outputs = StructuredOutputsParams(json=schema)
    if "prediction" in first["settings"]:
        prompt.prediction = prediction.text_of(first["settings"]["prediction"])


def header(
    target: str, spec: dict[str, Any], flags: list[str], num_prompts: int, max_tokens: int
) -> report.Report:
    """The fields of a report that say what was run."""
    device = current_platform.get_device_name()
    return {
        "format": report.FORMAT,
        "target": target,
        "speculative_config": spec,
        "engine_flags": flags,
        "device": f"{platform.machine()} CPU" if device == "cpu" else device,
        "versions": {name: version(name) for name in ("vllm-volley", "vllm", "torch")},
        "num_prompts": num_prompts,
        "max_tokens": max_tokens,
    }


def run(
    header: report.Report, arguments: dict[str, Any], prompts: list[list[int]], sizes: list[int]
) -> Iterator[report.Report]:
    spec, loads = header["speculative_config"], []
    engine = measure.Engine(header["target"], spec, **arguments)
    try:
        for size in sizes:
            print(f"Measuring {len(prompts)} prompts, {size} at a time.", file=sys.stderr)
            for switch in ("off", "on"):
                engine.run([min(prompts, key=len)] * size, WARM_UP_TOKENS, switch)
            loads.append(measure.compare(engine, prompts, size, header["max_tokens"]))
            yield header | {
                "loads": loads,
                "complete": len(loads) == len(sizes),
                "recommended": report.recommend(spec, loads),
            }
    finally:
        engine.close()
