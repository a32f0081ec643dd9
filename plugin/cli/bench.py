"""`volley bench`: checks its inputs, measures in a child process, and reports what was finished."""

import argparse
from collections.abc import Iterator
from typing import Any

from .. import conversations
from ..bench import outputs, report
from ..bench.prompts import PROMPTS
from . import engine

REFUSED = engine.REFUSED | {
    **dict.fromkeys(engine.SPECULATION, "Give --draft and --drafts"),
    **dict.fromkeys(
        ("disable_log_stats", "stream_interval", "worker_extension_cls"),
        "The measurements need it as it is",
    ),
}


def run(args: argparse.Namespace) -> int:
    prompts = [[{"role": "user", "content": prompt}] for prompt in PROMPTS[: args.limit]]
    if args.prompts:
        contents = conversations.load(args.prompts, args.limit, with_settings=True)
        prompts = list(map(conversations.question, contents.conversations))
    outputs.check(args.json, args.plot)

    latest: report.Report | None = None
    try:
        with engine.running(f"{__name__}:measure", args, prompts) as reports:
            for latest in reports:  # noqa: B007
                pass
    finally:  # After a signal or a failure, what was finished still counts.
        is_saved = latest is not None and outputs.write(latest, args.json, args.plot)
    return 0 if is_saved else 1


def measure(
    args: argparse.Namespace, prompts: list[conversations.Conversation]
) -> Iterator[report.Report]:
    """Runs in the child. Yields the report so far, after each concurrency."""
    from ..bench import run as bench

    specs = []
    for draft in dict.fromkeys(args.draft or [None]):
        given = {"model": draft, "num_speculative_tokens": args.drafts}
        specs.append({"method": "volley"} | {key: value for key, value in given.items() if value})
    flags = engine.flags_of(args)
    with engine.plain_errors():
        bench.check_platform()
        arguments: dict[str, Any] = engine.parse(flags, REFUSED)
        arguments = bench.engine_arguments(arguments, args.concurrency)
        for spec in specs:  # Each is checked before any is measured.
            config = engine.configure(args.target, speculative_config=spec, **arguments)
        tokens = bench.tokenize(config.model_config, prompts)
        reports = {}
        for index, spec in enumerate(specs):
            header = bench.header(args.target, spec, flags, len(tokens), args.max_tokens)
            for latest in bench.run(header, arguments, tokens, args.concurrency):
                reports[index] = latest
                yield report.ranked(list(reports.values()))
