"""Volley's log, and the start of its workers and servers."""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

T = TypeVar("T")
# The longest that loading goes without a line in the log.
PROGRESS_SECONDS = 10


# Run when a worker, or an API server, starts. They import modules that would slow every other
# process's start-up.
worker_hooks: list[Callable[[], None]] = []
server_hooks: list[Callable[[], None]] = []


def start_worker() -> None:
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    for hook in worker_hooks:
        hook()


# vLLM attaches its handler to the "vllm" logger alone.
logger = logging.getLogger("vllm.volley")


def with_progress(items: Collection[T], what: str) -> Iterator[T]:
    latest = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - latest >= PROGRESS_SECONDS:
            logger.info("%s: %d of %d layers.", what, done, len(items))
            latest = time.monotonic()
        yield item
