"""Throughput against plain decoding by concurrency, with a good drafter and a useless one.

    python benchmarks/load.py PROMPTS.jsonl [--concurrency 1,4,16,32] [--four-bits]

Three engines answer the same batches, prompts included. They take turns step by step, and each
counts only its own time, so a machine whose speed drifts slows them alike. A pause is a step
in which the drafter catches up, over that engine's median step in the same batch.
"""

import argparse
import itertools
import math
import os
import statistics
import tempfile
import time
import uuid
from pathlib import Path

os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # An engine then steps only when it is asked.
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed
from vllm import LLM, SamplingParams

from vllm_volley import conversations
from vllm_volley.spec_decode.values import DraftPlan


def with_random_weights(drafter: str, folder: str) -> str:
    set_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(drafter)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(drafter).save_pretrained(folder)
    return folder


def longest_pause(steps: list[tuple[float, DraftPlan]]) -> float:
    """Steps with a prompt are left out, since they pause a stream in plain decoding too."""
    ordinary: list[float] = []
    pauses = [0.0]
    for seconds, plan in steps:
        if plan.work and (work := plan.work[0]).num_tokens == work.num_reqs + work.num_verified:
            (pauses if plan.catch_up else ordinary).append(seconds)
    return max(pauses) / statistics.median(ordinary or [math.inf])


def answer(
    engines: dict[str, LLM], prompts: list[list[int]], max_tokens: int, seconds: dict[str, float]
) -> float:
    """Adds each engine's time to `seconds`, and returns the longest pause.

    The one that has the fewest tokens steps next.
    """
    params = SamplingParams(temperature=0, max_tokens=max_tokens)
    cores = {name: llm.llm_engine for name, llm in engines.items()}
    texts: dict[str, dict[str, list[int]]] = {name: {} for name in engines}
    steps: dict[str, list[tuple[float, DraftPlan]]] = {name: [] for name in engines}
    for core, (number, prompt) in itertools.product(cores.values(), enumerate(prompts)):
        # A salt of its own keeps it from copying an earlier answer to the same prompt.
        salted = {"prompt_token_ids": prompt, "cache_salt": uuid.uuid4().hex}
        core.add_request(str(number), salted, params)
    while busy := [name for name, core in cores.items() if core.has_unfinished_requests()]:
        name = min(busy, key=lambda name: sum(map(len, texts[name].values())))
        started = time.perf_counter()
        results = cores[name].step()
        took = time.perf_counter() - started
        seconds[name] += took
        if name != "plain":
            planner = cores[name].engine_core.engine_core.scheduler.planner
            steps[name].append((took, planner.previous.plan))
        texts[name] |= {it.request_id: list(it.outputs[0].token_ids) for it in results}
    if differing := [name for name in engines if texts[name] != texts["plain"]]:
        raise SystemExit(f"The text differs from plain decoding's with: {', '.join(differing)}")
    return max(map(longest_pause, steps.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--concurrency", default="1,4,16,32")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--at-least", type=int, default=8, help="prompts at each concurrency")
    parser.add_argument("--four-bits", action="store_true", help="quantize the target at load")
    args = parser.parse_args()

    def start(drafter: str | None) -> LLM:
        return LLM(
            args.target,
            speculative_config=drafter and {"method": "volley", "model": drafter},
            quantization_config={"linear": "int4_per_group_32"} if args.four_bits else None,
            max_model_len=2048,
            kv_cache_memory_bytes=5 << 29,
            max_num_batched_tokens=256,  # Keeps the turns short.
            use_tqdm_on_load=False,
        )

    with tempfile.TemporaryDirectory() as folder:
        useless = with_random_weights(args.drafter, folder)
        engines = {"plain": start(None), "good": start(args.drafter), "random": start(useless)}
    tokenizer = engines["plain"].get_tokenizer()
    chats = map(conversations.question, conversations.read(args.prompts))
    prompts = itertools.cycle([conversations.tokenize(tokenizer, chat) for chat in chats])
    for concurrency in map(int, args.concurrency.split(",")):
        seconds, pause = dict.fromkeys(engines, 0.0), 0.0
        for _ in range(-(-args.at_least // concurrency)):
            batch = list(itertools.islice(prompts, concurrency))
            pause = max(pause, answer(engines, batch, args.max_tokens, seconds))
            for llm in engines.values():
                llm.reset_prefix_cache()
        gains = [f"{name} {seconds['plain'] / seconds[name]:.3f}x" for name in ("good", "random")]
        figures = f"plain {seconds['plain']:.0f} s", *gains, f"longest pause {pause:.1f} steps"
        print(f"{concurrency:3} requests: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
