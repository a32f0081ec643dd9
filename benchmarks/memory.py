"""Measures a server's peak memory, from start-up through a long prompt and concurrent requests.

    python benchmarks/memory.py TARGET [--drafter DRAFTER] [--kv-cache-gib 2]

The bound it is compared with is 1.25 times the checkpoints, plus the KV cache, plus 3 GiB.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
from huggingface_hub import snapshot_download

GIB = 1 << 30
LOCAL_ONLY = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}


def checkpoint_bytes(model: str) -> int:
    pattern = "*.safetensors"
    folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=pattern)
    return sum(file.stat().st_size for file in Path(folder).glob(pattern))


def resident_bytes(server: psutil.Process) -> int:
    """Over the server's processes, mapped files included. A shared page counts once for each."""
    total = 0
    for process in (server, *server.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def exercise(server: psutil.Popen, port: int, model: str) -> None:
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
    while server.poll() is None:
        with contextlib.suppress(openai.APIConnectionError):
            client.models.list()
            break
        time.sleep(0.5)
    else:
        raise SystemExit("The server did not start.")
    for prompts in ([[7] * 2500], [[token] * 50 for token in range(8, 24)]):
        client.completions.create(model=model, prompt=prompts, max_tokens=16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target")
    parser.add_argument("--drafter")
    parser.add_argument("--kv-cache-gib", type=float, default=2)
    args = parser.parse_args()
    weights = sum(map(checkpoint_bytes, filter(None, (args.target, args.drafter))))
    cache = int(args.kv_cache_gib * GIB)

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [str(Path(sys.executable).with_name("vllm")), "serve", args.target]
    command += ["--host", "127.0.0.1", "--port", str(port), "--kv-cache-memory-bytes", str(cache)]
    if args.drafter:
        command += ["--speculative-config", json.dumps({"method": "volley", "model": args.drafter})]

    server = psutil.Popen(command, env=os.environ | LOCAL_ONLY, stdout=subprocess.DEVNULL)
    peak = serving = 0
    with ThreadPoolExecutor(1) as pool:
        try:
            work = pool.submit(exercise, server, port, args.target)
            while not work.done():
                serving = resident_bytes(server)
                peak = max(peak, serving)
                time.sleep(0.05)
            work.result()
        finally:
            server.terminate()
            server.wait()

    bound = 1.25 * weights + cache + 3 * GIB
    print(f"checkpoints {weights / GIB:.2f} GiB, KV cache {cache / GIB:.2f} GiB")
    print(f"peak {peak / GIB:.2f} GiB, at the end {serving / GIB:.2f} GiB")
    print(f"bound {bound / GIB:.2f} GiB: the peak is {peak / bound:.2f} of it")


if __name__ == "__main__":
    main()
