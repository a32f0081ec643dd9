"""What a speculative config comes to: a format, a drafter, and the options."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from . import formats, heads, in_use, traits
from .drafters.base import Drafter, Needs
from .drafters.lookup import Lookup
from .drafters.suffix import Suffix
from .options import Options

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig

COPYING: dict[str, tuple[str, type[Drafter]]] = {
    "ngram": ("n-gram", Lookup),
    "suffix": ("suffix", Suffix),
}


class DraftSpec(NamedTuple):
    name: str
    needs: Needs
    options: Options
    # None where one of vLLM's speculators drafts.
    drafter: type[Drafter] | None = None
    # None then too, and where drafts are copied from text.
    format: formats.Format | None = None

    @classmethod
    def of(cls, config: SpeculativeConfig) -> DraftSpec:
        options = Options.of(config)
        if heads.is_adopted(config):
            in_one_pass = config.speculator_config.parallel_drafting
            whole = in_one_pass or config.use_multi_module_mtp()
            needs = Needs(target_features=True, parallel=in_one_pass, always_drafts_all=whole)
            return cls(heads.NAMES[config.method], needs, options)
        if config.method in COPYING:
            name, drafter = COPYING[config.method]
            return cls(name, drafter.needs, options, drafter)
        found = formats.recognise(config.draft_model_config.hf_config)
        drafter = found.choose_drafter(options)
        return cls(found.name, drafter.needs, options, drafter, found)

    @property
    def may_trim(self) -> bool:
        # Under the other rules, drafts decide the text.
        is_free = self.options.adaptive and self.options.acceptance == "exact"
        return self.needs.can_trim and is_free and traits.of_platform().is_synchronous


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


def trims(config: VllmConfig) -> bool:
    """Whether the drafter decides each draft's length, within the planner's K."""
    settings = config.speculative_config
    return (
        in_use(config)
        and DraftSpec.of(settings).may_trim
        and not config.scheduler_config.async_scheduling
        # The shards of a split drafter could disagree on when to stop.
        and settings.draft_parallel_config.tensor_parallel_size == 1
    )
