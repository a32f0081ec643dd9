"""Publishes the current K and the estimated gain beside the host's metrics."""

import functools
from typing import Any

from ..spec_decode import gauges, in_use
from .base import ALL_BACKENDS, Patch


def _with_gauges(init: Any) -> Any:
    """They are made with the host's, since each new engine replaces the last one's metrics."""

    @functools.wraps(init)
    def init_with_ours(self: Any, vllm_config: Any, engine_indexes: Any = None) -> None:
        init(self, vllm_config, engine_indexes)
        if not in_use(vllm_config):
            return
        settings = {"multiprocess_mode": "mostrecent", "labelnames": ["model_name", "engine"]}
        made = {
            name: self._gauge_cls(name=name, documentation=meaning, **settings)
            for name, meaning in gauges.MEANINGS.items()
        }
        record = self.record

        def record_ours_too(stats: Any, *args: Any, engine_idx: int = 0, **kwargs: Any) -> None:
            for name, value in gauges.detach(stats).items() if stats else ():
                made[name].labels(*self.per_engine_labelvalues[engine_idx]).set(value)
            record(stats, *args, engine_idx=engine_idx, **kwargs)

        self.record = record_ours_too

    return init_with_ours


PATCH = Patch(
    name="gauges",
    target="vllm.v1.metrics.loggers:PrometheusStatLogger.__init__",
    parameters=("self", "vllm_config", "engine_indexes"),
    backends=ALL_BACKENDS,
    why="A stat logger plugin would override --disable-log-stats, even with Volley off.",
    remove_when="A scheduler can declare metrics of its own.",
    replace=_with_gauges,
)
