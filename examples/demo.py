"""Streams one answer by plain, sequential and parallel decoding, and compares them.

python examples/demo.py ["Your prompt"] [--parallel-drafter FOLDER]
"""

import argparse
import os
import sys
import time
import warnings
from dataclasses import dataclass

os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("PYTHONWARNINGS", "ignore")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")

from rich.console import Console
from rich.table import Column, Table

PROMPT = "Write a Python function that merges two sorted lists, and explain how it works."


@dataclass
class Answer:
    text: str
    tokens_per_second: float
    tokens_per_step: float
    accepted_by_position: list[float]


def stream(args: argparse.Namespace, drafter: str | None) -> Answer:
    started = time.perf_counter()
    from vllm import LLM, SamplingParams  # It takes a while, so a line has said what is going on.

    speculative_config = {"method": "volley", "model": drafter} if drafter else None
    llm = LLM(
        args.target,
        speculative_config=speculative_config,
        max_num_seqs=1,
        disable_log_stats=False,
        use_tqdm_on_load=sys.stderr.isatty(),
    )
    print(f"Ready in {time.perf_counter() - started:.0f} s.\n", flush=True)
    prompt = llm.get_tokenizer().apply_chat_template(
        [{"role": "user", "content": args.prompt}], add_generation_prompt=True, return_dict=False
    )
    engine = llm.llm_engine
    params = SamplingParams(temperature=0, max_tokens=args.max_tokens)
    engine.add_request("demo", {"prompt_token_ids": prompt}, params)

    text, num_tokens, arrivals = "", 0, []
    while engine.has_unfinished_requests():
        for result in engine.step():
            output = result.outputs[0]
            print(output.text[len(text) :], end="", flush=True)
            text, num_tokens = output.text, len(output.token_ids)
            arrivals.append(time.perf_counter())
    print()

    metrics = {metric.name: metric for metric in llm.get_metrics()}
    engine.engine_core.shutdown()
    if len(arrivals) < 2:
        raise SystemExit("The answer is too short to time. Try another prompt.")
    accepted = []
    if speculative_config:
        steps = max(1, metrics["vllm:spec_decode_num_drafts"].value)
        accepted = [
            n / steps for n in metrics["vllm:spec_decode_num_accepted_tokens_per_pos"].values
        ]
    seconds, num_steps = arrivals[-1] - arrivals[0], len(arrivals) - 1
    return Answer(text, (num_tokens - 1) / seconds, (num_tokens - 1) / num_steps, accepted)


def main() -> None:
    warnings.simplefilter("ignore")  # PYTHONWARNINGS reaches only the processes that this starts.
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--parallel-drafter", help="such as the one that `make drafter` builds")
    parser.add_argument("--max-tokens", type=int, default=160)
    args = parser.parse_args()

    drafters = {"Plain": None, "Sequential": args.drafter}
    drafters |= {"Parallel": args.parallel_drafter} if args.parallel_drafter else {}
    print(f"Prompt: {args.prompt}")
    answers = {}
    for number, (name, drafter) in enumerate(drafters.items(), 1):
        models = f"{args.target}, with {drafter} to draft" if drafter else args.target
        print(f"\n--- {number} of {len(drafters)}, {name}: loading {models}", flush=True)
        answers[name] = stream(args, drafter)
    plain = answers["Plain"]

    figures = (Column(it, justify="right") for it in ("Tokens/s", "Gain", "Tokens a step"))
    table = Table(
        "Decoding", *figures, "Same text", "Accepted by position", box=None, pad_edge=False
    )
    for name, answer in answers.items():
        speed, same = answer.tokens_per_second, "yes" if answer.text == plain.text else "NO"
        shares = " ".join(f"{share:.0%}" for share in answer.accepted_by_position[:8])
        gain = speed / plain.tokens_per_second
        cells = f"{speed:.1f}", f"{gain:.2f}x", f"{answer.tokens_per_step:.2f}"
        table.add_row(name, *cells, same, shares)
    print()
    Console(width=100, color_system=None).print(table)
    if any(answer.text != plain.text for answer in answers.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
