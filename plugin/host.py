"""The vLLM releases that Volley runs on, and a logger that writes to vLLM's log."""

import logging
from importlib.metadata import version

SUPPORTED_VERSION = "0.35"


def check_version() -> None:
    found = version("vllm")
    if found.split(".")[:2] != SUPPORTED_VERSION.split("."):
        raise RuntimeError(
            f"Volley supports vLLM {SUPPORTED_VERSION}.x, but {found} is installed. Install "
            f"'vllm=={SUPPORTED_VERSION}.*', or set VOLLEY_BACKEND=off."
        )


# vLLM attaches its handler to the "vllm" logger alone.
logger = logging.getLogger("vllm.volley")
