"""What a speculative config comes to: a format, a drafter, and the options."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from . import formats, in_use
from .drafters.base import Drafter, Needs
from .drafters.lookup import Lookup
from .options import Options

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig


class DraftSpec(NamedTuple):
    # None where there is no checkpoint, and drafts come from the request's own text.
    format: formats.Format | None
    drafter: type[Drafter]
    options: Options

    @classmethod
    def of(cls, config: SpeculativeConfig) -> DraftSpec:
        options = Options.of(config)
        if config.method == "ngram":
            return cls(None, Lookup, options)
        found = formats.recognise(config.draft_model_config.hf_config)
        return cls(found, found.choose_drafter(options), options)

    @property
    def needs(self) -> Needs:
        return self.drafter.needs


def is_adaptive(config: VllmConfig) -> bool:
    return in_use(config) and Options.of(config.speculative_config).adaptive


def widths(config: VllmConfig) -> list[int]:
    """The values that a step's K may take. Each has graphs of its own, so graphs make them few."""
    ceiling = config.num_speculative_tokens
    if not is_adaptive(config):
        return [ceiling]
    if config.compilation_config.cudagraph_mode:
        return sorted({0, (ceiling + 1) // 2, ceiling} | ({(ceiling + 3) // 4} - {1}))
    return list(range(ceiling + 1))
