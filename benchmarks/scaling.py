"""Times a step, and measures its memory, at ten times the usual prompt length and batch.

    python benchmarks/scaling.py [--prompt 200] [--batch 2]

The peer is plain decoding of the same requests in the same run. Every request has penalties, bad
words, top-p and log-probabilities, so that each part of the sampler works. A step's memory is the
worker's peak resident size during decoding, above where it started.
"""

import argparse
import os
import random
import re
import statistics
import time
from pathlib import Path
from typing import Any

os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

from vllm import LLM, SamplingParams

from vllm_volley.ops.cpu.memory import release_freed_memory

NUM_STEPS = 12


def _status(name: str) -> float:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


class StepMeter:
    """A worker extension."""

    model_runner: Any

    def take_steps(self, batch: int) -> list[tuple[float, float]]:
        """Seconds and MiB for each step since the last call that decoded a whole batch."""
        runner = self.model_runner
        taken: list[tuple[float, float]] = getattr(self, "steps", [])
        self.steps: list[tuple[float, float]] = []
        started = resident = 0.0

        def execute_model(*args: Any, **kwargs: Any) -> Any:
            nonlocal started, resident
            release_freed_memory()
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            resident, started = _status("VmRSS"), time.perf_counter()
            return type(runner).execute_model(runner, *args, **kwargs)

        def sample_tokens(*args: Any) -> Any:
            inputs = runner.execute_model_state.input_batch
            output = type(runner).sample_tokens(runner, *args)
            if inputs.num_reqs == batch and not inputs.has_prefill:
                self.steps.append((time.perf_counter() - started, _status("VmHWM") - resident))
            return output

        runner.execute_model, runner.sample_tokens = execute_model, sample_tokens
        return taken


def measure(llm: LLM, length: int, batch: int) -> list[float]:
    rng = random.Random(0)
    prompts = [{"prompt_token_ids": rng.choices(range(99, 9999), k=length)} for _ in range(batch)]
    options = {"top_p": 0.9, "repetition_penalty": 1.1, "bad_words": ["the end"], "logprobs": 1}
    params = SamplingParams(seed=0, max_tokens=4 * NUM_STEPS, ignore_eos=True, **options)
    llm.collective_rpc("take_steps", args=(batch,))
    llm.generate(prompts, params, use_tqdm=False)
    (steps,) = llm.collective_rpc("take_steps", args=(batch,))
    return [statistics.median(values) for values in zip(*steps, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", type=int, default=200)
    parser.add_argument("--batch", type=int, default=2)
    args = parser.parse_args()
    shapes = [(args.prompt, args.batch), (10 * args.prompt, args.batch)]
    shapes.append((args.prompt, 10 * args.batch))

    print(f"{'':8}{'prompt':>7}{'batch':>6}{'ms':>8}{'growth':>8}{'MiB':>7}")
    fixed = {"method": "volley", "model": args.drafter, "speculator_options": {"adaptive": False}}
    for name, spec in ("plain", None), ("volley", fixed):
        llm = LLM(
            args.target,
            speculative_config=spec,
            kv_cache_memory_bytes=1 << 30,
            worker_extension_cls=f"{Path(__file__).stem}.StepMeter",
            use_tqdm_on_load=False,
        )
        rows = [measure(llm, *shape) for shape in shapes]
        llm.llm_engine.engine_core.shutdown()
        for (length, batch), (took, memory) in zip(shapes, rows, strict=True):
            growth = took / rows[0][0]
            print(f"{name:8}{length:7}{batch:6}{took * 1e3:8.1f}{growth:7.1f}x{memory:7.1f}")


if __name__ == "__main__":
    main()
