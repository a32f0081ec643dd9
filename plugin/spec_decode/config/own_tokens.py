"""A text in the drafter's own tokens, at positions of their own.

The drafter's KV still lives in the request's blocks. Each of its positions is settled no later
than the target's position of that number, so a block's draft KV depends only on the text up to that
block's end, and prefix caching holds. The drafter runs ahead, into blocks that are added for it.
"""

from collections.abc import Iterable
from typing import Any

from .token_map import ADDED_TOKENS, NONE, TokenMap, Vocabulary

# Of the drafter's positions, so many are kept free for its drafts.
FOR_DRAFTS = 32


def suits_own_tokens(hf_config: Any) -> bool:
    """Added rows were trained one for one. And a window's blocks follow the target's position."""
    keys = ADDED_TOKENS, "sliding_window", "attention_chunk_size"
    return bool(hf_config) and not any(getattr(hf_config.get_text_config(), it, 0) for it in keys)


def num_positions(num_tokens: int) -> int:
    """How many the drafter has, where the target has `num_tokens`. More would take more cache."""
    return num_tokens + num_tokens // 4 + 2 * FOR_DRAFTS


class OwnText:
    """It is the same however the target's tokens are divided among calls."""

    def __init__(self, target: Vocabulary, draft: Vocabulary, token_map: TokenMap) -> None:
        self.target, self.draft, self.token_map = target, draft, token_map
        self.tokens: list[int] = []
        # How many of the target's tokens those stand for.
        self.num_read = 0

    def read(self, tokens: Iterable[int]) -> list[int]:
        """It may change the last of the earlier tokens, which the next may join."""
        own, inputs = self.tokens, self.token_map.inputs
        for token in tokens:
            text, start = self.target.texts.get(token), len(own)
            pieces: tuple[int, ...] = ()
            if text and start > self.num_read:
                start, pieces = start - 1, self.draft.join(own[-1], text)
            elif text:
                pieces = self.draft.split(text)
            self.num_read += 1
            if pieces and start + len(pieces) <= num_positions(self.num_read) - FOR_DRAFTS:
                own[start:] = pieces
            else:  # It is special, or there is no room, as in a script that the drafter lacks.
                own.append(int(inputs[min(token, len(inputs) - 1)]))
        return own

    def in_targets_tokens(self, last: int | None, token: int) -> tuple[int, ...]:
        """What the target's token `last`, if any, becomes when the drafter's `token` follows it."""
        if text := self.draft.texts.get(token):
            return self.target.split(text) if last is None else self.target.join(last, text)
        match = int(self.token_map.starts[token])
        return tuple(it for it in (last, match) if it is not None and it != NONE)
