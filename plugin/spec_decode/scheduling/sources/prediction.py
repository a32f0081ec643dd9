"""OpenAI's `prediction`: the text that a client expects the answer to be, or to be close to."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from .base import Rates
from .passage import Passage
from .text import Text

# In a request's `extra_args`: what a user gives, and the tokens that the engine is sent.
GIVEN, TOKENS = "prediction", "volley_prediction"
# It is tokenized while other requests wait.
MAX_CHARACTERS = 1 << 18
# A token counts as having appeared in an answer if it did so in a run of so many.
SHORTEST_RUN = 3


def text_of(given: Any) -> str:
    """given: as in OpenAI's API, or only its `content`."""
    if isinstance(given, dict):
        if given.get("type") != "content" or "content" not in given:
            raise ValueError('prediction should look like {"type": "content", "content": "..."}.')
        given = given["content"]
    parts = given if isinstance(given, list) else [{"type": "text", "text": given}]
    if not all(
        isinstance(it, dict) and it.get("type") == "text" and isinstance(it.get("text"), str)
        for it in parts
    ):
        raise ValueError(
            'The content of a prediction is text, or a list of {"type": "text", "text": "..."}.'
        )
    text = "".join(it["text"] for it in parts)
    if len(text) > MAX_CHARACTERS:
        raise ValueError(
            f"The prediction has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. "
            "Send only its start."
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("The prediction holds half of a surrogate pair. Remove it.") from None
    return text


def tokenize(given: Any, tokenizer: Any) -> list[int]:
    text = text_of(given)
    if tokenizer is None:
        raise ValueError("A prediction needs the tokenizer. Drop --skip-tokenizer-init.")
    return tokenizer.encode(text, add_special_tokens=False) if text else []


def of_request(params: Any) -> Text | None:
    try:
        text = Text((params.extra_args or {}).get(TOKENS, ()))
    except (TypeError, OverflowError):  # It came by a frontend that does not check it.
        return None
    return text if text.tokens else None


class Appearances:
    """Counts the tokens of a prediction that appear in an answer, whatever was drafted."""

    def __init__(self, prediction: Sequence[int]) -> None:
        self.passage = Passage(Rates(()), Text(prediction)).from_the_start()
        self.answer, self.seen = array("i"), bytearray(len(prediction))

    def add(self, tokens: Iterable[int]) -> None:
        passage, size = self.passage, min(SHORTEST_RUN, len(self.seen))
        for token in tokens:
            self.answer.append(token)
            passage.advance(self.answer, 1)
            if (end := passage.place) and passage.source.num_matching(
                end, self.answer, size
            ) == size:
                self.seen[end - size : end] = [1] * size

    def count(self) -> int:
        return self.seen.count(1)
