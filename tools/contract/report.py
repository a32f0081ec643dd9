"""Compares what the source and the installed vLLM give with what is declared."""

from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path

import vllm_volley
from vllm_volley.patch import ledger

from .signatures import BODY
from .uses import Scan

VOLLEY = Path(vllm_volley.__file__).parent
VLLM = Path(str(distribution("vllm").locate_file("vllm")))


def scan(host: str = "vllm") -> Scan:
    vendor = Path(str(distribution(host).locate_file("vllm_ascend"))) if host != "vllm" else None
    return Scan(VOLLEY, VLLM, ledger.PATCHES, vendor)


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
        elif use.role == "fields":
            before, after = set(was.split()), set(now.split())
            owner = name.removesuffix("*")
            yield from (f"new field   {owner}{field}" for field in sorted(after - before))
            yield from (f"lost field  {owner}{field}" for field in sorted(before - after))
        elif was != now and was.partition(BODY)[0] == now.partition(BODY)[0]:
            yield f"rewritten   {name} ({use.place})"
        elif was != now:
            yield f"changed     {name} ({use.place})\n    was: {was}\n    now: {now}"
