"""What a speculative config comes to. It is worked out once, and travels with vLLM's config."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from .. import traits
from ..values import Needs
from . import ranks
from .formats import Format
from .kinds import Kind
from .options import Options, refuse_unsupported
from .own_tokens import suits_own_tokens

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig


class DraftSpec(NamedTuple):
    # As the log and `volley doctor` show it.
    name: str
    # See `kinds`.
    drafter: str
    needs: Needs
    options: Options
    # Whether the host may read each of the drafter's passes, and decide what follows it.
    reads_passes: bool
    # None where drafts are copied from text, or one of vLLM's speculators loads the checkpoint.
    format: Format | None

    @property
    def has_weights(self) -> bool:
        return self.needs.kv_cache or self.needs.target_features

    @property
    def takes_sources(self) -> bool:
        """Under the other rules, a model's draft is more than a token, or decides the text."""
        return self.options.acceptance == "exact" or not self.has_weights

    @property
    def trims(self) -> bool:
        """Whether the drafter decides each draft's length, within the planner's K."""
        return self.reads_passes and self.options.adaptive

    @property
    def has_own_positions(self) -> bool:
        """Whether the drafter reads the text in its own tokens, which are not the target's."""
        if not (self.reads_passes and self.format and self.format.token_map):
            return False
        return suits_own_tokens(self.format.config)


def make(
    config: SpeculativeConfig, name: str, source: Kind | Format, given: dict[str, Any] | None
) -> DraftSpec:
    """Makes the config Volley's. given: the user's `speculator_options`."""
    options = Options.parse(config, given or {})
    refuse_unsupported(config)
    if isinstance(source, Format):
        checkpoint, kind = source, source.choose_kind(options)
    else:
        checkpoint, kind = None, source
    reads_passes = (
        kind.needs.can_trim
        # Under the other rules, what is drafted decides the text.
        and options.acceptance == "exact"
        and traits.of_platform().is_synchronous
        # The shards of a drafter could disagree on when to stop.
        and not (checkpoint and ranks.is_sharded(config))
        # A pipeline's scheduler takes a draft's length before it is made.
        and config.target_parallel_config.pipeline_parallel_size == 1
    )
    config.volley_spec = DraftSpec(name, *kind, options, reads_passes, checkpoint)
    return config.volley_spec


def find(config: SpeculativeConfig | None) -> DraftSpec | None:
    """None unless Volley serves this config."""
    return getattr(config, "volley_spec", None)


def of(config: SpeculativeConfig) -> DraftSpec:
    return config.volley_spec


def in_use(config: VllmConfig) -> bool:
    """Whether the engine runs the volley method, under any name."""
    return find(config.speculative_config) is not None


def is_adaptive(config: VllmConfig) -> bool:
    return in_use(config) and of(config.speculative_config).options.adaptive


def k_values(config: VllmConfig) -> list[int]:
    """The values that a step's K may take. Each has graphs of its own, so graphs make them few."""
    ceiling = config.num_speculative_tokens
    if not is_adaptive(config):
        return [ceiling]
    if config.compilation_config.cudagraph_mode:
        return sorted({0, (ceiling + 1) // 2, ceiling} | ({(ceiling + 3) // 4} - {1}))
    return list(range(ceiling + 1))
