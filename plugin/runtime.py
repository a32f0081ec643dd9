"""Volley's log, and the start of its workers and servers."""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
# The longest that loading goes without a line in the log.
PROGRESS_SECONDS = 10


# Each is told the kind of a process that starts. They import modules that would slow every other
# process's start-up.
start_hooks: list[Callable[[Any], None]] = []


def start(process: str) -> None:
    for hook in start_hooks:
        hook(process)


def start_worker() -> None:
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    start("worker")


# vLLM attaches its handler to the "vllm" logger alone.
logger = logging.getLogger("vllm.volley")


def with_progress(items: Collection[T], what: str) -> Iterator[T]:
    latest = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - latest >= PROGRESS_SECONDS:
            logger.info("%s: %d of %d layers.", what, done, len(items))
            latest = time.monotonic()
        yield item
