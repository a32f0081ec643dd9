"""All that only a GPU can show, in eight minutes, with no network and no real weights.

    make gpu-check

It checks the kernels, then an engine with each kind of drafter, and then races Volley against vLLM.
Each line goes to the results file as soon as it is known. It exits with 1 unless all is well.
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
from pathlib import Path
from typing import Any

import gpu_engines as engines

ROOT = Path(__file__).resolve().parents[1]
KINDS = "sequential,pard,pard2,p_eagle,mlp,n_gram,suffix"
KINDS += ",eagle,eagle3,mtp,mtp_modules,dflash,dflash2,dspark"
# Each pair starts together, and then takes turns. Four would not fit in a GPU's memory.
PAIRS = ("plain", "parallel"), ("draft_model", "sequential")
ROUNDS = 3


class Check:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder, self.started = args, folder, time.monotonic()
        self.sizes = engines.SMALL if args.small else engines.REAL
        self.problems: list[str] = []
        self.figures: dict[str, float] = {}
        args.results.parent.mkdir(parents=True, exist_ok=True)
        args.results.write_text("")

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

    def kernels(self) -> None:
        command = ["timeout", f"{self.seconds_left / 3:.0f}", sys.executable, "-u"]
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen([*command, ROOT / "benchmarks/gpu.py"], text=True, **pipes) as run:
            for line in run.stdout or ():
                self.say(line.rstrip())
        if run.returncode:
            self.say(f"kernels: gpu.py exited with {run.returncode}", is_problem=True)

    def kernels_and_drafters(self) -> None:
        processes = {kind: self.process() for kind in self.args.kinds.split(",")}
        # They train on the CPU while the kernels have the GPU.
        trained = {
            kind: process.submit(engines.train, kind, self.folder / kind)
            for kind, process in processes.items()
        }
        if self.args.small:
            self.say("kernels: skipped, since they need a GPU")
        else:
            self.attempt("kernels", self.kernels)
        runs = {
            kind: process.submit(engines.count, self.folder / kind, self.sizes)
            for kind, process in processes.items()
        }
        for kind, run in runs.items():
            self.attempt(kind, lambda: self.judge(kind, trained[kind], run))  # noqa: B023
        stop_processes()
        # vLLM can size its own KV cache only with the GPU to itself.
        kind = next(iter(processes))
        run = self.process().submit(engines.count, self.folder / kind, self.sizes, alone=True)
        self.attempt(kind, lambda: self.judge(kind, trained[kind], run, ", sizing its own cache"))

    def judge(self, kind: str, trained: Future[Any], run: Future[Any], how: str = "") -> None:
        self.wait(trained)
        num_wrong, acceptance = self.wait(run)
        # There is nothing to copy until the count has been round once.
        least = 0.5 if kind in ("n_gram", "suffix") else 0.9
        self.say(
            f"{kind}{how}: {num_wrong} wrong answers, acceptance {acceptance:.2f} (least {least})",
            is_problem=num_wrong > 0 or acceptance < least,
        )

    def race(self, names: tuple[str, str]) -> None:
        processes = {name: self.process() for name in names}
        starts = {
            name: process.submit(engines.start, name, self.folder / f"race-{name}", self.sizes)
            for name, process in processes.items()
        }
        for name, start in starts.items():
            self.figures[f"{name} start-up"], graph_bytes = self.wait(start)
            memory = "no graphs" if graph_bytes is None else f"graphs {graph_bytes >> 20} MiB"
            self.say(f"{name}: start-up {self.figures[f'{name} start-up']:.1f} s, {memory}")

        def in_turns(measure: Callable[..., dict[str, float]], load: int) -> None:
            rounds = [
                {name: self.wait(it.submit(measure, load)) for name, it in processes.items()}
                for _ in range(ROUNDS)
            ]
            for name in names:
                for what in rounds[0][name]:
                    seconds = statistics.median(it[name][what] for it in rounds)
                    self.figures[key := f"{name} {what} at {load}"] = seconds
                    self.say(f"{key}: {1e3 * seconds:.3f} ms")

        if "plain" in names:  # First, while the planner knows only what it has chosen itself.
            in_turns(engines.time_tokens, self.sizes.loads[-1])
        for load in self.sizes.loads:
            in_turns(engines.time_steps, load)

    def compare(self) -> None:
        """Each target is the most that one time may be of another."""
        loads = self.sizes.loads
        targets = [(f"{it} start-up", "plain start-up", 1.5) for it in ("parallel", "sequential")]
        targets.append((f"parallel token at {loads[-1]}", f"plain token at {loads[-1]}", 1 / 0.97))
        for load in loads:
            targets.append((f"parallel draft at {load}", f"draft_model draft at {load}", 0.25))
            targets.append((f"sequential step at {load}", f"draft_model step at {load}", 1))
        for ours, peer, most in targets:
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
    parser.add_argument("--seconds", type=float, default=470, help="when to stop")
    parser.add_argument("--kinds", default=KINDS, help="the drafters to check")
    parser.add_argument("--small", action="store_true", help="try the script itself on the CPU")
    args = parser.parse_args()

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
        try:
            check.kernels_and_drafters()
            for pair in PAIRS:
                stop_processes()
                check.attempt(" against ".join(pair), lambda: check.race(pair))  # noqa: B023
        finally:
            stop_processes()
    check.compare()
    check.say(f"{len(check.problems)} problems. The results are in {args.results}.")
    raise SystemExit(bool(check.problems))


if __name__ == "__main__":
    main()
