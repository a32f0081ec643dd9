"""Tries a grammar before it is queued, meters it while it runs, and reports why one failed."""

import asyncio
import functools
from typing import Any

from .base import OWN_PLATFORMS, Patch


def trial_of(processor: Any, params: Any) -> Any:
    """`request_limits` waits for it too, which is all that an offline engine needs."""
    if not getattr(params, "structured_outputs", None):
        return None
    from ..guards.grammar_trials import GrammarTrials

    if not hasattr(processor, "volley_grammar_trials"):
        processor.volley_grammar_trials = GrammarTrials(processor.vllm_config)
    return processor.volley_grammar_trials.start(params)


def _after_the_trial(add_request: Any) -> Any:
    @functools.wraps(add_request)
    async def add(
        self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if trial := trial_of(self.input_processor, params):
            # Other requests may be waiting for the same trial, so a client must not cancel it.
            await asyncio.shield(asyncio.wrap_future(trial))
        return await add_request(self, request_id, prompt, params, *args, **kwargs)

    return add


TRIAL = Patch(
    name="grammar_limits.trial",
    target="vllm.v1.engine.async_llm:AsyncLLM.add_request",
    parameters=None,  # All but the first three are passed on as they come.
    backends=OWN_PLATFORMS,
    why="vLLM checks a request on the server's event loop, which must not wait for a grammar.",
    remove_when="vLLM limits the time to compile any grammar, and stops one that overruns.",
    replace=_after_the_trial,
)


def _metered(manager: Any) -> Any:
    from ..guards.grammar_meter import MeteredGrammar, time_limit

    init, accept = manager.__init__, manager.accept_tokens

    @functools.wraps(init)
    def init_with_meters(self: Any, vllm_config: Any) -> None:
        init(self, vllm_config)
        seconds = time_limit(vllm_config)
        create = self._create_grammar
        self._create_grammar = lambda *args: MeteredGrammar(create(*args), seconds)
        self.volley_failures = {}

    @functools.wraps(accept)
    def accept_tokens(self: Any, request: Any, new_token_ids: list[int]) -> bool:
        if not (is_accepted := accept(self, request, new_token_ids)):
            grammar = request.structured_output_request.grammar
            self.volley_failures[request.request_id] = grammar.why_it_failed()
        return is_accepted

    manager.__init__, manager.accept_tokens = init_with_meters, accept_tokens
    return manager


METER = Patch(
    name="grammar_limits.meter",
    target="vllm.v1.structured_output:StructuredOutputManager",
    parameters=("vllm_config",),
    backends=OWN_PLATFORMS,
    why="vLLM follows a grammar for however long it takes, while every other request waits.",
    remove_when="vLLM limits that time.",
    replace=_metered,
)


def _with_reasons(update_from_output: Any) -> Any:
    from vllm.outputs import RequestError

    @functools.wraps(update_from_output)
    def update(self: Any, scheduler_output: Any, model_runner_output: Any) -> Any:
        outputs = update_from_output(self, scheduler_output, model_runner_output)
        if failures := self.structured_output_manager.volley_failures:
            for output in (it for client in outputs.values() for it in client.outputs):
                if reason := failures.get(output.request_id):
                    # A server raises the error. An offline caller sees only the stop reason.
                    output.error, output.stop_reason = (
                        RequestError("validation_error", reason),
                        reason,
                    )
                    output.new_token_ids = []
            failures.clear()
        return outputs

    return update


REASONS = Patch(
    name="grammar_limits.reasons",
    target="vllm.v1.core.sched.scheduler:Scheduler.update_from_output",
    parameters=("self", "scheduler_output", "model_runner_output"),
    backends=OWN_PLATFORMS,
    why="A request that its grammar ends gets a bare 500, though the fault is the request's.",
    remove_when="vLLM gives that request an error of its own.",
    replace=_with_reasons,
)
