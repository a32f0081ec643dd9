"""Checks an HTTP request's key and size, and refuses a route that the engine cannot serve."""

import functools
from typing import Any

from .base import OWN_PLATFORMS, Patch


def _guarding_every_route(call: Any) -> Any:
    from starlette.datastructures import Headers
    from starlette.responses import JSONResponse
    from vllm.entrypoints.serve.middleware.authenticate import get_route_path

    from ..guards.routes import needs_key

    @functools.wraps(call)
    def guarded(self: Any, scope: Any, receive: Any, send: Any) -> Any:
        is_request = scope["type"] in ("http", "websocket")
        is_guarded = is_request and needs_key(scope.get("method"), get_route_path(scope))
        if is_guarded and not self.verify_token(Headers(scope=scope)):
            return JSONResponse({"error": "Unauthorized"}, 401)(scope, receive, send)
        return call(self, scope, receive, send)

    return guarded


KEY = Patch(
    name="route_guards.key",
    target="vllm.entrypoints.serve.middleware.authenticate:AuthenticationMiddleware.__call__",
    parameters=("self", "scope", "receive", "send"),
    backends=OWN_PLATFORMS,
    why="--api-key guards four prefixes, and /invocations, /sleep and others lie outside them.",
    remove_when="It guards every route that runs the model or changes the engine.",
    replace=_guarding_every_route,
    process="server",
)


def _counting_answers(check_model: Any) -> Any:
    from ..guards.routes import check_num_answers

    @functools.wraps(check_model)
    async def check(self: Any, request: Any) -> Any:
        check_num_answers(request)
        return await check_model(self, request)

    return check


ANSWERS = Patch(
    name="route_guards.answers",
    target="vllm.entrypoints.serve.engine.serving:BaseServing._check_model",
    parameters=("self", "request"),
    backends=OWN_PLATFORMS,
    why="Only here does every route show its whole request, before it queues any part.",
    remove_when="vLLM limits prompts times n.",
    replace=_counting_answers,
    process="server",
)


def _only_if_elastic(scale: Any) -> Any:
    from ..guards import RequestRefused

    @functools.wraps(scale)
    async def scale_elastic_ep(self: Any, *args: Any, **kwargs: Any) -> None:
        if not self.vllm_config.parallel_config.enable_elastic_ep:
            raise RequestRefused(
                "This engine cannot be scaled, since it runs without --enable-elastic-ep. Restart "
                "it with another --data-parallel-size."
            )
        await scale(self, *args, **kwargs)

    return scale_elastic_ep


SCALING = Patch(
    name="route_guards.scaling",
    target="vllm.v1.engine.async_llm:AsyncLLM.scale_elastic_ep",
    parameters=("self", "new_data_parallel_size", "drain_timeout"),
    backends=OWN_PLATFORMS,
    why="It makes metrics for every new rank before it finds that the engine is not elastic.",
    remove_when="It checks that first.",
    replace=_only_if_elastic,
)
