"""Compares the acceptance rules: tokens a step, and accuracy where the prompts have answers.

    python benchmarks/acceptance.py PROMPTS.jsonl [--rules exact,rejection,typical]

Each line has a "prompt", or a GSM8K "question" and "answer". A reply is right if its last number is
the answer's. Request i has seed i under every rule.
"""

import argparse
import json
import os
import re
from pathlib import Path

os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

from vllm import LLM, SamplingParams


def last_number(text: str) -> float | None:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
    return float(numbers[-1]) if numbers else None


def run(args: argparse.Namespace, rule: str, prompts: list[str]) -> tuple[list[str], float]:
    """The replies, and the tokens that a step gave."""
    spec = {"method": "volley", "model": args.drafter, "num_speculative_tokens": args.drafts}
    llm = LLM(
        args.target,
        speculative_config=spec | {"speculator_options": {"acceptance": rule, "adaptive": False}},
        quantization=args.quantization,
        max_model_len=2048,
        max_num_seqs=16,
        disable_log_stats=False,
        use_tqdm_on_load=False,
    )
    results = llm.chat(
        [[{"role": "user", "content": prompt}] for prompt in prompts],
        [
            SamplingParams(temperature=args.temperature, max_tokens=args.max_tokens, seed=seed)
            for seed in range(len(prompts))
        ],
        use_tqdm=False,
    )
    metrics = {metric.name: metric for metric in llm.get_metrics()}
    llm.llm_engine.engine_core.shutdown()
    accepted = metrics["vllm:spec_decode_num_accepted_tokens"].value
    steps = metrics["vllm:spec_decode_num_drafts"].value
    return [result.outputs[0].text for result in results], 1 + accepted / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--rules", default="exact,rejection,typical")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", help="of the target, as vLLM takes it")
    parser.add_argument("--drafts", type=int, default=5)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--max-tokens", type=int, default=320)
    parser.add_argument("--limit", type=int, help="use only the first prompts")
    args = parser.parse_args()
    lines = args.prompts.read_text().split("\n")
    rows = [json.loads(line) for line in lines if line.strip()][: args.limit]

    for rule in args.rules.split(","):
        replies, tokens = run(args, rule, [row.get("prompt") or row["question"] for row in rows])
        marks = [
            last_number(reply) == last_number(str(row["answer"]))
            for reply, row in zip(replies, rows, strict=True)
            if "answer" in row
        ]
        accuracy = f", {sum(marks)} of {len(marks)} right" if marks else ""
        print(f"{rule:<10}{tokens:.2f} tokens a step{accuracy}", flush=True)


if __name__ == "__main__":
    main()
