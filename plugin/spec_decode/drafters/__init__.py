"""One file for each checkpoint format, and one for its model where the host has none."""

from typing import Any

from .base import Drafter
from .mlp import Mlp
from .p_eagle import PEagle
from .pard import Pard
from .sequential import Sequential

__all__ = ["FORMATS", "Drafter", "Sequential", "recognise"]

# Tried in order. The last takes any checkpoint.
FORMATS: tuple[type[Drafter], ...] = (Mlp, PEagle, Pard, Sequential)


def recognise(hf_config: Any) -> Drafter:
    return next(kind for kind in FORMATS if kind.recognises(hf_config))(hf_config)
