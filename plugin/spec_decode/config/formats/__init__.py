"""Checkpoint formats: a file for each."""

import pkgutil
from typing import Any

from .base import Format, head_kind
from .language_model import LanguageModel

__all__ = ["FORMATS", "Format", "LanguageModel", "find", "recognise"]

# Tried in order, so a format comes before any that it refines.
_LISTED = (
    "mlp:Mlp",
    "p_eagle:PEagle",
    "pard2:Pard2",
    "pard:Pard",
    "language_model:LanguageModel",
)
FORMATS: list[type[Format]] = [pkgutil.resolve_name(f"{__name__}.{name}") for name in _LISTED]


def find(hf_config: Any) -> Format | None:
    return next((kind(hf_config) for kind in FORMATS if kind.recognises(hf_config)), None)


def recognise(hf_config: Any) -> Format:
    """The format of a drafter's config. It raises if there is none, and names what it found."""
    if found := find(hf_config):
        return found
    names = ", ".join(hf_config.architectures or ["no architecture"])
    if head := head_kind(hf_config):
        raise ValueError(
            f"The drafter ({names}) is a draft head for {head.name}, which neither Volley nor "
            "vLLM serves. Choose another drafter."
        )
    raise ValueError(
        f"The drafter ({names}, model_type {hf_config.model_type!r}) has no format that Volley "
        f"knows. Choose a checkpoint of one of these kinds: {', '.join(it.name for it in FORMATS)}."
    )
