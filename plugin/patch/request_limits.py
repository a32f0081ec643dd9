"""Checks each request against the worker's and the scheduler's limits before it is queued."""

import functools
from typing import Any

from .base import OWN_PLATFORMS, Patch
from .grammar_limits import trial_of


def _with_limits(process_inputs: Any) -> Any:
    @functools.wraps(process_inputs)
    def checked(
        self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        from ..guards import RequestRefused, requests

        if trial := trial_of(self, params):
            trial.result()
        request = process_inputs(self, request_id, prompt, params, *args, **kwargs)
        try:
            requests.check(request, self.vllm_config)
        except RequestRefused:
            # vLLM has recorded its images and audio as sent, and would not send them again.
            if items := request.mm_features:
                hashes = [item.mm_hash or item.identifier for item in items]
                self.renderer.queue_mm_cache_invalidations(hashes)
            raise
        return request

    return checked


PATCH = Patch(
    name="request_limits",
    target="vllm.v1.engine.input_processor:InputProcessor.process_inputs",
    parameters=(
        "self",
        "request_id",
        "prompt",
        "params",
        "supported_tasks",
        "arrival_time",
        "lora_request",
        "tokenization_kwargs",
        "trace_headers",
        "priority",
        "data_parallel_rank",
        "resumable",
        "session_id",
        "kv_hints",
    ),
    backends=OWN_PLATFORMS,  # Another platform may have a worker with other limits.
    why="The platform's `validate_request` sees neither the engine's config nor the finished "
    "request, which has the model's stop tokens, the tokens of bad words, and the priority.",
    remove_when="vLLM checks these limits when it takes a request.",
    replace=_with_limits,
)
