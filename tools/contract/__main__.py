"""Checks all that Volley relies on against the installed vLLM, whatever its version."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.metadata import version

from tools import contract
from tools.contract import report
from vllm_volley import releases
from vllm_volley.patch import ledger


def _patch_misfits() -> Iterator[str]:
    """What start-up would refuse. This imports the targets, but patches none."""
    os.environ["VOLLEY_BACKEND"] = "off"
    for patch in ledger.PATCHES:
        try:
            ledger.find(patch)
        except RuntimeError as error:
            yield f"misfit      {error} It can go when: {patch.remove_when}"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m tools.contract", description=__doc__)
    parser.add_argument("--update", action="store_true", help="rewrite the declaration first")
    update, installed = parser.parse_args(arguments).update, version("vllm")
    release = releases.release_of(installed)
    if update and release not in releases.KNOWN:
        parser.error(
            f"vLLM {installed} is not supported. To move to it, first add it to plugin/releases.py."
        )
    scan = report.scan()
    if update:
        contract.write(release, report.declaration(scan))
    declared = contract.read(release)
    problems = [*report.differences(scan, declared), *_patch_misfits()]
    print(
        *problems, f"vLLM {installed}: {len(problems)} problems in {len(declared)} names", sep="\n"
    )
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
