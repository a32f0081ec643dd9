"""Turns a comparison with a reference into the doctor's findings."""

import functools
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from .. import ops
from ..ops.self_tests import SELF_TESTS, Mismatch
from .doctor import REPORT_IT, Finding, Started


def self_test(name: str, what: str, passes: Callable[[], bool | None]) -> Iterator[Finding]:
    """`passes` fails by returning False, or by raising."""
    yield Started("ops", name, what)
    try:
        problem = "differs from its reference" if passes() is False else None
    except Mismatch as error:
        problem = f"differs from its reference: {error}"
    except Exception as error:  # Whatever the device raises belongs in the report.
        problem = f"raised {_describe(error)}"
    if problem:
        yield Finding("ops", name, " ".join(f"{what}; {problem}".split()), False, REPORT_IT)
    else:
        yield Finding("ops", name, f"{what}; matches its reference")


def _describe(error: BaseException) -> str:
    """The error, where it arose, what a failed compiler printed, and the same of its cause."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    places = " < ".join(f"{Path(it.filename).name}:{it.lineno}" for it in reversed(frames))
    printed = getattr(error, "stderr", None) or ""
    if isinstance(printed, bytes):
        printed = printed.decode(errors="replace")
    cause = f" Its cause: {_describe(error.__cause__)}" if error.__cause__ else ""
    return f"{type(error).__name__} at {places}: {error} {printed}{cause}"


def of_ops(device: torch.device, implementation: Callable[[str], str]) -> Iterator[Finding]:
    for name, passes in SELF_TESTS.items():
        if (op := getattr(ops, name)).has_implementation:
            yield from self_test(name, implementation(name), functools.partial(passes, op, device))
        elif device.type == "cpu":
            yield Finding("ops", name, "the torch reference itself")
