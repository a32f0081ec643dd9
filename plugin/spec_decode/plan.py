"""Which lengths an engine drafts, and what its scheduler tells the proposer about a step."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from . import in_use
from .options import Options

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Plan(NamedTuple):
    """It travels to the workers as `volley_plan`, an attribute of the scheduler's output."""

    # Whether the drafter does not run at all.
    rests: bool = False
    # For each request that is behind: its id, and how many tokens the drafter must first read.
    unread: tuple[tuple[str, int], ...] = ()


def is_adaptive(config: VllmConfig) -> bool:
    spec = config.speculative_config
    return in_use(config) and Options.of(spec).adaptive


def lengths(config: VllmConfig) -> list[int]:
    """Each length has graphs of its own, so there are few where graphs are in use."""
    ceiling = config.num_speculative_tokens
    if not is_adaptive(config):
        return [ceiling]
    if config.compilation_config.cudagraph_mode:
        return sorted({0, (ceiling + 3) // 4, (ceiling + 1) // 2, ceiling})
    return list(range(ceiling + 1))
