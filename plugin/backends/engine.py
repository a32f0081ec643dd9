"""What each of Volley's platforms sets in an engine that speculates."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from .. import spec_decode
from ..spec_decode.traits import DeviceTraits

if TYPE_CHECKING:
    from vllm.config import VllmConfig

TRAITS = DeviceTraits(has_volley_engine=True)
SCHEDULERS = f"{spec_decode.__name__}.scheduler"

# The host warns of any scheduler but its own, in case the user chose it by mistake.
logging.getLogger("vllm.config.scheduler").addFilter(
    lambda record: SCHEDULERS not in record.getMessage()
)


def install_scheduler(config: VllmConfig) -> None:
    settings = config.scheduler_config
    if settings.scheduler_cls is not None and SCHEDULERS not in str(settings.scheduler_cls):
        raise ValueError(
            "Volley speculates with a scheduler of its own, so it cannot use "
            f"{settings.scheduler_cls}. Drop --scheduler-cls or --speculative-config."
        )
    settings.scheduler_cls = f"{SCHEDULERS}.{'Async' if settings.async_scheduling else ''}Scheduler"


def validate_request(params: Any) -> None:
    from ..spec_decode.options import check_switch  # It imports the platform that is calling.

    check_switch(params)
