"""The vLLM releases that Volley runs on, its log, and the start of its workers."""

import logging
from collections.abc import Callable
from importlib.metadata import version

SUPPORTED_VERSION = "0.35"


# Run when a worker starts. They import modules that would slow every other process's start-up.
worker_hooks: list[Callable[[], None]] = []


def start_worker() -> None:
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    for hook in worker_hooks:
        hook()


def is_supported(found: str) -> bool:
    return found.split(".")[:2] == SUPPORTED_VERSION.split(".")


def check_version() -> None:
    if not is_supported(found := version("vllm")):
        raise RuntimeError(
            f"Volley supports vLLM {SUPPORTED_VERSION}.x, but {found} is installed. Install "
            f"'vllm=={SUPPORTED_VERSION}.*', or set VOLLEY_BACKEND=off."
        )


# vLLM attaches its handler to the "vllm" logger alone.
logger = logging.getLogger("vllm.volley")
