"""What a patch declares about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# "other" is any platform that runs vLLM's kernels or brings its own: CUDA, or another plugin's.
ALL_BACKENDS = ("cpu", "ascend", "other")


@dataclass(frozen=True)
class Patch:
    name: str
    # "module:attribute", the class, function, method or value that the patch replaces.
    target: str
    # The names in the target's signature when the patch was written. None for a target with no
    # signature, such as a logger or a constant, which need only exist.
    parameters: tuple[str, ...] | None
    backends: tuple[str, ...]
    why: str
    remove_when: str
    # Receives the target, and returns what takes its place: itself, if it was changed in place.
    replace: Callable[[Any], Any]
    # For a target that other processes should not pay to import.
    worker_only: bool = False
