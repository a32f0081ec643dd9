"""One file for each checkpoint format."""

from typing import Any

from .base import Drafter
from .pard import Pard
from .sequential import Sequential

# Tried in order. The last takes any checkpoint.
FORMATS: tuple[type[Drafter], ...] = (Pard, Sequential)


def recognise(hf_config: Any) -> Drafter:
    return next(filter(None, (kind.recognise(hf_config) for kind in FORMATS)))
