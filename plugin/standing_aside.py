"""What Volley does beside a vLLM that it is not tested on: it says so, and refuses its method."""

import contextlib
import functools

from .runtime import logger

reason = ""


@functools.cache
def announce(problem: str) -> None:
    global reason
    reason = problem
    logger.warning("Volley is off, and vLLM runs without it. %s", problem)


def refuse_the_method() -> None:
    """vLLM looks a method's class up only for an engine that names it: see `__getattr__`."""
    with contextlib.suppress(Exception):  # If the hook has changed, vLLM calls the method unknown.
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

        register_speculative_method("volley", f"{__name__}.Refused")


def __getattr__(name: str) -> None:
    raise ValueError(reason) if name == "Refused" else AttributeError(name)
