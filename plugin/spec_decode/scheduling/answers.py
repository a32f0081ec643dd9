"""Collects finished answers in the scheduler, for the suffix drafter in the workers.

How soon an answer comes shows whether its drafts were right, and so what they were copied from. A
request therefore sees only its own scope's answers, and one with no scope sees and leaves none.
"""

import functools
import hashlib
from collections.abc import Mapping

from vllm.v1.request import Request

from ..config.options import switched_off
from ..values import DraftPlan


class Answers:
    def __init__(self, is_single_tenant: bool) -> None:
        self.is_single_tenant = is_single_tenant
        self.unsent: list[tuple[int, list[int]]] = []

    def finish(self, request: Request) -> None:
        if (scope := self._scope(request)) and request.num_output_tokens:
            self.unsent.append((scope, list(request.output_token_ids)))

    def add_to(self, plan: DraftPlan, requests: Mapping[str, Request]) -> DraftPlan:
        answers, self.unsent = self.unsent, []
        scopes = {name: self._scope(requests[name]) for name in plan.lengths}
        return plan._replace(scopes=scopes, answers=answers)

    def _scope(self, request: Request) -> int:
        """0 for none."""
        salt, adapter = request.cache_salt, request.lora_request
        if switched_off(request.sampling_params) or not (salt or self.is_single_tenant):
            return 0
        return _digest(salt, adapter and adapter.lora_name)


@functools.lru_cache(maxsize=4096)
def _digest(*keys: str | None) -> int:
    return 1 + int.from_bytes(hashlib.sha256(ascii(keys).encode()).digest()[:7])
