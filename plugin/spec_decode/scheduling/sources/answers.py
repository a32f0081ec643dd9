"""Keeps finished answers, for later requests to copy from.

How soon an answer comes shows whether its drafts were right, and so what they were copied from. A
request therefore sees only its own scope's answers, and one with no scope sees and leaves none.
"""

from vllm.v1.request import Request

from ...config.options import switched_off
from .text import END, Text

# A cache salt, and the name of a LoRA adapter.
Scope = tuple[str | None, str | None]
# A scope takes about as much memory as so many tokens do.
SCOPE_TOKENS = 64


class Answers:
    def __init__(self, is_single_tenant: bool, most_tokens: int) -> None:
        self.is_single_tenant, self.most_tokens = is_single_tenant, most_tokens
        # The scope that has gone longest without an answer is first.
        self.texts: dict[Scope | None, Text] = {}
        self.size = 0

    def seen_by(self, request: Request) -> Text | None:
        return self.texts.get(self._scope(request))

    def add(self, request: Request) -> None:
        if not ((scope := self._scope(request)) and request.num_output_tokens):
            return
        text = self._take(scope) if scope in self.texts else Text()
        text.tokens.extend([*request.output_token_ids, END])
        if _size(text) > self.most_tokens:  # Requests that follow the old text keep it.
            text = Text(text.tokens[len(text.tokens) - self.most_tokens // 2 :])
        self.texts[scope] = text
        self.size += _size(text)
        while self.size > self.most_tokens:
            self._take(next(iter(self.texts)))

    def _take(self, scope: Scope | None) -> Text:
        self.size -= _size(self.texts[scope])
        return self.texts.pop(scope)

    def _scope(self, request: Request) -> Scope | None:
        salt, adapter = request.cache_salt, request.lora_request
        if switched_off(request.sampling_params) or not (salt or self.is_single_tenant):
            return None
        return salt, adapter.lora_name if adapter else None


def _size(text: Text) -> int:
    return len(text.tokens) + SCOPE_TOKENS
