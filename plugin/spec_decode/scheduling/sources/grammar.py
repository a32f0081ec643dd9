"""Expects the text that a grammar forces, and the answer's habits between one piece and the next.

A grammar forces text and not tokens: it allows every token that the text starts with. Models mostly
take the longest. This reads the grammar's masks, so it serves each of vLLM's backends.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from vllm.v1.request import Request
from vllm.v1.structured_output.utils import allocate_token_bitmask

from .base import Rates, Source

# The bins: no other token is allowed; no other text is; the same, in a word that the model has
# begun to split oddly; it followed the same token earlier in the answer, as JSON's white space
# does; it is one of a few.
ONLY, FORCED, SPLIT, HABIT, ONE_OF_FEW = range(5)
FEW = 64
# SentencePiece's spare token for a byte.
SPARE = re.compile("<0x..>")


class Forced(Source):
    FIRST_RATES: ClassVar[Sequence[float]] = 0.99, 0.93, 0.6, 0.85, 0.6

    def __init__(self, pooled: Rates, request: Request, manager: Any) -> None:
        """manager: vLLM's `StructuredOutputManager`."""
        super().__init__(pooled)
        self.request, self.manager = request, manager
        self.vocab_size = manager.vllm_config.model_config.get_vocab_size()
        self.mask = allocate_token_bitmask(1, self.vocab_size)
        # For each token of the answer: the one that last followed it, and where it last was.
        self.followers: dict[int, int] = {}
        self.places: dict[int, int] = {}
        self.num_walked, self.was_wrong = 0, False

    @property
    def grammar(self) -> Any:
        return self.request.structured_output_request.grammar

    def guess(self, text: Sequence[int], num_new: int, most: int) -> list[float]:
        self.was_wrong = self.tokens[num_new - 1 : num_new] not in ([], [text[-1]])
        try:
            return super().guess(text, num_new, most)
        finally:
            if self.num_walked:
                self.grammar.rollback(self.num_walked)
            self.num_walked = 0

    def expect(self, text: Sequence[int], num_new: int) -> Iterator[tuple[int, int]]:
        for place in range(len(text) - num_new, len(text)):
            self.followers[text[place - 1]], self.places[text[place]] = text[place], place
        if self.manager._get_constraint_bounds(self.request, ()).constraint_start:
            return  # The model is still reasoning.
        last = text[-1]
        while not self.grammar.is_terminated() and (choice := self._choose(last)):
            yield choice
            last = choice[0]
            if not self.grammar.accept_tokens(self.request.request_id, [last]):
                return
            self.num_walked += 1

    def _choose(self, last: int) -> tuple[int, int] | None:
        self.grammar.fill_bitmask(self.mask, 0)
        bits = self.mask.numpy().view(np.uint8)
        is_allowed = np.unpackbits(bits, count=self.vocab_size, bitorder="little").view(bool)
        count, names = np.count_nonzero(is_allowed), {}
        if not 0 < count <= self.vocab_size // 2:  # It is free text.
            return None
        if count <= FEW:
            tokens = np.flatnonzero(is_allowed).tolist()
            if count == 1:
                return tokens[0], ONLY
            spelled = zip(tokens, self.manager.tokenizer.convert_ids_to_tokens(tokens), strict=True)
            names = {token: name for token, name in spelled if name and not SPARE.fullmatch(name)}
        if names:
            longest = max(names, key=lambda token: len(names[token]))
            if all(map(names[longest].startswith, names.values())):
                return longest, SPLIT if self.was_wrong and not self.num_walked else FORCED
        if (habit := self.followers.get(last)) is not None and is_allowed[habit]:
            return habit, HABIT
        if not names:
            return None
        # A tokenizer numbers the commonest tokens first, after the single characters.
        likeliest = max(names, key=lambda it: (len(names[it]) > 1, self.places.get(it, 0), -it))
        return likeliest, ONE_OF_FEW


def num_allowed(manager: Any, request: Request, tokens: list[int]) -> int:
    """How many of these drafts the request's grammar allows.

    vLLM would keep the first that it forbids too, which only rejection sampling needs.
    """
    if -1 in tokens:
        tokens = tokens[: tokens.index(-1)]
    return max(len(manager.trim_spec_tokens(request, tokens + tokens[-1:])) - 1, 0)
