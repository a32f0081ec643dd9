"""Benchmarks OpenAI-compatible servers on the same chat prompts, with greedy decoding.

    python benchmarks/race.py ['NAME=COMMAND with {port}' | NAME=URL] ... [--plot FILE]

With no servers, it compares Volley's plain decoding with its speculation. They take turns on each
batch, so a machine whose speed drifts slows them alike. One that this starts is suspended between
its turns. Ratios are against the first, and benchmarks/prompts.md gives the prompts' sources.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import openai
from rich.console import Console
from rich.progress import track
from rich.table import Table
from server import LOCAL_ONLY, VLLM, local_address, wait_for

SERVE = (
    f"{VLLM} serve HuggingFaceTB/SmolLM2-1.7B-Instruct --host 127.0.0.1 --port {{port}} "
    "--kv-cache-memory-bytes 2G --max-model-len 4096"
)
DRAFTER = json.dumps({"method": "volley", "model": "HuggingFaceTB/SmolLM2-135M-Instruct"})
DEFAULT = [f"Plain={SERVE}", f"Speculating={SERVE} --speculative-config '{DRAFTER}'"]

# The fields of a prompt's line that are sent with it.
SETTINGS = "prediction", "response_format", "structured_outputs", "tools", "tool_choice"


class Answer(NamedTuple):
    task: str
    text: str
    num_tokens: int
    # When its first and last tokens came, counted from when it was asked for.
    first: float
    last: float


class Contestant:
    def __init__(self, url: str, group: int | None = None) -> None:
        """group: the id of its process group, if it may be suspended."""
        self.url, self.group = url.removesuffix("/").removesuffix("/v1"), group
        self.answers: list[Answer] = []
        self.seconds = 0.0

    def send_signal(self, number: int) -> None:
        if self.group:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.group, number)

    async def take_turn(self, rows: list[dict[str, Any]], max_tokens: int) -> None:
        self.send_signal(signal.SIGCONT)
        key = "unused" if self.group else os.environ.get("RACE_API_KEY", "unused")
        async with openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0) as api:
            model = (await api.models.list()).data[0].id
            answers = await asyncio.gather(*(ask(api, model, row, max_tokens) for row in rows))
        self.send_signal(signal.SIGSTOP)
        self.answers += answers
        self.seconds += max(it.last for it in answers)

    def decoding_speed(self, task: str | None = None) -> float:
        answers = [it for it in self.answers if task in (None, it.task)]
        seconds = sum(it.last - it.first for it in answers)
        return sum(it.num_tokens - 1 for it in answers) / seconds


async def ask(api: openai.AsyncOpenAI, model: str, row: dict[str, Any], max_tokens: int) -> Answer:
    started, pieces, num_tokens = time.perf_counter(), [], 0
    async for chunk in await api.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": row["prompt"]}],
        temperature=0,
        max_tokens=max_tokens,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={key: value for key, value in row.items() if key in SETTINGS},
    ):
        now = time.perf_counter() - started
        for delta in (it.delta for it in chunk.choices):
            calls = (it.function.arguments for it in delta.tool_calls or () if it.function)
            pieces += [(now, it) for it in (delta.content, *calls) if it]
        num_tokens = chunk.usage.completion_tokens if chunk.usage else num_tokens
    text, first = "".join(piece for _, piece in pieces), pieces[0][0] if pieces else now
    return Answer(row.get("task", "other"), text, num_tokens, first, now)


@contextlib.contextmanager
def entered(command: str) -> Iterator[Contestant]:
    if command.startswith(("http://", "https://")):
        yield Contestant(command)
        return
    url, (*_, port) = local_address()
    words = shlex.split(command.replace("{port}", port))
    quiet = LOCAL_ONLY | {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    with subprocess.Popen(
        words, env=quiet | os.environ, stdout=subprocess.DEVNULL, start_new_session=True
    ) as process:
        contestant = Contestant(url, process.pid)
        try:
            wait_for(url, process)
            yield contestant
        finally:
            contestant.send_signal(signal.SIGKILL)


def show(contestants: dict[str, Contestant], tasks: list[str]) -> None:
    headings = "Decoding", *tasks, "Overall", f"First token, {tasks[-1]}", "Same text"
    table, base = Table("Tokens/s", *headings, box=None), next(iter(contestants.values()))
    for name, it in contestants.items():
        speed, firsts = it.decoding_speed(), [a.first for a in it.answers if a.task == tasks[-1]]
        same = [a.text == b.text for a, b in zip(it.answers, base.answers, strict=True)]
        table.add_row(
            name,
            f"{speed:.1f} ({speed / base.decoding_speed():.2f}x)",
            *(f"{it.decoding_speed(task):.1f}" for task in tasks),
            f"{sum(answer.num_tokens for answer in it.answers) / it.seconds:.1f}",
            f"{sum(firsts) / len(firsts):.2f} s",
            f"{sum(same) / len(same):.0%}",
        )
    Console(width=150).print(table)


def plot(speeds: dict[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.9 + 0.4 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    colors = ["#1f6feb" if name.startswith("Volley") else "#9aa5b1" for name in speeds]
    axes.bar_label(axes.barh(list(speeds), list(speeds.values()), color=colors), fmt=" %.1f")
    axes.set(xlabel="Decoding speed for one request, tokens a second", xmargin=0.08)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("servers", nargs="*", default=DEFAULT, help="a URL's key is $RACE_API_KEY")
    parser.add_argument("--prompts", type=Path, default=Path(__file__).with_name("prompts.jsonl"))
    parser.add_argument("--limit", type=int, help="use only the first prompts")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    if unnamed := [it for it in args.servers if "=" not in it]:
        parser.error(f"{unnamed[0]!r} has no name. Write it as NAME=COMMAND or NAME=URL.")
    lines = filter(str.strip, args.prompts.read_text("utf-8-sig").split("\n"))
    rows = list(map(json.loads, itertools.islice(lines, args.limit)))

    with contextlib.ExitStack() as stack:
        contestants = {}
        for name, command in (it.split("=", 1) for it in args.servers):
            print(f"Starting {name}", flush=True)
            contestant = contestants[name] = stack.enter_context(entered(command))
            asyncio.run(contestant.take_turn([{"prompt": "Name the months of the year."}], 24))
            contestant.answers, contestant.seconds = [], 0.0
        for start in track(range(0, len(rows), args.concurrency), "Measuring"):
            for contestant in contestants.values():
                batch = rows[start : start + args.concurrency]
                asyncio.run(contestant.take_turn(batch, args.max_tokens))
    show(contestants, list(dict.fromkeys(it.task for it in contestant.answers)))
    if args.plot:
        plot({name: it.decoding_speed() for name, it in contestants.items()}, args.plot)


if __name__ == "__main__":
    try:
        main()
    except openai.APIError as error:
        raise SystemExit(f"{error.request.url}: {error}") from None
