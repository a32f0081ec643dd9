"""Times drafting K tokens in one pass against drafting them in K passes, in real engines.

    python benchmarks/drafting.py [--target TARGET] [--drafter DRAFTER] [--drafts 8]

The parallel drafter is the same checkpoint with a mask token added to its config. It was not
trained for that, so this says what drafting costs and nothing of how well it guesses.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import torch
from huggingface_hub import snapshot_download
from vllm import LLM, SamplingParams

PROMPTS = [
    "Explain to a new colleague how a hash table handles collisions.",
    "Plan a three-day walking holiday for someone who dislikes hills.",
    "Write a Python function that finds the longest run of equal items in a list.",
    "Why is the sea salty while most lakes are not?",
]


class DraftTimer:
    """A worker extension."""

    model_runner: Any

    def take_draft_times(self) -> list[float]:
        """Seconds for each draft step since the last call, prompts left out."""
        proposer = self.model_runner.speculator
        taken: list[float] = getattr(self, "draft_times", [])
        self.draft_times: list[float] = []

        def timed(batch: Any, *args: Any, **kwargs: Any) -> Any:
            device = torch.get_device_module(proposer.device)
            device.synchronize()
            started = time.perf_counter()
            drafts = type(proposer).propose(proposer, batch, *args, **kwargs)
            device.synchronize()
            if not batch.has_prefill:
                self.draft_times.append(time.perf_counter() - started)
            return drafts

        proposer.propose = timed
        return taken

    def stop_timing_drafts(self) -> None:
        del self.model_runner.speculator.propose


def as_pard(drafter: str, folder: Path) -> str:
    source = drafter
    if not Path(drafter).is_dir():
        source = snapshot_download(drafter, allow_patterns=["*.json", "*.safetensors"])
    for file in Path(source).resolve().iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file)
    config = json.loads((Path(source) / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"pard_token": 0}))
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--drafts", type=int, default=8)
    parser.add_argument("--options", type=json.loads, help="speculator_options, as JSON")
    parser.add_argument("--max-tokens", type=int, default=48)
    args = parser.parse_args()

    def start(drafter: str) -> LLM:
        spec = {"method": "volley", "model": drafter, "num_speculative_tokens": args.drafts}
        spec["speculator_options"] = {"adaptive": False} | (args.options or {})
        return LLM(
            args.target,
            speculative_config=spec,
            max_model_len=1024,
            max_num_seqs=1,
            kv_cache_memory_bytes=1 << 29,
            worker_extension_cls=f"{Path(__file__).stem}.DraftTimer",
            use_tqdm_on_load=False,
        )

    with tempfile.TemporaryDirectory() as folder:
        parallel = as_pard(args.drafter, Path(folder))
        engines = {"sequential": start(args.drafter), "parallel": start(parallel)}
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    params = SamplingParams(temperature=0, max_tokens=args.max_tokens, ignore_eos=True)
    for prompt in PROMPTS:  # The engines take turns, so that noise falls on both alike.
        for name, llm in engines.items():
            llm.collective_rpc("take_draft_times")
            llm.chat([{"role": "user", "content": prompt}], params, use_tqdm=False)
            seconds[name] += llm.collective_rpc("take_draft_times")[0]
    for llm in engines.values():
        llm.llm_engine.engine_core.shutdown()

    median = {name: statistics.median(times) for name, times in seconds.items()}
    for name, took in median.items():
        print(
            f"{name:<11}{took * 1e3:6.1f} ms for {args.drafts} drafts ({len(seconds[name])} steps)"
        )
    print(f"parallel takes {median['parallel'] / median['sequential']:.2f} of the time")


if __name__ == "__main__":
    main()
