"""Publishes the current K and the estimated gain beside the host's metrics."""

import functools
from typing import Any

from ..spec_decode import gauges
from .base import ALL_BACKENDS, Patch


def _with_gauges(record: Any) -> Any:
    @functools.wraps(record)
    def record_ours_too(
        self: Any,
        scheduler_stats: Any,
        iteration_stats: Any,
        mm_cache_stats: Any = None,
        engine_idx: int = 0,
    ) -> None:
        made = vars(self).setdefault("volley_gauges", {})
        for name, value in gauges.detach(scheduler_stats).items() if scheduler_stats else ():
            if name not in made:
                made[name] = self._gauge_cls(
                    name=name,
                    documentation=gauges.MEANINGS[name],
                    multiprocess_mode="mostrecent",
                    labelnames=["model_name", "engine"],
                )
            made[name].labels(*self.per_engine_labelvalues[engine_idx]).set(value)
        record(self, scheduler_stats, iteration_stats, mm_cache_stats, engine_idx)

    return record_ours_too


PATCH = Patch(
    name="gauges",
    target="vllm.v1.metrics.loggers:PrometheusStatLogger.record",
    parameters=("self", "scheduler_stats", "iteration_stats", "mm_cache_stats", "engine_idx"),
    backends=ALL_BACKENDS,
    why="A stat logger plugin would override --disable-log-stats, even with Volley off.",
    remove_when="A scheduler can declare metrics of its own.",
    replace=_with_gauges,
)
