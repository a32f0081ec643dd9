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
    num_steps: int
    # The steps that verified any drafts, and over those steps, the drafts verified and accepted.
    num_drafted: int = 0
    num_verified: int = 0
    num_accepted: int = 0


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
    names = ("drafts", "verified_tokens", "accepted_tokens") if drafter else ()
    counts = (metrics[f"vllm:spec_decode_num_{name}"].value for name in names)
    seconds, num_steps = arrivals[-1] - arrivals[0], len(arrivals) - 1
    return Answer(
        text, (num_tokens - 1) / seconds, (num_tokens - 1) / num_steps, num_steps, *counts
    )


def compare(answers: dict[str, Answer]) -> None:
    plain, notes = answers["Plain"], []
    figures = (Column(it, justify="right") for it in ("Tokens/s", "Gain", "Tokens a step"))
    table = Table("Decoding", *figures, "Same text", "Drafts accepted", box=None, pad_edge=False)
    for name, answer in answers.items():
        ratio = answer.tokens_per_second / plain.tokens_per_second
        gain, accepted = f"{ratio:.2f}x", ""
        if round(ratio, 2) > round(answer.tokens_per_step, 2):  # Drafts make no step cheaper.
            gain = "unclear"
            notes.append(f"{name} gained more than its drafts can explain. Was the machine busy?")
        if answer is not plain and answer.num_drafted < answer.num_steps / 2:
            notes.append(
                f"{name}: Volley chose not to draft in {answer.num_steps - answer.num_drafted} of "
                f"{answer.num_steps} steps, since by its timings that would not have paid."
            )
        if answer.num_verified:
            share = answer.num_accepted / answer.num_verified
            accepted = f"{share:.0%} ({answer.num_accepted}/{answer.num_verified})"
        cells = f"{answer.tokens_per_second:.1f}", gain, f"{answer.tokens_per_step:.2f}"
        table.add_row(name, *cells, "yes" if answer.text == plain.text else "NO", accepted)
    Console(width=100, color_system=None).print(table)
    for note in notes:
        print(note)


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
    print()
    compare(answers)
    if any(answer.text != answers["Plain"].text for answer in answers.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
