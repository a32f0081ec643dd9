"""Makes a process sleep while it waits for a worker, or a worker while it waits for a step."""

import time
from typing import Any

from .base import Patch


def _without_spinning(wait: Any) -> Any:
    def sleep(self: Any, timeout_ms: int | None = None) -> None:
        self.busy_loop_s = 0
        # The writer skips a wake-up that closely follows another, since it expects us to spin. So
        # for a second after each message, poll: each wait is as long as the quiet so far.
        quiet_ms = round(1000 * (time.monotonic() - self.last_read))
        if quiet_ms < 1000 and (timeout_ms is None or quiet_ms < timeout_ms):
            timeout_ms = max(1, quiet_ms)
        wait(self, timeout_ms)

    return sleep


PATCH = Patch(
    name="sleeping_queues",
    target="vllm.distributed.device_communicators.shm_broadcast:SpinCondition.wait",
    parameters=("self", "timeout_ms"),
    backends=("cpu",),
    why="Readers spin for a second after each message, on the cores that the model needs.",
    remove_when="A platform can turn the spinning off.",
    replace=_without_spinning,
)
