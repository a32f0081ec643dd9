"""The `volley` command. It imports nothing heavy until a subcommand needs it."""

import argparse


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="volley", description="Speculative decoding for vLLM.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "check the installation, the kernels on this device, and whether two models fit"
    doctor = commands.add_parser("doctor", help=summary, description=summary)
    doctor.add_argument("target", nargs="?", help="a model to check, without loading its weights")
    doctor.add_argument("--draft", metavar="DRAFTER", help="a drafter to check against it")
    for flag, short in (("--tensor-parallel-size", "-tp"), ("--data-parallel-size", "-dp")):
        doctor.add_argument(flag, short, type=_count, default=1, metavar="N")
    doctor.add_argument("--max-model-len", type=_count, metavar="N")
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    args = parser.parse_args(argv)
    if args.draft and not args.target:
        doctor.error("--draft needs a target to check it against")

    from . import report

    return report.run(args)
