"""Streams one answer without speculation and then with it, and compares the two.

python examples/demo.py ["Your prompt"]
"""

import argparse
import os
import time
from dataclasses import dataclass

os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("PYTHONWARNINGS", "ignore")

from vllm import LLM, SamplingParams

PROMPT = "Write a Python function that merges two sorted lists, and explain how it works."


@dataclass
class Answer:
    text: str
    tokens_per_second: float
    accepted_by_position: list[float]


def stream(args: argparse.Namespace, speculative_config: dict[str, str] | None) -> Answer:
    llm = LLM(
        args.target,
        speculative_config=speculative_config,
        max_num_seqs=1,
        disable_log_stats=False,
        use_tqdm_on_load=False,
    )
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
    if num_tokens < 2:
        raise SystemExit("The answer is too short to time. Try another prompt.")
    accepted = []
    if speculative_config:
        steps = max(1, metrics["vllm:spec_decode_num_drafts"].value)
        accepted = [
            n / steps for n in metrics["vllm:spec_decode_num_accepted_tokens_per_pos"].values
        ]
    return Answer(text, (num_tokens - 1) / (arrivals[-1] - arrivals[0]), accepted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=160)
    args = parser.parse_args()

    print(f"Prompt: {args.prompt}\n\n--- Plain decoding: loading {args.target}", flush=True)
    plain = stream(args, None)
    print(f"\n--- Speculation: loading it again, with {args.drafter} to draft", flush=True)
    fast = stream(args, {"method": "volley", "model": args.drafter})

    gain = fast.tokens_per_second / plain.tokens_per_second
    print("\n--- Result")
    print(f"Plain decoding        {plain.tokens_per_second:.1f} tokens/s")
    print(f"Speculation           {fast.tokens_per_second:.1f} tokens/s ({gain:.2f}x)")
    print("Accepted by position ", " ".join(f"{share:.0%}" for share in fast.accepted_by_position))
    print("Texts match          ", "yes" if fast.text == plain.text else "NO")
    if fast.text != plain.text:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
