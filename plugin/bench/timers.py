"""A worker extension that times the parts of a step."""

import time
from collections.abc import Callable
from typing import Any

import torch


class Timers:
    model_runner: Any
    device: torch.device

    def start_timers(self) -> None:
        """The timers wait for the device, so they must be off while throughput is measured."""
        self.timed = dict.fromkeys(("target", "draft"), 0.0)
        runner, speculator = self.model_runner, self.model_runner.speculator
        runner.execute_model = self._timed("target", runner.execute_model)
        speculator.propose = self._timed("draft", speculator.propose)

    def stop_timers(self) -> dict[str, float]:
        del self.model_runner.execute_model, self.model_runner.speculator.propose
        return self.timed

    def _timed(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def now() -> float:
            if self.device.type != "cpu":
                torch.accelerator.synchronize()
            return time.perf_counter()

        def timed(*args: Any, **kwargs: Any) -> Any:
            started, result = now(), method(*args, **kwargs)
            self.timed[name] += now() - started
            return result

        return timed
