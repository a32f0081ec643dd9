"""What a patch declares about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Patch:
    name: str
    # "module:attribute", the class or function that the patch changes.
    target: str
    # The names in the target's signature when the patch was written.
    parameters: tuple[str, ...]
    backends: tuple[str, ...]
    why: str
    remove_when: str
    # Receives the target.
    apply: Callable[[Any], None]
