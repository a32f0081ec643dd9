"""Makes a process sleep while it waits for a worker, or a worker while it waits for a step."""

import functools

from .base import Patch

PATCH = Patch(
    name="sleeping_queues",
    target="vllm.distributed.device_communicators.shm_broadcast:SpinCondition.__init__",
    parameters=("self", "is_reader", "context", "notify_address", "busy_loop_s"),
    backends=("cpu",),
    why="Readers spin for a second after each message, on the cores that the model needs.",
    remove_when="A platform can set busy_loop_s.",
    replace=lambda init: functools.partialmethod(init, busy_loop_s=0),
)
