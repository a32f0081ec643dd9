"""Decoding speed beside one busy process, and alone, with and without Volley's watch for that.

    python benchmarks/neighbour.py [--target TARGET] [--draft DRAFTER] [--rounds 10]

The four take turns in one engine. Without the watch, OpenMP's threads always spin at barriers.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # To send `set_watch` to the worker.

from vllm_volley.bench.measure import Engine
from vllm_volley.bench.prompts import PROMPTS


def set_watch(_worker: Any, is_on: bool) -> None:
    """Off, it reads nothing, and so sees no thread wait."""
    from vllm_volley.backends.cpu import neighbours

    original = vars(neighbours).setdefault("original", neighbours._seconds_queued)
    vars(neighbours)["_seconds_queued"] = original if is_on else dict


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", help="default: plain decoding")
    parser.add_argument("--bits", choices=("4", "16"), default="4")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    settings = {"quantization_config": {"linear": "int4_per_group_32"}} if args.bits == "4" else {}
    spec = {"method": "volley", "model": args.draft}
    engine = Engine(args.target, spec, max_model_len=2048, max_num_seqs=1, **settings)
    prompts = engine.tokenize([[{"role": "user", "content": it}] for it in PROMPTS])

    speeds = defaultdict(list)
    for turn in range(args.rounds):
        for is_busy in (False, True):
            for is_watched in (True, False) if turn % 2 else (False, True):
                engine.llm.collective_rpc(set_watch, args=(is_watched,))
                time.sleep(0.5)  # Each starts from spinning, as after a pause between requests.
                count = args.tokens // 8 if is_busy and not is_watched else args.tokens
                with busy_process() if is_busy else contextlib.nullcontext():
                    prompt = prompts[turn % len(prompts)]
                    (reply,) = engine.run([prompt], count, "on" if args.draft else "off")
                seconds = reply.last_seconds - reply.first_seconds
                speeds[is_busy, is_watched].append((len(reply.tokens) - 1) / seconds)
    engine.close()

    for (is_busy, is_watched), own in sorted(speeds.items()):
        ratios = [it / peer for it, peer in zip(own, speeds[False, False], strict=True)]
        name = f"{'beside one' if is_busy else 'alone'}, {'with' if is_watched else 'no'} watch"
        print(f"{name:24}{statistics.median(own):7.1f} tokens/s{statistics.median(ratios):8.1%}")


if __name__ == "__main__":
    main()
