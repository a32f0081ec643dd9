"""Gives examples in the target's tokens to a drafter that has another tokenizer."""

from collections import Counter
from typing import NamedTuple

from ..spec_decode.config.own_tokens import OwnText
from ..spec_decode.config.token_map import NONE, TokenMap, Vocabulary
from .examples import Example

# A token that the drafter lacks gets a row if the examples hold it so often, up to so many rows.
FEWEST_USES, MOST_ROWS = 2, 4096


class AddedRow(NamedTuple):
    text: bytes
    # The drafter's tokens that spell it. The row starts as the mean of theirs.
    pieces: tuple[int, ...]


def in_own_tokens(target: Vocabulary, draft: Vocabulary, examples: list[Example]) -> list[Example]:
    """As a sequential drafter reads them on the CPU."""
    token_map, translated = TokenMap.between(target, draft), []
    for prompt, answer, _ in examples:
        text = OwnText(target, draft, token_map)
        start = len(text.read(prompt))
        tokens = text.read(answer)
        translated.append(Example(tokens[:start], tokens[start:]))
    return translated


def choose_rows(target: Vocabulary, draft: Vocabulary, examples: list[Example]) -> list[AddedRow]:
    uses = Counter(target.texts.get(it) for own in examples for it in own.prompt + own.answer)
    wanted = [
        AddedRow(text, draft.split(text))
        for text, count in uses.most_common()
        if text and text not in draft.ids and count >= FEWEST_USES
    ]
    return [row for row in wanted if row.pieces][:MOST_ROWS]


def one_for_one(target: Vocabulary, draft: Vocabulary, examples: list[Example]) -> list[Example]:
    """As every other drafter reads them."""
    inputs, outputs, _ = TokenMap.between(target, draft)
    return [
        Example(
            inputs[prompt].tolist(),
            inputs[answer].tolist(),
            frozenset(place for place, token in enumerate(answer) if outputs[token] == NONE),
        )
        for prompt, answer, _ in examples
    ]
