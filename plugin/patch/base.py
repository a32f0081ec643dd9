"""What a patch declares about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# "other" is any platform that has the host's own kernels or its own: CUDA, or another plugin's.
ALL_BACKENDS = ("cpu", "ascend", "other")


@dataclass(frozen=True)
class Patch:
    name: str
    # "module:attribute", the class, function or method that the patch replaces.
    target: str
    # The names in the target's signature when the patch was written.
    parameters: tuple[str, ...]
    backends: tuple[str, ...]
    why: str
    remove_when: str
    # Receives the target, and returns what takes its place.
    replace: Callable[[Any], Any]
    # For a target that other processes should not pay to import.
    worker_only: bool = False
