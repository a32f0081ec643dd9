"""What a server checks of an HTTP request as a whole: its key, and how much it asks for."""

from collections.abc import Mapping
from typing import Any

from .. import envs
from . import RequestRefused

# A GET only reads, except for this probe, which runs the model. A POST needs the key, except for
# these, which neither run it nor change the engine. So a route that vLLM adds later is closed.
GETS_THAT_RUN = {"/health_generate"}
POSTS_THAT_READ = {"/ping", "/tokenize", "/detokenize", "/is_scaling_elastic_ep"}


def needs_key(method: str | None, path: str) -> bool:
    """Beyond the routes that vLLM guards itself. A WebSocket has no method."""
    if method in ("GET", "HEAD"):
        return path in GETS_THAT_RUN
    return method != "OPTIONS" and path not in POSTS_THAT_READ


def check_num_answers(body: Any) -> None:
    """vLLM limits the prompts and `n` apart, and queues their product before it answers anyone."""
    lists = (getattr(body, name, None) for name in ("prompt", "prompt_embeds", "items", "messages"))
    num_prompts = max(sum(map(_num_prompts, lists)), 1)
    n = getattr(getattr(body, "sampling_params", body), "n", None) or 1
    if num_prompts * n > (limit := envs.VOLLEY_MAX_ANSWERS.read()) > 0:
        raise RequestRefused(
            f"The request asks for {num_prompts * n} answers ({num_prompts} prompts, n = {n}), "
            f"and the limit is {limit}. Split it, or raise {envs.VOLLEY_MAX_ANSWERS.name} on the "
            "server.",
            parameter="n",
        )


def _num_prompts(field: Any) -> int:
    """A list of token ids or of messages is one prompt."""
    is_batch = isinstance(field, list) and field and not isinstance(field[0], int | Mapping)
    return len(field) if is_batch else int(bool(field))
