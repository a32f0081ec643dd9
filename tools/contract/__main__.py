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
    for patch in (it for it in ledger.PATCHES if not it.target.startswith("vllm_ascend")):
        try:
            ledger.find(patch)
        except RuntimeError as error:
            yield f"misfit      {error} It can go when: {patch.remove_when}"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m tools.contract", description=__doc__)
    parser.add_argument("--update", action="store_true", help="rewrite the declaration first")
    parser.add_argument(f"--{contract.VENDOR}", action="store_true", help="check that, not vLLM")
    args = parser.parse_args(arguments)
    host, name = (contract.VENDOR,) * 2 if args.vllm_ascend else ("vllm", "vLLM")
    installed = version(host)
    release = host if args.vllm_ascend else releases.release_of(installed)
    if args.update and release not in (*releases.KNOWN, contract.VENDOR):
        parser.error(
            f"vLLM {installed} is not supported. To move to it, first add it to plugin/releases.py."
        )
    scan = report.scan(host)
    if args.update:
        contract.write(release, report.declaration(scan))
    declared = contract.read(release)
    # Importing the vendor's targets needs an NPU. Their signatures are among what is declared.
    problems = [
        *report.differences(scan, declared),
        *(() if args.vllm_ascend else _patch_misfits()),
    ]
    summary = f"{name} {installed}: {len(problems)} problems in {len(declared)} names"
    print(*problems, summary, sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
