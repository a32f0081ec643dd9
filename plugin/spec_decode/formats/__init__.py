"""One file for each checkpoint format, and one for its model where the host has none."""

from typing import Any

from .base import Format
from .language_model import LanguageModel
from .mlp import Mlp
from .p_eagle import PEagle
from .pard import Pard

__all__ = ["FORMATS", "Format", "LanguageModel", "recognise"]

# Tried in order. The last takes any checkpoint.
FORMATS: tuple[type[Format], ...] = (Mlp, PEagle, Pard, LanguageModel)


def recognise(hf_config: Any) -> Format:
    return next(kind for kind in FORMATS if kind.recognises(hf_config))(hf_config)
