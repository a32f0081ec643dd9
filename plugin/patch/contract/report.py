"""Compares what the source and the installed vLLM give with what is declared."""

from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path

from .. import ledger
from .uses import Scan

VOLLEY = Path(__file__).parents[2]
VLLM = Path(str(distribution("vllm").locate_file("vllm")))


def scan() -> Scan:
    return Scan(VOLLEY, VLLM, ledger.PATCHES)


def declaration(scan: Scan) -> dict[str, str]:
    return {name: use.describe() for name, use in scan.uses.items() if use.found}


def differences(scan: Scan, declared: dict[str, str]) -> Iterator[str]:
    yield from (f"misfit      {misfit}" for misfit in scan.misfits)
    found = declaration(scan)
    for name in sorted(found.keys() | declared.keys()):
        was, now, use = declared.get(name), found.get(name), scan.uses.get(name)
        if not use:
            yield f"unused      {name}"
        elif not now:
            yield f"gone        {name} ({use.place})"
        elif not was:
            yield f"undeclared  {name}  {now} ({use.place})"
        elif was != now:
            yield f"changed     {name} ({use.place})\n    was: {was}\n    now: {now}"
