"""A plain decoding step against the time to read the weights, and against one that scores 6 tokens.

    python benchmarks/step.py [--target TARGET] [--rounds 20]

The three take turns. N-gram drafting fills the five further rows, since it costs next to nothing.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import torch
from huggingface_hub import snapshot_download

from vllm_volley.bench.measure import Engine
from vllm_volley.ops.cpu.memory import allocate_together

PROMPT = "Plan a three-day walking holiday for someone who dislikes hills."


def read_rate(memory: torch.Tensor) -> float:
    """Bytes a second, by the faster of one stream a thread and two."""
    seconds = []
    for read in (memory.sum, lambda: torch.dot(*memory.chunk(2))):
        started = time.perf_counter()
        read()
        seconds.append(time.perf_counter() - started)
    return memory.nbytes / min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    spec = {"method": "volley", "speculator_options": {"adaptive": False}}
    engine = Engine(args.target, spec, max_model_len=1024, max_num_seqs=1)
    prompts = engine.tokenize([[{"role": "user", "content": PROMPT}]])
    folder = args.target
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns="*.safetensors")
    size = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
    memory = allocate_together([(1 << 29,)], torch.float32)[0].uniform_()

    def step_seconds(switch: str) -> float:
        (reply,) = engine.run(prompts, 8, switch)
        return (reply.last_seconds - reply.first_seconds) / (reply.num_steps - 1)

    rounds = []
    for _ in range(args.rounds):
        rate, one, six = read_rate(memory), step_seconds("off"), step_seconds("on")
        rounds.append((rate, one, size / rate / one, six / one))
    engine.close()
    rate, one, share, ratio = map(statistics.median, zip(*rounds, strict=True))
    print(f"torch reads {rate / 1e9:.1f} GB/s")
    print(f"a plain step takes {one * 1e3:.0f} ms, and reads the weights at {share:.0%} of that")
    print(f"scoring 6 tokens takes {ratio:.2f}x as long")


if __name__ == "__main__":
    main()
