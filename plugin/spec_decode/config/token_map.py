"""Maps the tokens of two tokenizers to each other, so that any model can draft for any target.

By a `TokenMap` the drafter reads one token for each of the target's. So the two keep the same
positions, and block tables, prefix caching and graphs work as they do with one tokenizer. Where the
host may read each pass, a sequential drafter does better with the text in its own tokens: see
`own_tokens.py`.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

NONE = -1
# In a drafter's config: the bytes, in hex, of the last rows of its embedding. `volley adapt` adds
# them for tokens of the target's that its tokenizer lacks.
ADDED_TOKENS = "volley_added_tokens"
# How chat templates spell the start and the end of a turn, likeliest first.
STARTS = "<|im_start|>", "<|start_header_id|>", "<start_of_turn>", "<|start_of_role|>", "<|start|>"
ENDS = "<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>", "<|return|>", "<|eot|>"


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int, added_rows: Sequence[str] = ()) -> None:
        """size: the rows of the model's embedding, which may have padding."""
        names = {token: name for name, token in tokenizer.get_vocab().items() if token < size}
        added = getattr(tokenizer, "added_tokens_decoder", {})
        special = {*tokenizer.all_special_ids, *(it for it in added if added[it].special)}
        self.tokenizer, self.size = tokenizer, size
        self.special = {name: token for token, name in names.items() if token in special}
        # Bytes, since byte-level BPE and SentencePiece spell the same text differently.
        self.texts = {
            token: text
            for token, text in zip(range(size), _bytes_of(tokenizer), strict=False)
            if text and token not in special
        }
        self.texts |= dict(enumerate(map(bytes.fromhex, added_rows), size - len(added_rows)))
        # SentencePiece also has a token for each byte, which it uses only where no other fits.
        spares = [it for it in self.texts if re.fullmatch("<0x..>", names.get(it, ""))]
        self.ids = {self.texts[token]: token for token in spares}
        self.ids |= {self.texts[token]: token for token in sorted(self.texts.keys() - spares)}
        # By role. The first of each is the one to use.
        self.roles: list[list[Any]] = [
            [it for it in tokens if it in names]
            for tokens in (
                [*map(self.special.get, STARTS), tokenizer.bos_token_id],
                [*map(self.special.get, ENDS), tokenizer.eos_token_id],
            )
        ]
        self.split = functools.lru_cache(1 << 16)(self._split)

    def _split(self, text: bytes) -> tuple[int, ...]:
        """The tokens that spell `text`, less any byte that no token does."""
        tokens = self.tokenizer.encode(text.decode(errors="replace"), add_special_tokens=False)
        if b"".join(self.texts.get(it, b"") for it in tokens) == text:
            return tuple(tokens)
        # It is not whole UTF-8, or the tokenizer has added a space. The longest matches will do.
        tokens = []
        while text:
            token = self.first_of(text[:it] for it in range(len(text), 0, -1))
            tokens += [token] * (token != NONE)
            text = text[len(self.texts.get(token, b"?")) :]
        return tuple(tokens)

    def join(self, last: int, text: bytes) -> tuple[int, ...]:
        """What the token `last` becomes when `text` follows it."""
        if last in self.texts:
            return self.split(self.texts[last] + text)
        return last, *self.split(text)

    def first_of(self, texts: Iterable[bytes]) -> int:
        return next((self.ids[text] for text in texts if text in self.ids), NONE)

    def special_in(self, other: "Vocabulary") -> Iterator[tuple[int, int]]:
        """Each special token that has a match, by spelling and then by role, which prevails."""
        for name in self.special.keys() & other.special.keys():
            yield self.special[name], other.special[name]
        for own, others in zip(self.roles, other.roles, strict=True):
            yield from ((token, others[0]) for token in own if others)


class TokenMap(NamedTuple):
    # By the target's token: the drafter's that is read in its place, and the one whose logit it
    # takes, or NONE.
    inputs: np.ndarray
    outputs: np.ndarray
    # By the drafter's token: the longest of the target's that it starts with, or NONE.
    starts: np.ndarray

    @classmethod
    def between(cls, target: Vocabulary, draft: Vocabulary) -> "TokenMap":
        inputs, outputs = np.full((2, target.size), NONE, np.int32)
        starts = np.full(draft.size, NONE, np.int32)
        for token, text in target.texts.items():
            # What comes next depends most on how a token ends.
            inputs[token] = draft.first_of(text[it:] for it in range(len(text)))
        for text in target.ids.keys() & draft.ids.keys():
            outputs[target.ids[text]] = draft.ids[text]
        for token, text in draft.texts.items():
            starts[token] = target.first_of(text[:it] for it in range(len(text), 0, -1))
        for token, match in draft.special_in(target):
            starts[token] = match
        for token, match in target.special_in(draft):
            inputs[token], outputs[token] = match, match if starts[match] == token else NONE
        inputs[inputs == NONE] = draft.ids.get(b"\n", 0)
        return cls(inputs, outputs, starts)

    def describe(self) -> str:
        shared = int((self.outputs != NONE).sum())
        return (
            f"another tokenizer, which shares {shared:,} tokens: "
            f"{shared / len(self.inputs):.0%} of the target's and "
            f"{shared / len(self.starts):.0%} of its own"
        )


def _bytes_of(tokenizer: Any) -> list[bytes]:
    import xgrammar

    # vLLM marks its wrapper so. Its own test would import vLLM into `volley adapt`.
    if getattr(tokenizer, "IS_MISTRAL_TOKENIZER", False):
        if tokenizer.is_tekken:  # Its `vocab` has lost the bytes that are not whole UTF-8.
            return list(map(tokenizer.tokenizer.id_to_byte_piece, range(len(tokenizer.vocab))))
        spelling = xgrammar.VocabType.BYTE_FALLBACK
        return xgrammar.TokenizerInfo(tokenizer.vocab, spelling).decoded_vocab
    return xgrammar.TokenizerInfo.from_huggingface(tokenizer, stop_token_ids=[0]).decoded_vocab
