"""Keeps one request from stalling or ending the engine for all. See docs/reference/limits.md."""

from vllm.exceptions import VLLMValidationError


class RequestRefused(VLLMValidationError, ValueError):
    """A 400 from the server, and a ValueError from an offline call."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        VLLMValidationError.__init__(self, message, parameter=parameter)
