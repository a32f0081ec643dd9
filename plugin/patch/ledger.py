"""Applies each patch once, after checking that vLLM is as the patches expect."""

import inspect
import pkgutil
from typing import Any

from ..host import SUPPORTED_VERSION
from . import triton_placeholder
from .base import Patch

PATCHES = (triton_placeholder.PATCH,)

_applied: set[str] = set()


def apply(backend: str, patches: tuple[Patch, ...] = PATCHES) -> None:
    due = [patch for patch in patches if backend in patch.backends and patch.name not in _applied]
    # Every target is checked before any is touched.
    for patch, target in [(patch, _checked_target(patch)) for patch in due]:
        patch.apply(target)
        _applied.add(patch.name)


def _checked_target(patch: Patch) -> Any:
    try:
        target = pkgutil.resolve_name(patch.target)
    except (ImportError, AttributeError):
        problem = "does not exist"
    else:
        found = tuple(inspect.signature(target).parameters)
        if found == patch.parameters:
            return target
        problem = f"takes {found} instead of {patch.parameters}"
    raise RuntimeError(
        f"Volley's patch '{patch.name}' does not fit this vLLM: {patch.target} {problem}. "
        f"Install an unmodified vLLM {SUPPORTED_VERSION}.x, or set VOLLEY_BACKEND=off."
    )
