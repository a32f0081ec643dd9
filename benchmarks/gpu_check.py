"""All that only a GPU can show, with no network and no real weights.

    make gpu-check [PARTS=same_text,sequential]

The most valuable parts come first, and each stops within eight minutes. Each line goes to the
results file as soon as it is known. It exits with 1 unless all is well.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import gpu_engines as engines

ROOT = Path(__file__).resolve().parents[1]
KINDS = "sequential,pard,pard2,p_eagle,mlp,n_gram,suffix"
KINDS += ",eagle,eagle3,mtp,mtp_modules,dflash,dflash2,dspark"
# Each benchmark's peer and Volley's engine. They start together and then take turns; a third would
# not fit in a GPU's memory. Then the most that each of Volley's times may be of the peer's.
BENCHMARKS = {
    "sequential": ("draft_model", "sequential", {"step": 1, "start-up": 1.5}),
    "eagle3": ("vllm_eagle3", "eagle3", {"step": 1.03}),
    "parallel": ("draft_model", "parallel", {"draft": 0.25}),
    "plain": ("plain", "parallel", {"token": 1 / 0.97, "start-up": 1.5}),
}
PARTS = ("same_text", *BENCHMARKS, "drafters", "kernels")
ROUNDS = 3
# More than the rounding of bfloat16 can move a log-probability, on the same text.
ROUNDING = 0.25


class Check:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder, self.started = args, folder, time.monotonic()
        self.sizes = engines.SMALL if args.small else engines.REAL
        self.problems: list[str] = []
        self.figures: dict[str, float] = {}
        args.results.parent.mkdir(parents=True, exist_ok=True)

    def run(self, part: str) -> None:
        self.started, self.figures = time.monotonic(), {}
        self.say(f"Part: {part}")
        try:
            self.attempt(
                part, partial(self.benchmark, part) if part in BENCHMARKS else getattr(self, part)
            )
        finally:
            stop_processes()
        if part in BENCHMARKS:
            self.compare(*BENCHMARKS[part])

    @property
    def seconds_left(self) -> float:
        return max(self.args.seconds - (time.monotonic() - self.started), 0)

    def say(self, line: str, *, is_problem: bool = False) -> None:
        if is_problem:
            self.problems.append(line)
        line = f"{time.monotonic() - self.started:4.0f} s  {'FAILED: ' * is_problem}{line}"
        print(line, flush=True)
        with self.args.results.open("a") as file:
            print(line, file=file)

    def process(self) -> ProcessPoolExecutor:
        """One engine's. CUDA does not survive a fork."""
        method = "fork" if self.args.small else "spawn"
        return ProcessPoolExecutor(1, multiprocessing.get_context(method))

    def attempt(self, name: str, part: Callable[[], None]) -> None:
        """A part that fails does not stop those after it."""
        try:
            part()
        except (TimeoutError, subprocess.TimeoutExpired):
            self.say(f"{name}: out of time", is_problem=True)
        except Exception as error:
            self.say(f"{name}: {error!r}\n{error.__cause__ or ''}", is_problem=True)

    def wait(self, future: Future[Any]) -> Any:
        return future.result(self.seconds_left)

    def same_text(self) -> None:
        """Seeded answers with and without speculation, on a model that drafts for itself."""
        self.wait(self.process().submit(engines.save_speaker, self.folder, self.sizes))
        # An invariant engine has a fixed K. The CPU refuses the variable, and is invariant without.
        cases: list[tuple[bool, tuple[int, ...]]] = [(False, (1, 4, engines.NUM_DRAFTS))]
        cases += [(True, (k,)) for k in (2, engines.NUM_DRAFTS) if self.sizes.on_gpu]
        runs = {
            case: self.process().submit(engines.sample, self.folder, *case)
            for case in dict.fromkeys([*((is_invariant, ()) for is_invariant, _ in cases), *cases])
        }
        for is_invariant, lengths in cases:
            plain, control = self.wait(runs[is_invariant, ()])
            rows = {"plain decoding in other batches": control}
            rows |= zip(
                (f"K = {k}" for k in lengths), self.wait(runs[is_invariant, lengths]), strict=True
            )
            for name, answers in rows.items():
                num_same, error = engines.agreement(plain, answers)
                must_equal = is_invariant or not self.sizes.on_gpu
                is_wrong = (num_same, error) != (len(plain), 0) if must_equal else error > ROUNDING
                self.say(
                    f"{name}{', batch-invariant' * is_invariant}: {num_same} of {len(plain)} "
                    f"answers are the same, and log-probabilities differ by up to {error:.4f}",
                    is_problem=is_wrong,
                )

    def kernels(self) -> None:
        if self.args.small:
            return self.say("kernels: skipped, since they need a GPU")
        command = ["timeout", f"{max(self.seconds_left, 1):.0f}", sys.executable, "-u"]
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen([*command, ROOT / "benchmarks/gpu.py"], text=True, **pipes) as run:
            for line in run.stdout or ():
                self.say(line.rstrip())
        if run.returncode:
            self.say(f"kernels: gpu.py exited with {run.returncode}", is_problem=True)

    def drafters(self) -> None:
        processes = {kind: self.process() for kind in self.args.kinds.split(",")}
        trained = {
            kind: process.submit(engines.train, kind, self.folder / kind)
            for kind, process in processes.items()
        }
        runs = {
            kind: process.submit(engines.count, self.folder / kind, self.sizes)
            for kind, process in processes.items()
        }
        for kind, run in runs.items():
            self.attempt(kind, lambda: self.judge(kind, trained[kind], run))  # noqa: B023
        stop_processes()
        # vLLM can size its own KV cache only with the GPU to itself.
        kind = "pard" if "pard" in processes else next(iter(processes))  # It writes furthest ahead.
        run = self.process().submit(engines.count, self.folder / kind, self.sizes, alone=True)
        self.attempt(kind, lambda: self.judge(kind, trained[kind], run, ", sizing its own cache"))

    def judge(self, kind: str, trained: Future[Any], run: Future[Any], how: str = "") -> None:
        self.wait(trained)
        num_wrong, acceptance, longest = self.wait(run)
        # There is nothing to copy until the count has been round once.
        least = 0.5 if kind in ("n_gram", "suffix") else 0.9
        self.say(
            f"{kind}{how}: {num_wrong} wrong answers, acceptance {acceptance:.2f} (least {least}), "
            f"known text up to {longest} tokens a step",
            is_problem=num_wrong > 0 or acceptance < least,
        )

    def benchmark(self, part: str) -> None:
        names = BENCHMARKS[part][:2]
        processes = {name: self.process() for name in names}
        starts = {
            name: process.submit(engines.start, name, self.folder / f"{part}-{name}", self.sizes)
            for name, process in processes.items()
        }
        for name, start in starts.items():
            self.figures[f"{name} start-up"], graph_bytes = self.wait(start)
            memory = "no graphs" if graph_bytes is None else f"graphs {graph_bytes >> 20} MiB"
            self.say(f"{name}: start-up {self.figures[f'{name} start-up']:.1f} s, {memory}")

        def in_turns(measure: Callable[..., dict[str, float]], concurrency: int) -> None:
            rounds = [
                {name: self.wait(it.submit(measure, concurrency)) for name, it in processes.items()}
                for _ in range(ROUNDS)
            ]
            for name in names:
                for what in rounds[0][name]:
                    seconds = statistics.median(it[name][what] for it in rounds)
                    self.figures[key := f"{name} {what} at {concurrency}"] = seconds
                    self.say(f"{key}: {1e3 * seconds:.3f} ms")

        if "token" in BENCHMARKS[part][2]:
            return in_turns(engines.time_tokens, self.sizes.concurrencies[-1])
        for concurrency in self.sizes.concurrencies:
            in_turns(engines.time_steps, concurrency)

    def compare(self, peer_name: str, name: str, targets: dict[str, float]) -> None:
        suffixes = {"start-up": [""], "token": [f" at {self.sizes.concurrencies[-1]}"]}
        for ours, peer, most in (
            (f"{name} {what}{suffix}", f"{peer_name} {what}{suffix}", most)
            for what, most in targets.items()
            for suffix in suffixes.get(what, [f" at {it}" for it in self.sizes.concurrencies])
        ):
            if not {ours, peer} <= self.figures.keys():
                self.say(f"{ours} / {peer}: not measured", is_problem=True)
                continue
            ratio = self.figures[ours] / self.figures[peer]
            target = "" if self.args.small else f" (most {most:.2f})"
            self.say(
                f"{ours} / {peer}: {ratio:.2f}{target}", is_problem=bool(target) and ratio > most
            )


def stop_processes() -> None:
    for process in multiprocessing.active_children():
        process.kill()
        process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=Path, default=ROOT / "build/gpu-check.txt")
    parser.add_argument("--parts", default=",".join(PARTS), help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=470, help="when to stop each part")
    parser.add_argument("--kinds", default=KINDS, help="the drafters to check")
    parser.add_argument("--small", action="store_true", help="try the script itself on the CPU")
    args = parser.parse_args()
    if unknown := set(parts := args.parts.split(",")) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}. The parts are: {', '.join(PARTS)}")

    sys.path.insert(0, str(ROOT))
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    os.environ["VOLLEY_BACKEND"] = "cpu" if args.small else "cuda"
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    import torch

    if args.small:
        import vllm.entrypoints.llm  # noqa: F401  # Once, for all the forks.
    elif not torch.cuda.device_count():
        raise SystemExit("This needs an NVIDIA GPU, and torch finds none. --small uses the CPU.")

    with tempfile.TemporaryDirectory() as folder:
        check = Check(args, Path(folder))
        for part in parts:
            check.run(part)
    check.say(f"{len(check.problems)} problems. The results are in {args.results}.")
    raise SystemExit(bool(check.problems))


if __name__ == "__main__":
    main()
