"""Decoding speed by task, one request at a time: plain, sequential drafting and parallel drafting.

    python benchmarks/tasks.py PROMPTS.jsonl PARALLEL_DRAFTER [--limit N]

Each line has a "task" and a "prompt". The three take turns on each prompt, and the time to the
first token is left out. Plain decoding is the sequential engine with the request's switch off.
"""

import argparse
import json
import os
from collections import defaultdict
from pathlib import Path

os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

from vllm_volley.bench.measure import Engine, Reply

# By task, then by way of decoding.
Replies = dict[str, dict[str, list[Reply]]]


def speed(replies: list[Reply]) -> float:
    seconds = sum(reply.last_seconds - reply.first_seconds for reply in replies)
    return sum(len(reply.tokens) - 1 for reply in replies) / seconds


def tokens_a_step(replies: list[Reply]) -> float:
    return sum(len(it.tokens) - 1 for it in replies) / sum(it.num_steps - 1 for it in replies)


def measure(args: argparse.Namespace) -> Replies:
    settings = {"max_model_len": 4096, "max_num_seqs": 1}
    sequential = Engine(args.target, {"method": "volley", "model": args.drafter}, **settings)
    fixed = {"num_speculative_tokens": 4, "speculator_options": {"adaptive": False}}
    parallel = Engine(args.target, {"method": "volley", "model": args.parallel} | fixed, **settings)
    turns = {
        "Sequential": (sequential, args.max_tokens, "on"),
        "Plain": (sequential, args.plain_tokens, "off"),
        "Parallel": (parallel, args.max_tokens, "on"),
    }
    replies: Replies = defaultdict(lambda: defaultdict(list))
    for line in args.prompts.read_text().splitlines()[: args.limit]:
        row = json.loads(line)
        prompts = parallel.tokenize([[{"role": "user", "content": row["prompt"]}]])
        new = {name: engine.run(prompts, *turn)[0] for name, (engine, *turn) in turns.items()}
        plain, tokens = new["Plain"].tokens, new["Sequential"].tokens
        if new["Parallel"].tokens != tokens or tokens[: len(plain)] != plain:
            print(f"The texts differ for: {row['prompt'][:60]!r}")
        for name, reply in new.items():
            replies[row["task"]][name].append(reply)
    for engine in (sequential, parallel):
        engine.close()
    every = {name: [it for ways in replies.values() for it in ways[name]] for name in turns}
    return replies | {"all": every}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", type=Path)
    parser.add_argument("parallel")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--plain-tokens", type=int, default=24, help="its speed varies little")
    parser.add_argument("--limit", type=int, help="use only the first prompts")
    args = parser.parse_args()
    replies = measure(args)
    for task, ways in replies.items():
        for name in ways:
            rate, step = speed(ways[name]), tokens_a_step(ways[name])
            gain = rate / speed(ways["Plain"])
            print(
                f"{task:<10}{name:<12}{rate:6.2f} tokens/s ({gain:.2f}x){step:6.2f} tokens a step"
            )


if __name__ == "__main__":
    main()
