"""Lets a beam search with `allowed_token_ids` run beside the volley method."""

import copy
import functools
from typing import Any

from ..spec_decode.config import spec
from .base import ALL_BACKENDS, Patch


def _without_the_refusal(configure: Any) -> Any:
    @functools.wraps(configure)
    def configure_logprobs(self: Any, sampling_params: Any, config: Any) -> None:
        if spec.in_use(config):
            config = copy.copy(config)
            config.speculative_config = None
        configure(self, sampling_params, config)

    return configure_logprobs


PATCH = Patch(
    name="beam_allowlists",
    target="vllm.sampling_params:BeamSearchParams.configure_logprobs",
    parameters=("self", "sampling_params", "config"),
    backends=ALL_BACKENDS,
    why="It refuses them under any speculation, though verification does score the tokens named.",
    remove_when="The refusal goes.",
    replace=_without_the_refusal,
)
