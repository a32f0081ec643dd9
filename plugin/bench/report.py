"""A bench report as a table and as a plot. docs/configuration.md has its fields."""

import json
import shlex
from pathlib import Path
from typing import Any

FORMAT = 1
# A smaller gain is within the noise of a short run.
WORTHWHILE = 1.05
BAR = 24
COLUMNS = "tokens_per_second", "first_token_seconds", "tokens_per_step"

Report = dict[str, Any]


def recommend(spec: dict[str, Any], loads: list[dict[str, Any]]) -> dict[str, Any] | None:
    return spec if any(load["gain"] >= WORTHWHILE for load in loads) else None


def table(report: Report) -> str:
    loads = report["loads"]
    top = max(load[side]["tokens_per_second"] for load in loads for side in ("off", "on"))
    lines = [f"{'Requests':<14}{'Tokens/s':>9}{'':<{BAR + 8}}First token  Tokens a step"]
    for load in loads:
        for side, label, gain in (
            ("off", load["concurrency"], ""),
            ("on", "", f"{load['gain']:.2f}x"),
        ):
            speed, first, step = (load[side][name] for name in COLUMNS)
            bar = "#" * round(BAR * speed / top)
            cells = f"{speed:9.1f} {bar:<{BAR}}{gain:>6}{first:10.2f} s{step:15.2f}"
            lines.append(f"{label:<10}{side:<4}{cells}")
        shares = " ".join("-" if it is None else f"{it:.0%}" for it in load["acceptance"])
        split = ", ".join(f"{name} {share:.0%}" for name, share in load["step_split"].items())
        lines.append(f"{'':<10}Accepted by position: {shares}")
        lines.append(f"{'':<10}A step's time: {split}. Same text: {load['same_text']:.0%}.\n")
    return "\n".join([*lines, _advice(report)])


def _advice(report: Report) -> str:
    if (spec := report["recommended"]) is None:
        return (
            "Do not speculate with this drafter: it was not clearly faster at any load. "
            "Try another, or make one with `volley adapt`."
        )
    loads = [str(load["concurrency"]) for load in report["loads"] if load["gain"] >= WORTHWHILE]
    command = ["vllm", "serve", report["target"], "--speculative-config", json.dumps(spec)]
    return (
        f"Speculation pays at concurrency {', '.join(loads)}. Serve with:\n  {shlex.join(command)}"
    )


def plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    figure, loads = Figure(figsize=(6.4, 3.2), layout="constrained"), report["loads"]
    axes = figure.subplots()
    for side, name, shift, color in (
        ("off", "Plain decoding", -0.2, "#9aa5b1"),
        ("on", "Volley", 0.2, "#1f6feb"),
    ):
        speeds = [load[side]["tokens_per_second"] for load in loads]
        bars = axes.bar(
            [i + shift for i in range(len(loads))], speeds, 0.4, label=name, color=color
        )
    axes.bar_label(bars, [f"{load['gain']:.2f}x" for load in loads])
    axes.set_xticks(range(len(loads)), [str(load["concurrency"]) for load in loads])
    axes.set(
        xlabel="Requests at once", ylabel="Tokens a second", title=report["target"], ymargin=0.2
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)
