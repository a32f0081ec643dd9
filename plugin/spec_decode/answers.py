"""Collects finished answers in the scheduler, for the suffix drafter in the workers."""

import functools
import hashlib
from collections.abc import Mapping

from vllm.v1.request import Request

from .drafters.suffix import KEY_LENGTHS
from .planning.values import DraftPlan


def _scope(request: Request) -> int:
    """Requests share answers where they would share cached prefixes."""
    return _digest(request.cache_salt, request.lora_request and request.lora_request.lora_name)


@functools.lru_cache(maxsize=4096)
def _digest(*keys: str | None) -> int:
    return int.from_bytes(hashlib.sha256(ascii(keys).encode()).digest()[:7])


class Answers:
    def __init__(self) -> None:
        self.unsent: list[tuple[int, list[int]]] = []

    def finish(self, request: Request) -> None:
        """The end of the prompt comes too, since it is what leads to the answer's first tokens."""
        start = max(request.num_prompt_tokens - KEY_LENGTHS[-1], 0)
        self.unsent.append((_scope(request), request.all_token_ids[start:]))

    def add_to(self, plan: DraftPlan, requests: Mapping[str, Request]) -> DraftPlan:
        answers, self.unsent = self.unsent, []
        scopes = {name: _scope(requests[name]) for name in plan.lengths}
        return plan._replace(scopes=scopes, answers=answers)
