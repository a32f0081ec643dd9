"""Races servers on work whose answers are partly known: edits, extractions and tool calls.

    python benchmarks/known_text.py ['NAME=COMMAND with {port}'] ... [--flags 'FOR ALL SERVERS']

It compares plain decoding with Volley, without a drafter and with one, and any further vLLM servers
that are named. Each prose prompt is also sent with three predictions, made from plain decoding's
answers: its own, its own with one word in 25 wrong, and the other prompt's.
"""

import argparse
import asyncio
import contextlib
import json
import signal
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import race
from rich.console import Console
from rich.table import Table
from server import metric

SERVERS = [
    f"Plain={race.SERVE}",
    f"No drafter={race.SERVE} --speculative-config '{json.dumps({'method': 'volley'})}'",
    f"Drafter={race.SERVE} --speculative-config '{race.DRAFTER}'",
]
TOOLS = "--enable-auto-tool-choice --tool-call-parser hermes"
PROSE_TOKENS, MOST_TOKENS = 150, 1200


def with_predictions(rows: list[dict[str, Any]], answers: list[str]) -> list[dict[str, Any]]:
    made = []
    for row, own, other in zip(rows, answers, answers[::-1], strict=True):
        words = own.split(" ")
        words[12::25] = ["purple"] * len(words[12::25])
        for task, text in ("right", own), ("1 in 25", " ".join(words)), ("useless", other):
            made.append(row | {"task": task, "prediction": {"type": "content", "content": text}})
    return made


def num_accepted(server: race.Contestant) -> float:
    server.send_signal(signal.SIGCONT)
    with contextlib.suppress(IndexError):  # It does not speculate.
        return metric(server.url, "spec_decode_num_accepted_tokens_total")
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("servers", nargs="*")
    parser.add_argument("--flags", default="")
    parser.add_argument("--tasks", help="only these, with commas between")
    args = parser.parse_args()
    rows = list(map(json.loads, Path(__file__).with_suffix(".jsonl").read_text().splitlines()))
    rows = [it for it in rows if not args.tasks or it["task"] in args.tasks.split(",")]
    accepted: dict[str, Counter[str]] = defaultdict(Counter)

    def send(row: dict[str, Any]) -> None:
        is_prose = any(row["prompt"] == it["prompt"] for it in prose)
        for name, server in servers.items():
            before = num_accepted(server)
            asyncio.run(server.take_turn([row], PROSE_TOKENS if is_prose else MOST_TOKENS))
            accepted[name][row["task"]] += round(num_accepted(server) - before)
            server.send_signal(signal.SIGSTOP)

    with contextlib.ExitStack() as stack:
        servers, prose = {}, [it for it in rows if it["task"] == "prose"]
        for name, command in (it.split("=", 1) for it in SERVERS + args.servers):
            print(f"Starting {name}", flush=True)
            server = stack.enter_context(race.entered(f"{command} {TOOLS} {args.flags}"))
            asyncio.run(server.take_turn([{"prompt": "Name the months of the year."}], 48))
            servers[name], server.answers = server, []
        for row in rows:
            send(row)
        plain = servers["Plain"]
        for row in with_predictions(prose, [it.text for it in plain.answers if it.task == "prose"]):
            send(row)

    table = Table("Over plain (tokens a step)", "Tokens", "Plain, a second", box=None)
    for heading in *list(servers)[1:], "Same text":
        table.add_column(heading)
    for task in dict.fromkeys(it.task for it in plain.answers):
        own = {name: [a for a in it.answers if a.task == task] for name, it in servers.items()}
        cells, speed = [], plain.decoding_speed(task)
        for name in list(servers)[1:]:
            # The first token comes from the prompt's step.
            count = sum(it.num_tokens - 1 for it in own[name])
            each = count / max(count - accepted[name][task], len(own[name]))
            cells.append(f"{servers[name].decoding_speed(task) / speed:.2f}x ({each:.2f})")
        texts = {name: [it.text for it in answers] for name, answers in own.items()}
        same = " ".join("yes" if it == texts["Plain"] else "no" for it in list(texts.values())[1:])
        table.add_row(
            task, str(sum(it.num_tokens for it in own["Plain"])), f"{speed:.1f}", *cells, same
        )
    Console(width=150).print(table)


if __name__ == "__main__":
    main()
