"""A bench report as a table and as a plot. docs/reference/commands.md has its fields."""

import io
import statistics
from typing import Any

from ..advice import serve_command
from .verdict import MOSTLY_PLAIN, WORTHWHILE

FORMAT = 1
# The width of the longest bar, in characters.
BAR = 24
VERDICTS = {
    "faster": "Faster, and the steps that drafts saved explain it.",
    "no_gain": f"Not faster: any gain is under {WORTHWHILE - 1:.0%}.",
    "unclear": "Cannot tell: the gain is within the noise, or too small to count on.",
    "unexplained": "Cannot tell: drafts saved too few steps to explain this gain.",
    "no_drafts": "Nothing to compare: Volley chose not to draft, so both sides decoded plainly.",
}

Report = dict[str, Any]


def recommend(spec: dict[str, Any], loads: list[dict[str, Any]]) -> dict[str, Any] | None:
    return spec if any(load["verdict"] == "faster" for load in loads) else None


def ranked(reports: list[Report]) -> Report:
    """The best drafter's report, with any others in it."""
    best, *others = sorted(reports, key=lambda it: (it["complete"], _mean_gain(it)), reverse=True)
    return best | {"others": others} if others else best


def _mean_gain(report: Report) -> float:
    """Only as much of each gain counts as the saved steps explain."""
    gains = (min(load["gain"], load["gain_in_steps"]) for load in report["loads"])
    return statistics.geometric_mean(gains)


def table(report: Report) -> str:
    if "others" not in report:
        return _table_of_one(report)
    parts, ranking = [], ["Ranking, by the mean gain over the concurrencies:"]
    for place, it in enumerate([report, *report["others"]], 1):
        name = it["speculative_config"]["model"]
        parts.append(f"With {name}:\n\n{_table_of_one(it)}\n")
        ranking.append(
            f"  {place}. {name}: {_mean_gain(it):.2f}x" + ", stopped early" * (not it["complete"])
        )
    return "\n".join([*parts, *ranking])


def _table_of_one(report: Report) -> str:
    from rich.console import Console
    from rich.table import Column, Table

    loads = report["loads"]
    top = max(load[side]["tokens_per_second"] for load in loads for side in ("off", "on"))
    speed, first, step = (
        Column(name, justify="right") for name in ("Tokens/s", "First token", "Tokens a step")
    )
    speeds = Table("Requests", "", speed, "", first, step, box=None, pad_edge=False)
    for load in loads:
        for side, label in (("off", str(load["concurrency"])), ("on", "")):
            it = load[side]
            bar = "#" * round(BAR * it["tokens_per_second"] / top)
            times = f"{it['first_token_seconds']:.2f} s", f"{it['tokens_per_step']:.2f}"
            speeds.add_row(label, side, f"{it['tokens_per_second']:.1f}", bar, *times)
    text = io.StringIO()
    Console(file=text, width=100, color_system=None).print(speeds)
    return "\n".join([text.getvalue(), *map(_findings, loads), _advice(report)])


def _is_explained(load: dict[str, Any]) -> bool:
    """Speculation saves steps and makes none cheaper."""
    return round(load["gain"], 2) <= round(load["gain_in_steps"], 2)


def _findings(load: dict[str, Any]) -> str:
    low, high = load["gain_interval"]
    gain = (
        f"{load['gain']:.2f}x (95% interval {low:.2f} to {high:.2f}, over {load['rounds']} rounds)"
    )
    if not _is_explained(load):
        gain = (
            f"at most {load['gain_in_steps']:.2f}x, which is all that the saved steps can explain"
        )
    drafted = f"Volley drafted in {load['steps_drafted']} of {load['steps']} decoding steps"
    if load["steps_drafted"] < MOSTLY_PLAIN * load["steps"]:
        drafted += ", and chose not to in the rest"
    counts = zip(load["accepted"], load["verified"], strict=True)
    shares = ", ".join(f"{hits / n:.0%} ({hits}/{n})" for hits, n in counts if n)
    split = ", ".join(f"{name} {share:.0%}" for name, share in load["step_split"].items())
    return (
        f"{load['concurrency']} at a time: {gain}\n"
        f"  {VERDICTS[load['verdict']]}\n"
        f"  {drafted}.{f' Accepted by position: {shares}' * bool(shares)}\n"
        f"  A step's time: {split}. Same text: {load['same_text']:.0%}.\n"
    )


def _advice(report: Report) -> str:
    def where(*verdicts: str) -> str:
        loads = [load for load in report["loads"] if load["verdict"] in verdicts]
        return ", ".join(str(load["concurrency"]) for load in loads)

    if spec := report["recommended"]:
        command = serve_command(report["target"], report["engine_flags"], spec)
        pays = f"Speculation pays at concurrency {where('faster')}. Serve with:\n  {command}"
        return pays if report["complete"] else f"The run was stopped early. {pays}"
    if not report["complete"]:
        return "No advice: the run was stopped before it had measured every concurrency."
    if noisy := where("unclear", "unexplained"):
        return (
            f"No advice: at concurrency {noisy} the timings varied too much. "
            "Run it again on an idle machine, or with more prompts or a higher --max-tokens."
        )
    if slow := where("no_gain"):
        return (
            f"Do not speculate with this drafter at concurrency {slow}: it does not pay there. "
            "Try another, or make one with `volley adapt`."
        )
    return (
        "No gain here: Volley chose not to draft. It does so when few drafts are accepted, when "
        "answers are too short to repay them, at a concurrency that leaves no gain, or past the "
        "drafter's context. Try another drafter, a higher --max-tokens, or --concurrency 1."
    )


def plot(report: Report, file_format: str) -> bytes:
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
    gains = [
        "{:.2f}x\n({:.2f} to {:.2f})".format(it["gain"], *it["gain_interval"])
        if _is_explained(it)
        else f"at most {it['gain_in_steps']:.2f}x"
        for it in loads
    ]
    axes.bar_label(bars, gains, fontsize=8)
    axes.set_xticks(range(len(loads)), [str(load["concurrency"]) for load in loads])
    axes.set(
        xlabel="Requests at once", ylabel="Tokens a second", title=report["target"], ymargin=0.25
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(image := io.BytesIO(), format=file_format)
    return image.getvalue()
