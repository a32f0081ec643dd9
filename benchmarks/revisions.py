"""Compares the speed of this installation of Volley with another's, such as the last release.

    python benchmarks/revisions.py OTHER/bin/python PROMPTS.jsonl PARALLEL_DRAFTER

Each line has a "prompt". Both engines answer the same batches, prompts included. They take turns
step by step, and each counts only its own time, so a machine whose speed drifts slows them alike.
Answers that differ are counted, since a release that rounds differently can break a near tie.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import time
import uuid
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # An engine then steps only when it is asked.
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")


def serve(pipe: Connection, target: str, speculation: dict[str, Any] | None, tokens: int) -> None:
    """Takes a list of prompts to queue, or an empty one to make a step. None ends it."""
    from vllm import LLM, SamplingParams

    import vllm_volley

    settings = {"max_model_len": 2048, "kv_cache_memory_bytes": 3 << 29}
    settings["max_num_batched_tokens"] = 256  # Keeps the turns short.
    llm = LLM(target, speculative_config=speculation, use_tqdm_on_load=False, **settings)
    core, params = llm.llm_engine, SamplingParams(temperature=0, max_tokens=tokens)
    pipe.send(vllm_volley.__file__)
    while (prompts := pipe.recv()) is not None:
        for number, prompt in enumerate(prompts):
            chat = [{"role": "user", "content": prompt}]
            ids = llm.get_tokenizer().apply_chat_template(
                chat, add_generation_prompt=True, return_dict=False
            )
            # A salt of its own keeps it from copying an earlier answer to the same prompt.
            salted = {"prompt_token_ids": ids, "cache_salt": uuid.uuid4().hex}
            core.add_request(str(number), salted, params)
        started = time.perf_counter()
        results = [] if prompts else core.step()
        seconds = time.perf_counter() - started
        texts = {it.request_id: list(it.outputs[0].token_ids) for it in results}
        pipe.send((seconds, texts, core.has_unfinished_requests()))


def answer(pipes: list[Connection], prompts: list[str]) -> list[float]:
    """Each engine's seconds, then each one's tokens, and then the answers that differ.

    The one that has the fewest tokens steps next.
    """
    seconds, busy = [0.0, 0.0], {0, 1}
    texts: list[dict[str, list[int]]] = [{}, {}]
    for pipe in pipes:
        pipe.send(prompts)
        pipe.recv()
    while busy:
        side = min(busy, key=lambda side: (sum(map(len, texts[side].values())), seconds[side]))
        pipes[side].send([])
        took, new, goes_on = pipes[side].recv()
        seconds[side] += took
        texts[side] |= new
        busy -= set() if goes_on else {side}
    tokens = [sum(map(len, it.values())) for it in texts]
    return [*seconds, *tokens, sum(text != texts[1][name] for name, text in texts[0].items())]


def compare(args: argparse.Namespace, name: str, speculation: Any, batches: dict[int, int]) -> None:
    """batches: for each concurrency, how many batches."""
    context, pipes, engines = multiprocessing.get_context("spawn"), [], []
    for python in (sys.executable, args.other):
        context.set_executable(python)
        ours, theirs = context.Pipe()
        arguments = theirs, args.target, speculation, args.max_tokens
        engines.append(context.Process(target=serve, args=arguments, daemon=True))
        engines[-1].start()
        pipes.append(ours)
    if pipes[0].recv() == pipes[1].recv():
        raise SystemExit(f"{args.other} imports the same Volley. Give another environment's.")
    lines = args.prompts.read_text().splitlines()
    prompts = itertools.cycle([json.loads(line)["prompt"] for line in lines])
    for size, count in batches.items():
        if size > args.up_to:
            break
        times = [answer(pipes, list(itertools.islice(prompts, size))) for _ in range(count)]
        this, other, own_tokens, other_tokens, differing = map(sum, zip(*times, strict=True))
        ratio = (own_tokens / this) / (other_tokens / other)
        figures = f"{ratio:.3f} of the other's speed; {differing} of {size * count} answers differ"
        print(f"{name}, {size} requests: {figures}", flush=True)
    for pipe, engine in zip(pipes, engines, strict=True):
        pipe.send(None)
        engine.join()


def main() -> None:
    from load import with_random_weights

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", help="the Python of an environment that has the other Volley")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("parallel", help="a PARD checkpoint for the target")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--up-to", type=int, default=32, help="the highest concurrency")
    parser.add_argument("--only", default="sequential,random,parallel,plain")
    args = parser.parse_args()

    fixed = {"num_speculative_tokens": 4, "speculator_options": {"adaptive": False}}
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            "sequential": ({"model": args.drafter}, {1: 9, 4: 3, 16: 1, 32: 1}),
            "random": ({"model": with_random_weights(args.drafter, folder)}, {1: 4, 4: 1, 16: 1}),
            "parallel": ({"model": args.parallel} | fixed, {1: 6}),
            "plain": ({}, {1: 2, 4: 1}),
        }
        for name in args.only.split(","):
            drafter, batches = cases[name]
            compare(args, name, {"method": "volley"} | drafter if drafter else None, batches)


if __name__ == "__main__":
    main()
