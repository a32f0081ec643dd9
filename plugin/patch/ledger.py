"""Applies each patch once, after checking that vLLM is as the patches expect."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import releases
from .base import Patch, Process


def _discover() -> Iterator[Patch]:
    """Every `Patch` that a file of this folder holds in a global, in the order of the files' names.

    Every vLLM process imports these files, so they import anything slow inside their functions.
    """
    for _, name, _ in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if name != "ledger":
            module = importlib.import_module(f"{__package__}.{name}")
            yield from (value for value in vars(module).values() if isinstance(value, Patch))


PATCHES = tuple(dict.fromkeys(_discover()))

_applied: set[str] = set()


def apply(backend: str, *, process: Process = "any", patches: tuple[Patch, ...] = PATCHES) -> None:
    due = [
        patch
        for patch in patches
        if backend in patch.backends
        and patch.name not in _applied
        and patch.process in ("any", process)
    ]
    # Every target is checked before any is touched.
    for patch, owner, name in [(patch, *find(patch)) for patch in due]:
        setattr(owner, name, patch.replace(getattr(owner, name)))
        _applied.add(patch.name)


def is_applied(patch: Patch) -> bool:
    return patch.name in _applied


def find(patch: Patch) -> tuple[Any, str]:
    module, _, path = patch.target.partition(":")
    holder, _, name = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"{module}:{holder}")
        target = getattr(owner, name)
        if patch.parameters is None:
            return owner, name
        found = tuple(inspect.signature(getattr(target, "fget", target)).parameters)
    except (ImportError, AttributeError):
        problem = "does not exist"
    else:
        if found == patch.parameters:
            return owner, name
        problem = f"takes {found} instead of {patch.parameters}"
    raise releases.misfit(f"patch '{patch.name}'", f"{patch.target} {problem}")
