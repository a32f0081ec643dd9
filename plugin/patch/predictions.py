"""Carries OpenAI's `prediction` to the scheduler, and gives its counts in the reply."""

import functools
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

from .base import OWN_PLATFORMS, Patch

BACKENDS = *OWN_PLATFORMS, "vllm-ascend"
CHAT = "vllm.entrypoints.openai.chat_completion"
WHY, REMOVE_WHEN = "vLLM accepts a prediction, and ignores it.", "vLLM passes one to the engine."


def _is_used(config: Any) -> bool:
    from ..spec_decode.config import spec

    return spec.in_use(config) and spec.of(config.speculative_config).takes_sources


def _tokenized(process_inputs: Any) -> Any:
    @functools.wraps(process_inputs)
    def process(self: Any, *args: Any, **kwargs: Any) -> Any:
        request = process_inputs(self, *args, **kwargs)
        if getattr(request.sampling_params, "extra_args", None):
            _tokenize(self, request)
        return request

    return process


def _tokenize(processor: Any, request: Any) -> None:
    from vllm.logger import init_logger

    from ..guards import RequestRefused
    from ..runtime import logger
    from ..spec_decode.scheduling.sources import prediction

    params = request.sampling_params
    extra = dict(params.extra_args)  # The caller's may serve other requests.
    if (given := extra.pop(prediction.TOKENS, extra.get(prediction.GIVEN))) is None:
        return
    params.extra_args = extra
    if not _is_used(processor.vllm_config):
        init_logger(logger.name).warning_once(
            "A request's prediction is not used. That takes the volley method, with exact "
            """acceptance: --speculative-config '{"method": "volley"}'."""
        )
        return
    try:
        extra[prediction.TOKENS] = prediction.tokenize(given, processor.renderer.tokenizer)
    except ValueError as error:
        # vLLM has recorded its images and audio as sent, and would not send them again.
        if hashes := [it.mm_hash or it.identifier for it in request.mm_features or ()]:
            processor.renderer.queue_mm_cache_invalidations(hashes)
        raise RequestRefused(str(error), parameter="prediction") from None


TOKENS = Patch(
    name="predictions.tokens",
    target="vllm.v1.engine.input_processor:InputProcessor.process_inputs",
    parameters=None,  # They are passed on as they come.
    backends=BACKENDS,
    why="The platform's `validate_request` has no tokenizer.",
    remove_when=REMOVE_WHEN,
    replace=_tokenized,
)


def _with_prediction(to_sampling_params: Any) -> Any:
    from ..spec_decode.scheduling.sources import prediction

    @functools.wraps(to_sampling_params)
    def convert(self: Any, *args: Any, **kwargs: Any) -> Any:
        params = to_sampling_params(self, *args, **kwargs)
        if (given := getattr(self, "prediction", None)) is not None:
            params.extra_args = (params.extra_args or {}) | {prediction.TOKENS: given}
        return params

    return convert


class _Counts:
    """Watches one HTTP request's answers on their way to the reply."""

    def __init__(self, serving: Any, request: Any) -> None:
        from ..spec_decode.scheduling.sources import prediction

        self.given = getattr(request, "prediction", None)
        self.is_wanted = self.given is not None and _is_used(serving.engine_client.vllm_config)
        # Not before the first answer, since the engine is the one to refuse a bad prediction.
        self.tokens = functools.cache(
            lambda: prediction.tokenize(self.given, serving.renderer.tokenizer)
        )
        self.answers: dict[Any, Any] = defaultdict(lambda: prediction.Appearances(self.tokens()))

    async def watch(self, results: AsyncIterator[Any]) -> AsyncIterator[Any]:
        try:
            async for result in results:
                for output in result.outputs:
                    self.answers[result.request_id, output.index].add(output.token_ids)
                yield result
        finally:  # That is what aborts the request of a client that has gone.
            await results.aclose()  # type: ignore[attr-defined]

    def add_to(self, reply: Any) -> Any:
        from vllm.entrypoints.openai.chat_completion.serving import CompletionTokenUsageInfo

        if (usage := getattr(reply, "usage", None)) and self.answers:
            details = usage.completion_tokens_details or CompletionTokenUsageInfo()
            accepted = sum(it.count() for it in self.answers.values())
            usage.completion_tokens_details = CompletionTokenUsageInfo(
                **details.model_dump(exclude_unset=True),
                accepted_prediction_tokens=accepted,
                rejected_prediction_tokens=len(self.answers) * len(self.tokens()) - accepted,
            )
        return reply


def _counting(make_reply: Any) -> Any:
    """A batch has a list of generators in place of one."""

    @functools.wraps(make_reply)
    async def reply(self: Any, request: Any, results: Any, *args: Any, **kwargs: Any) -> Any:
        if (counts := _Counts(self, request)).is_wanted:
            is_batch = isinstance(results, list)
            results = list(map(counts.watch, results)) if is_batch else counts.watch(results)
        return counts.add_to(await make_reply(self, request, results, *args, **kwargs))

    return reply


def _counting_in_a_stream(make_chunks: Any) -> Any:
    async def counted(chunks: Any, counts: _Counts) -> AsyncIterator[Any]:
        try:
            async for chunk in chunks:  # The last has the usage, and no choices.
                yield chunk if getattr(chunk, "choices", None) else counts.add_to(chunk)
        finally:
            await chunks.aclose()

    @functools.wraps(make_chunks)
    def stream(self: Any, request: Any, results: Any, *args: Any, **kwargs: Any) -> Any:
        if not (counts := _Counts(self, request)).is_wanted:
            return make_chunks(self, request, results, *args, **kwargs)
        return counted(make_chunks(self, request, counts.watch(results), *args, **kwargs), counts)

    return stream


def _of_chat(name: str, target: str, replace: Any) -> Patch:
    settings = None, BACKENDS, WHY, REMOVE_WHEN, replace
    return Patch(f"predictions.{name}", f"{CHAT}.{target}", *settings, process="chat")


REQUEST = _of_chat("request", "protocol:ChatCompletionRequest.to_sampling_params", _with_prediction)
REPLY = _of_chat("reply", "serving:OpenAIServingChat.chat_completion_full_generator", _counting)
BATCH = _of_chat(
    "batch", "batch_serving:OpenAIServingChatBatch.chat_completion_full_generator_batch", _counting
)
STREAM = _of_chat(
    "stream",
    "serving:OpenAIServingChat.chat_completion_stream_generator_raw",
    _counting_in_a_stream,
)
