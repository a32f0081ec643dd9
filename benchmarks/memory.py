"""Measures a server's peak memory, from start-up through a long prompt and concurrent requests.

    python benchmarks/memory.py TARGET [--drafter DRAFTER] [--kv-cache-gib 2] [--bits B] [FLAGS]

The bound it is compared with is 1.25 times the checkpoints, plus the KV cache, plus 3 GiB.
For a target of 16 bits that the flags quantize at load, it counts B bits a weight.
"""

import argparse
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
from huggingface_hub import snapshot_download
from server import Server

GIB = 1 << 30


def checkpoint_bytes(model: str) -> int:
    pattern = "*.safetensors"
    folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=pattern)
    return sum(file.stat().st_size for file in Path(folder).glob(pattern))


def exercise(server: Server, model: str) -> None:
    server.wait()
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    for prompts in ([[7] * 2500], [[token] * 50 for token in range(8, 24)]):
        client.completions.create(model=model, prompt=prompts, max_tokens=16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target")
    parser.add_argument("--drafter")
    parser.add_argument("--kv-cache-gib", type=float, default=2)
    parser.add_argument("--bits", type=float, default=16)
    args, flags = parser.parse_known_args()
    weights = checkpoint_bytes(args.target) * args.bits / 16
    weights += checkpoint_bytes(args.drafter) if args.drafter else 0
    cache = int(args.kv_cache_gib * GIB)

    spec = {"method": "volley", "model": args.drafter} if args.drafter else None
    server = Server(args.target, spec, "--kv-cache-memory-bytes", str(cache), *flags)
    peak = serving = 0
    with ThreadPoolExecutor(1) as pool, contextlib.closing(server):
        work = pool.submit(exercise, server, args.target)
        while not work.done():
            serving = server.resident_bytes()
            peak = max(peak, serving)
            time.sleep(0.05)
        work.result()

    bound = 1.25 * weights + cache + 3 * GIB
    print(f"weights {weights / GIB:.2f} GiB, KV cache {cache / GIB:.2f} GiB")
    print(f"peak {peak / GIB:.2f} GiB, at the end {serving / GIB:.2f} GiB")
    print(f"bound {bound / GIB:.2f} GiB: the peak is {peak / bound:.2f} of it")


if __name__ == "__main__":
    main()
