"""Ends a request whose grammar is too slow to follow, or cannot be met, and says why.

The scheduler follows every grammar itself between two steps, so all requests wait for the slowest.
An ambiguous one gets slower with each token.
"""

import time
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from .. import envs
from ..spec_decode.config import ranks

# In seconds of processor time, for each second of VOLLEY_MAX_GRAMMAR_SECONDS: what a grammar may
# take for a token on average, and how far a run of slow tokens may exceed that.
FOR_A_TOKEN, IN_RESERVE = 0.0025, 0.1
CANNOT_BE_MET = (
    "The grammar allows none of the tokens that the request's other settings leave. Loosen "
    "allowed_token_ids, logit_bias or bad_words, or correct the grammar."
)


def time_limit(config: VllmConfig) -> int:
    """In seconds. 0 is none."""
    if ranks.each_has_a_scheduler(config.parallel_config):
        return 0
    return envs.VOLLEY_MAX_GRAMMAR_SECONDS.read()


class MeteredGrammar(StructuredOutputGrammar):
    """Once over its budget it does no more work and accepts nothing, so vLLM ends its request."""

    def __init__(self, grammar: StructuredOutputGrammar, seconds: int) -> None:
        self.grammar, self.seconds = grammar, seconds
        self.credit = IN_RESERVE * seconds

    @property
    def is_over_budget(self) -> bool:
        return self.credit < 0

    def why_it_failed(self) -> str:
        if not self.is_over_budget:
            return CANNOT_BE_MET
        return (
            f"The grammar takes more than {1000 * FOR_A_TOKEN * self.seconds:.0f} ms a token to "
            "follow. Remove its ambiguous rules, or raise "
            f"{envs.VOLLEY_MAX_GRAMMAR_SECONDS.name} on the server."
        )

    def _timed(self, method: Callable[..., Any], *args: Any, earns: float = 0) -> Any:
        if self.is_over_budget:
            return None
        started, result = time.thread_time(), method(*args)
        if self.seconds:
            self.credit += earns * self.seconds - (time.thread_time() - started)
            self.credit = min(self.credit, IN_RESERVE * self.seconds)
        return result

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        if self.is_over_budget:
            bitmask[batch_index].fill_(-1)  # The row may hold another request's mask.
        self._timed(self.grammar.fill_bitmask, bitmask, batch_index, earns=FOR_A_TOKEN)

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        return bool(self._timed(self.grammar.accept_tokens, request_id, tokens))

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return self._timed(self.grammar.validate_tokens, tokens) or []

    def rollback(self, num_tokens: int) -> None:
        self._timed(self.grammar.rollback, num_tokens)

    def is_terminated(self) -> bool:
        return self.grammar.is_terminated()

    def reset(self) -> None:
        self.grammar.reset()
