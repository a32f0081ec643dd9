"""Applies each patch once, after checking that vLLM is as the patches expect."""

import inspect
import pkgutil
from typing import Any

from ..runtime import SUPPORTED_VERSION
from . import (
    beam_allowlists,
    draft_block_size,
    gauges,
    graph_lengths,
    kv_block_copies,
    ngram_without_triton,
    no_mapped_memory,
    npu_for_cuda,
    older_spellings,
    p_eagle_as_model,
    sleeping_queues,
    state_copies,
    triton_placeholder,
    whole_sequences,
)
from .base import Patch

PATCHES = (
    triton_placeholder.PATCH,
    older_spellings.PATCH,
    p_eagle_as_model.PATCH,
    beam_allowlists.PATCH,
    gauges.PATCH,
    graph_lengths.PATCH,
    sleeping_queues.PATCH,
    whole_sequences.PATCH,
    draft_block_size.PATCH,
    kv_block_copies.PATCH,
    state_copies.BEFORE_STEP,
    state_copies.AFTER_STEP,
    ngram_without_triton.PATCH,
    npu_for_cuda.PATCH,
    no_mapped_memory.PATCH,
)

_applied: set[str] = set()


def apply(backend: str, *, worker: bool = False, patches: tuple[Patch, ...] = PATCHES) -> None:
    due = [
        patch
        for patch in patches
        if backend in patch.backends
        and patch.name not in _applied
        and (worker or not patch.worker_only)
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
        found = tuple(inspect.signature(getattr(target, "fget", target)).parameters)
    except (ImportError, AttributeError):
        problem = "does not exist"
    else:
        if found == patch.parameters:
            return owner, name
        problem = f"takes {found} instead of {patch.parameters}"
    raise RuntimeError(
        f"Volley's patch '{patch.name}' does not fit this vLLM: {patch.target} {problem}. "
        f"Install an unmodified vLLM {SUPPORTED_VERSION}.x, or set VOLLEY_BACKEND=off."
    )
