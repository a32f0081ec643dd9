"""`volley doctor`: gathers the findings and prints them. It needs only the standard library."""

import argparse
import itertools
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple

from .. import releases
from ..backends.ascend import stack

FORMAT = 1
REPORT_IT = "Send this report to Volley's maintainers"


class Finding(NamedTuple):
    section: str
    name: str
    detail: str
    ok: bool = True
    # For a failure whose detail does not end in its own.
    fix: str = ""


def run(args: argparse.Namespace) -> int:
    findings = [
        finding._replace(detail=_without_secrets(finding.detail))
        for finding in sorted([*_versions(), *_in_a_child(args)], key=_order)
    ]
    ok = all(finding.ok for finding in findings)
    if args.json:
        listed = [finding._asdict() for finding in findings]
        print(json.dumps({"format": FORMAT, "ok": ok, "findings": listed}, indent=2))
    else:
        print(_verdict(findings, args.target))
        _print([it for it in findings if it.section != "patches" or args.patches or not it.ok])
    return 0 if ok else 1


def _order(finding: Finding) -> int:
    return ("models", "versions", "backend", "ops", "patches").index(finding.section)


def _versions() -> Iterator[Finding]:
    yield Finding("versions", "python", f"{platform.python_version()} on {platform.machine()}")
    for name, supported in (
        ("vllm-volley", ""),
        ("vllm", f"{' and '.join(releases.KNOWN)}; on Ascend, {releases.SUPPORTED['ascend'][-1]}"),
        ("torch", f"the one that vLLM asks for; {_on_ascend('torch')}, a CPU build"),
        ("triton", "on CUDA, the one that torch asks for"),
        ("torch-npu", _on_ascend("torch_npu")),
        ("triton-ascend", _on_ascend("triton_ascend")),
    ):
        try:
            found = version(name)
        except PackageNotFoundError:
            found = "not installed"
        detail = f"{found} (supported: {supported})" if supported else found
        fits = name != "vllm" or releases.release_of(found) in releases.KNOWN
        fix = "" if fits else f"Install 'vllm=={releases.KNOWN[-1]}.*'"
        yield Finding("versions", name, detail, fits, fix)
    yield from _ascend_stack()


def _on_ascend(part: str) -> str:
    return "on Ascend, " + " or ".join(getattr(good, part) for good in stack.KNOWN_GOOD)


def _ascend_stack() -> Iterator[Finding]:
    """It is judged here too, since the other checks cannot start on a stack that aborts."""
    found = stack.installed()
    if not (found.torch_npu or found.cann):
        return
    cann = f"{found.cann or 'not found in ASCEND_HOME_PATH'} (supported: {_on_ascend('cann')})"
    yield Finding("versions", "CANN", cann)
    if fault := stack.fault(found):
        # With another backend chosen, a broken stack need not matter.
        is_unused = os.environ.get("VOLLEY_BACKEND") in ("cpu", "cuda", "off")
        yield Finding("versions", "Ascend stack", f"{fault}.", is_unused)
    else:
        yield Finding("versions", "Ascend stack", stack.doubt(found) or "a known-good set")


def _in_a_child(args: argparse.Namespace) -> Iterator[Finding]:
    """A broken torch or driver can end a process outright, and the report must outlive that."""
    with tempfile.NamedTemporaryFile("r") as found:
        child = subprocess.run(
            [
                sys.executable,
                "-P",
                "-m",
                f"{__package__}.checks",
                found.name,
                json.dumps(vars(args)),
            ],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        yield from (Finding(*json.loads(line)) for line in found)
    if child.returncode:
        last = [line for line in child.stderr.splitlines() if line.strip()][-1:]
        detail = " ".join([f"The checks stopped with status {child.returncode}.", *last])
        fix = f"Check that `python -c 'import torch, vllm'` works. If it does: {REPORT_IT.lower()}"
        yield Finding("backend", "checks", detail, False, fix)


def _without_secrets(text: str) -> str:
    """A library's error may quote a URL or a header."""
    for name, value in os.environ.items():
        if re.search("TOKEN|KEY|SECRET|PASSW", name.upper()) and len(value) >= 8:
            text = text.replace(value, "***")
    return re.sub(r"(?<=://)[^/@\s]+(?=@)|\bhf_[A-Za-z0-9]{20,}", "***", text)


def _verdict(findings: list[Finding], target: str | None) -> str:
    failed = [finding for finding in findings if not finding.ok]
    if not failed:
        return "Every check passed." + f" An engine for {target} should start." * bool(target)
    causes = (f"  {it.name}: {it.detail}" + f" {it.fix}." * bool(it.fix) for it in failed)
    return "\n".join([f"{len(failed)} of {len(findings)} checks failed:", *causes])


def _print(findings: list[Finding]) -> None:
    for section, group in itertools.groupby(findings, lambda finding: finding.section):
        listed = list(group)
        width = max(len(finding.name) for finding in listed)
        print(f"\n{section.capitalize()}")
        for finding in listed:
            print(f"  {'ok' if finding.ok else 'FAIL':<6}{finding.name:<{width}}  {finding.detail}")
