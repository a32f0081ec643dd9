"""Publishes Volley's metrics beside vLLM's."""

import functools
import itertools
from typing import Any

from ..spec_decode import transport
from ..spec_decode.config.spec import in_use
from .base import ALL_BACKENDS, Patch


def _with_gauges(init: Any) -> Any:
    """They are made with vLLM's, since each new engine replaces the last one's metrics."""

    @functools.wraps(init)
    def init_with_ours(self: Any, vllm_config: Any, engine_indexes: Any = None) -> None:
        init(self, vllm_config, engine_indexes)
        if not in_use(vllm_config):
            return
        labels = ["model_name", "engine"]
        gauges = {
            name: self._gauge_cls(
                name=name, documentation=meaning, labelnames=labels, multiprocess_mode="mostrecent"
            )
            for name, meaning in transport.GAUGES.items()
        }
        counters = {
            name: self._counter_cls(name=name, documentation=meaning, labelnames=[*labels, label])
            for name, (meaning, label, _) in transport.COUNTERS.items()
        }
        for engine, name in itertools.product(self.per_engine_labelvalues.values(), counters):
            for value in transport.COUNTERS[name].values:
                counters[name].labels(*engine, value)  # So that each starts at 0.
        record = self.record

        def record_ours_too(stats: Any, *args: Any, engine_idx: int = 0, **kwargs: Any) -> None:
            values, counts = transport.detach_metrics(stats) if stats else ({}, {})
            engine = self.per_engine_labelvalues[engine_idx]
            for name, value in values.items():
                gauges[name].labels(*engine).set(value)
            for (name, label), count in counts.items():
                counters[name].labels(*engine, label).inc(count)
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
