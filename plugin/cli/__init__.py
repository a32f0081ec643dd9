"""The `volley` command. It imports nothing heavy until a subcommand needs it."""

import argparse
import importlib
import math
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

ENGINE_FLAGS = (
    "Any other flag goes to vLLM's engine, as in `vllm serve`: --dtype, --quantization, "
    "--revision, --kv-cache-memory-bytes and so on."
)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _counts(text: str) -> list[int]:
    return [_count(part.strip()) for part in text.split(",")]


def _minutes(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _doctor(parser: argparse.ArgumentParser) -> None:
    parser.epilog = ENGINE_FLAGS
    add = parser.add_argument
    add("target", nargs="?", help="a model to check, without loading its weights")
    add("--draft", metavar="DRAFTER", help="a drafter to check against it")
    add("--data-parallel-size", "-dp", type=_count, default=1, metavar="N")
    add("--max-model-len", type=_count, metavar="N")
    add("--patches", action="store_true", help="also list Volley's patches to vLLM")
    add("--json", action="store_true", help="print the report as JSON")


def _bench(parser: argparse.ArgumentParser) -> None:
    parser.epilog = ENGINE_FLAGS
    add = parser.add_argument
    add("target", help="the model to serve")
    add(
        "--draft",
        action="append",
        metavar="DRAFTER",
        help="repeat it to rank several (default: drafts from each request's own text)",
    )
    add(
        "--drafts",
        type=_count,
        metavar="K",
        help="the most drafts a step (default: as when serving; it varies by drafter and device)",
    )
    add("--prompts", type=Path, metavar="FILE", help="default: eight built-in ones")
    add("--limit", type=_count, metavar="N", help="use only the first prompts")
    add("--concurrency", type=_counts, default=[1, 4, 16], metavar="N,N", help="default: 1,4,16")
    add("--max-tokens", type=_count, default=128, metavar="N", help="of an answer (default: 128)")
    add("--max-model-len", type=_count, metavar="N")
    add("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    add("--plot", type=Path, metavar="FILE", help="also draw it, as .png, .svg or .pdf")


def _adapt(parser: argparse.ArgumentParser) -> None:
    parser.epilog = ENGINE_FLAGS
    add = parser.add_argument
    add("draft", metavar="DRAFT", help="a small language model")
    add("--sequential", action="store_true", help="tune it as it is, and not as a parallel drafter")
    add("--target", required=True, help="the model that it will draft for")
    add("--data", required=True, type=Path, metavar="FILE", help="prompts, with or without answers")
    add("--out", required=True, type=Path, metavar="FOLDER", help="new, or unfinished to resume")
    add("--minutes", type=_minutes, default=60, metavar="N", help="the time budget (default: 60)")
    add("--drafts", dest="num_drafts", type=_count, default=4, metavar="K", help="default: 4")
    add("--max-tokens", type=_count, default=256, metavar="N", help="of an answer (default: 256)")


def _quantize(parser: argparse.ArgumentParser) -> None:
    parser.epilog = ENGINE_FLAGS
    add = parser.add_argument
    add("target", metavar="MODEL", help="an unquantized model")
    add("--bits", required=True, type=int, choices=(4, 8), help="of a weight")
    add("--out", required=True, type=Path, metavar="FOLDER", help="new, or empty")


COMMANDS = {
    "doctor": (_doctor, "check the installation, the kernels, and whether two models fit"),
    "bench": (_bench, "measure whether speculation helps a model on this machine"),
    "adapt": (_adapt, "train a small model to draft for a target"),
    "quantize": (_quantize, "save a model in 4 or 8 bits, so that the CPU starts it sooner"),
}


def main(argv: list[str] | None = None) -> int:
    args = parse(sys.argv[1:] if argv is None else argv)
    with _interrupted_by(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as received:
        try:
            return importlib.import_module(f"{__name__}.{args.command}").run(args)
        except BaseException as error:
            # A library may have turned the interrupt into an error of another type.
            if received:
                problem, status = f"stopped by {received[0].name}.", 128 + received[0]
            elif isinstance(error, ValueError | OSError):
                problem, status = str(error), 1
            else:
                raise
            with suppress(OSError):  # The terminal may be gone, or the log's disk full.
                notes = getattr(error, "__notes__", ())
                print(f"volley {args.command}: {problem}", *notes, file=sys.stderr)
            return status


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="volley", description="Speculative decoding for vLLM.")
    parser.add_argument("--version", action="version", version=f"volley {version('vllm-volley')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (add_arguments, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        add_arguments(command)
        command.add_argument("--tensor-parallel-size", "-tp", type=_count, default=1, metavar="N")
    args, others = parser.parse_known_args(argv)
    refuse = commands.choices[args.command].error
    if others and not others[0].startswith("-"):
        refuse(f"unrecognized arguments: {' '.join(others)}")
    model = args.draft if args.command == "adapt" else args.target
    if not model and (given := [*["--draft"] * bool(args.draft), *others]):
        refuse(f"{given[0]} needs a target to check")
    # This parser cannot know which of vLLM's flags take a value, and would take one for the model.
    if others and argv.index(others[0]) < argv.index(model):
        refuse(f"put vLLM's flags, such as {others[0]}, after the model")
    args.engine_flags = others
    return args


@contextmanager
def _interrupted_by(*signals: signal.Signals) -> Iterator[list[signal.Signals]]:
    """Makes each signal act as Ctrl-C does, so that work is saved. Lists those that came."""
    received = []

    def interrupt(number: int, _: object) -> None:
        received.append(signal.Signals(number))
        raise KeyboardInterrupt

    heeded = [it for it in signals if signal.getsignal(it) != signal.SIG_IGN]  # As under nohup.
    previous = {it: signal.signal(it, interrupt) for it in heeded}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
