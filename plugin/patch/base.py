"""What a patch declares about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

OWN_PLATFORMS = ("cpu", "ascend", "cuda")
# "other" is another plugin's platform, or one of vLLM's that Volley does not serve.
ALL_BACKENDS = (*OWN_PLATFORMS, "vllm-ascend", "other")
# "chat" is whatever takes OpenAI's requests: a server, or `vllm run-batch`.
Process = Literal["any", "worker", "server", "chat"]


@dataclass(frozen=True)
class Patch:
    name: str
    # "module:attribute", the class, function, method or value that the patch replaces.
    target: str
    # The names in the target's signature when the patch was written. None for a target with no
    # signature, such as a logger or a constant, which need only exist.
    parameters: tuple[str, ...] | None
    backends: tuple[str, ...]
    why: str
    remove_when: str
    # Receives the target, and returns what takes its place: itself, if it was changed in place.
    replace: Callable[[Any], Any]
    # Where it is applied. Name one kind of process if the others should not pay to import it.
    process: Process = "any"
