"""A whole run, as a process of its own: vLLM's workers would import the `volley` script again."""

import argparse
import json
import os
import pickle
import platform
import sys
from importlib.metadata import version

from ..conversations import Conversation
from . import measure, report


def run(args: argparse.Namespace, conversations: list[Conversation]) -> None:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # So that a step runs only when asked to.
    given = {"model": args.draft, "num_speculative_tokens": args.drafts}
    spec = {"method": "volley"} | {key: value for key, value in given.items() if value}
    engine = measure.Engine(
        args.target,
        spec,
        enable_prefix_caching=False,  # The second side would find the first one's prompts.
        max_num_seqs=max(args.concurrency),
        max_model_len=args.max_model_len,
        tensor_parallel_size=args.tensor_parallel_size,
    )
    prompts, limit = engine.tokenize(conversations), engine.llm.model_config.max_model_len
    for number, prompt in enumerate(prompts, 1):
        if len(prompt) >= limit:
            raise ValueError(
                f"Prompt {number} has {len(prompt)} tokens, and the context holds {limit}. "
                "Shorten it, or raise --max-model-len."
            )
    for switch in ("off", "on"):
        engine.run([min(prompts, key=len)], 8, switch)

    loads = []
    for concurrency in args.concurrency:
        print(f"Measuring {len(prompts)} prompts, {concurrency} at a time.", file=sys.stderr)
        loads.append(measure.compare(engine, prompts, concurrency, args.max_tokens))
    engine.close()
    result = {
        "format": report.FORMAT,
        "target": args.target,
        "speculative_config": spec,
        "device": _device(),
        "versions": {name: version(name) for name in ("vllm-volley", "vllm", "torch")},
        "num_prompts": len(prompts),
        "max_tokens": args.max_tokens,
        "loads": loads,
        "recommended": report.recommend(spec, loads),
    }
    print(report.table(result))
    if args.json:
        args.json.write_text(json.dumps(result, indent=2) + "\n")
    if args.plot:
        report.plot(result, args.plot)


def _device() -> str:
    from vllm.platforms import current_platform

    name = current_platform.get_device_name()
    return f"{platform.machine()} CPU" if name == "cpu" else name


if __name__ == "__main__":
    try:
        run(*pickle.load(sys.stdin.buffer))
    except (ValueError, OSError) as error:
        sys.exit(f"volley bench: {error}")
