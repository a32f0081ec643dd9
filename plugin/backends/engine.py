"""What each of Volley's platforms sets in an engine that speculates."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .. import spec_decode
from ..runtime import logger
from ..spec_decode.traits import DeviceTraits

if TYPE_CHECKING:
    from vllm.config import VllmConfig

TRAITS = DeviceTraits(has_volley_engine=True)
# A step of fewer tokens has no room for the longest default K.
SMALL_STEP = 32
SCHEDULER = f"{spec_decode.__name__}.scheduling.scheduler.build"


def install_scheduler(config: VllmConfig) -> None:
    """Volley's scheduler extends any that the user or the model has chosen."""
    settings = config.scheduler_config
    if settings.scheduler_cls != SCHEDULER:
        config.speculative_config.volley_base_scheduler = settings.scheduler_cls
        settings.scheduler_cls = SCHEDULER


@contextlib.contextmanager
def showing_base_scheduler(config: VllmConfig) -> Iterator[None]:
    """For a drafter's config, which is checked anew and shares these settings with the target's."""
    settings = config.scheduler_config
    if is_ours := settings.scheduler_cls == SCHEDULER:
        settings.scheduler_cls = config.speculative_config.volley_base_scheduler
    try:
        yield
    finally:
        if is_ours:
            settings.scheduler_cls = SCHEDULER


def extend_host(config: VllmConfig, worker: str, hosts_worker: str) -> None:
    """On a platform that is someone else's: Volley's subclasses of its worker and scheduler."""
    parallel = config.parallel_config
    if parallel.worker_cls not in (hosts_worker, worker):
        raise ValueError(
            f"The volley method has a worker of its own, so it cannot use {parallel.worker_cls}. "
            "Drop what chose that one. In place of --worker-cls, use --worker-extension-cls."
        )
    parallel.worker_cls = worker
    install_scheduler(config)
    _keep_the_drafter_asleep(config)


def _keep_the_drafter_asleep(config: VllmConfig) -> None:
    """Sleep level 2 discards weights for a reload, which brings back only the target's."""
    target = config.model_config
    kept = target.sleep_preserve_parameter_names
    if target.enable_sleep_mode and not any(pattern.startswith("draft.") for pattern in kept):
        target.sleep_preserve_parameter_names = [*kept, "draft.*"]


def make_room_for_drafts(config: VllmConfig) -> None:
    """Checks the size of a step before vLLM does, whose refusal gives no value that would work."""
    settings, spec = config.scheduler_config, config.speculative_config
    size = settings.max_num_batched_tokens
    if size < SMALL_STEP:
        spec.num_speculative_tokens = getattr(
            spec, "volley_shorter_default", spec.num_speculative_tokens
        )
    num_drafts = spec.num_speculative_tokens
    # The scheduler sets these aside for the drafter, in each request's share of a step.
    drafter_tokens = spec.max_num_new_slots_for_drafting
    lookahead = config.num_lookahead_tokens
    if size < (least := 1 + max(lookahead, num_drafts + drafter_tokens)):
        problem = (
            f"A step of {size} tokens has no room to make and verify {num_drafts} drafts. Set "
            f"--max-num-batched-tokens to {least} or more, or lower num_speculative_tokens."
        )
        if size <= lookahead:
            raise ValueError(problem)
        logger.warning(problem)
    # Without chunked prefill, a prompt that does not fit in one step waits for ever, and so does a
    # preempted request. vLLM sizes the step for the longest one, but not for the drafter's tokens.
    needed = config.model_config.max_model_len + drafter_tokens
    if not settings.enable_chunked_prefill and size < needed:
        logger.info("Raising max_num_batched_tokens to %d, for a whole prompt and drafts.", needed)
        settings.max_num_batched_tokens = needed


def validate_request(params: Any) -> None:
    """Volley's own switch. vLLM's inner limits are in `guards.requests`."""
    # Imported late: `options` needs vLLM's platform, whose own import brings in this file.
    from ..spec_decode.config.options import check_switch

    check_switch(params)
