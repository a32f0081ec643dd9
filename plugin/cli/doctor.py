"""`volley doctor`: gathers the findings and prints them. It needs only the standard library."""

import argparse
import itertools
import json
import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple

from .. import releases
from ..backends.ascend import stack
from . import child

FORMAT = 1
REPORT_IT = "Send this report to Volley's maintainers"
# Starts the detail of a check that could not be made. That is no failure, and no pass either.
NOT_CHECKED = "not checked"
CHECKS = f"{__package__}.checks:run"
# A device that hangs never returns, so the child ends when a check has taken this many seconds.
TIME_LIMIT = 300


class Finding(NamedTuple):
    section: str
    name: str
    detail: str
    ok: bool = True
    # For a failure whose detail does not end in its own.
    fix: str = ""


class Started(Finding):
    """Announces a check. It reaches the report only if the process ends before the check does."""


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
        ("vllm-ascend", releases.VLLM_ASCEND),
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
    latest: Finding | None = None
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            with child.running(CHECKS, args, stdout=subprocess.DEVNULL, stderr=log) as findings:
                for latest in findings:
                    if not isinstance(latest, Started):
                        yield latest
            return
        except child.Crashed as crash:
            log.seek(0)
            last = [line.strip() for line in log if line.strip()][-1:]
            detail = " ".join([f"The checks stopped with status {crash.status}.", *last])
        except ValueError as error:
            detail = f"The checks stopped with an error. {error}"
    if isinstance(latest, Started):
        ending = f"the process crashed here, or hung for {TIME_LIMIT} seconds"
        yield Finding(latest.section, latest.name, f"{latest.detail}; {ending}", False, REPORT_IT)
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
        if unchecked := [it.name for it in findings if it.detail.startswith(NOT_CHECKED)]:
            return f"No check failed. Not checked: {', '.join(unchecked)}."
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
