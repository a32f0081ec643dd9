"""Builds the CUDA kernels, checks them on this GPU, and times them against peers in the same run.

    python benchmarks/gpu.py

It runs from a checkout, and needs only torch, Triton and nvcc. Each time is a graph replay's.
It exits with 1 if the compiled kernels miss a target.
"""

import importlib.util
import runpy
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]
Job = Callable[[], object]
Timer = Callable[[dict[str, Job]], dict[str, float]]
# What was measured, its value, and the least that it should be.
Figure = tuple[str, float, float | None]


def import_checkout() -> None:
    sys.path[0:0] = [str(ROOT), str(ROOT / "benchmarks")]
    spec: Any = importlib.util.spec_from_file_location("vllm_volley", ROOT / "plugin/__init__.py")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def replay_seconds(jobs: dict[str, Job], calls: int = 5, repeats: int = 15) -> dict[str, float]:
    """The median for each job. They take turns, so that noise falls on all alike."""
    graphs = {name: torch.cuda.CUDAGraph() for name in jobs}
    for name, job in jobs.items():
        job()
        with torch.cuda.graph(graphs[name]):
            for _ in range(calls):
                job()
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(repeats):
        for name, graph in graphs.items():
            graph.replay()  # The device is then busy while the timed one is queued.
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            seconds[name].append(start.elapsed_time(end) / 1e3 / calls)
    return {name: statistics.median(times) for name, times in seconds.items()}


def copies(implementations: Any, timer: Timer, device: str, total: int = 1 << 30) -> list[Figure]:
    old, new = torch.empty(2, total, dtype=torch.uint8, device=device)
    mixes = {f"{kib} KiB": [kib << 10] * ((total >> 10) // kib) for kib in (4, 64, 1024)}
    mixes["one half and the rest 64 KiB"] = [total // 2] + [1 << 16] * (total >> 17)
    jobs: dict[str, Job] = {"peer": lambda: new.copy_(old)}
    for name, pieces in mixes.items():
        sizes = torch.tensor(pieces, device=device)
        starts, order = sizes.cumsum(0) - sizes, torch.randperm(len(sizes), device=device)
        addresses = old.data_ptr() + starts, new.data_ptr() + starts
        jobs[name] = partial(implementations.batch_memcpy, *(x[order] for x in (*addresses, sizes)))
    took = timer(jobs)
    return [
        (f"batch_memcpy, {name}: speed / one copy's", took["peer"] / took[name], target)
        for name, pieces in mixes.items()
        for target in [0.9 if min(pieces) >= 1 << 16 else None]
    ]


def verification(
    implementations: Any, timer: Timer, device: str, num_reqs: int = 64, vocab_size: int = 128256
) -> list[Figure]:
    from tests.kernels.cases import verify_arguments
    from vllm_volley import ops

    figures: list[Figure] = []
    for rule in ("greedy", "typical"):
        made = verify_arguments(vocab_size, torch.bfloat16, [9] * num_reqs, rule)
        given = {
            name: value.contiguous().to(device) if isinstance(value, torch.Tensor) else value
            for name, value in made.items()
        }
        jobs = {
            "implementation": partial(implementations.verify, **given),
            "reference": partial(ops.verify.reference, **given),
            "copy": partial(torch.empty_like(given["logits"]).copy_, given["logits"]),
        }
        took = timer(dict(jobs))
        # A copy moves each byte twice, and verification once.
        figures += [
            (
                f"{rule} verification: bandwidth / a copy's",
                took["copy"] / 2 / took["implementation"],
                0.8,
            ),
            (
                f"{rule} verification: speed / the reference's",
                took["reference"] / took["implementation"],
                3,
            ),
        ]
    return figures


def drafting(implementations: Any, timer: Timer, device: str, **shape: int) -> list[Figure]:
    from made_drafter import MadeDrafter

    figures: list[Figure] = []
    for num_reqs in (1, 16):
        drafter = MadeDrafter(implementations, num_reqs, device, **shape)
        took = timer({"parallel": drafter.in_parallel, "sequential": drafter.in_sequence})
        name = f"8 drafts for {num_reqs}: sequential time / parallel ({took['parallel']:.2e} s)"
        figures.append((name, took["sequential"] / took["parallel"], None))
    return figures


def main() -> None:
    import_checkout()
    from tests.kernels import cases
    from vllm_volley.ops import triton_kernels
    from vllm_volley.ops.cuda import native

    builder = runpy.run_path(str(ROOT / "csrc/cuda/build.py"))
    if not torch.cuda.is_available():
        raise SystemExit("This needs an NVIDIA GPU, and torch finds none.")
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}", flush=True)
    kinds: dict[str, Any] = {"Triton": triton_kernels}
    if nvcc := builder["find_compiler"]():
        with tempfile.TemporaryDirectory() as folder:
            builder["build"](nvcc, Path(folder, "kernels.so"))
            kinds = {"compiled": native.Library(f"{folder}/kernels.so")} | kinds

    problems = [] if nvcc else ["nvcc was not found, so only Triton ran. Set CUDACXX to one."]
    for kind, implementations in kinds.items():
        print(f"\n{kind} kernels, launched and then replayed:", flush=True)
        cases.check(cases.CASES + cases.LARGE, implementations, "cuda")
        cases.check(cases.CASES + cases.LARGE, implementations, "cuda", cases.in_a_graph)
        for measure in (copies, verification, drafting):
            for name, value, target in measure(implementations, replay_seconds, "cuda"):
                print(f"{value:6.2f}  {name}" + (f" (target {target})" if target else ""))
                if kind == "compiled" and target and value < target:
                    problems.append(f"Missed: {name}.")
    if problems:
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
