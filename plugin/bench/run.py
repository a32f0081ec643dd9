"""A whole run, from the engine's settings to the report. This is the side that imports vLLM."""

import platform
import sys
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config

from .. import conversations
from ..spec_decode import traits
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
    tokenized = [conversations.tokenize(tokenizer, messages) for messages in prompts]
    for number, tokens in enumerate(tokenized, 1):
        if not tokens:
            raise ValueError(f"The target's tokenizer makes nothing of prompt {number}. Remove it.")
        if len(tokens) >= limit:
            raise ValueError(
                f"Prompt {number} has {len(tokens)} tokens, and the context holds {limit}. "
                "Shorten it, or raise --max-model-len."
            )
    return tokenized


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
