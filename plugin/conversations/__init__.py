"""Reads prompt files, for `volley adapt` and `bench`. See docs/reference/prompt-files.md."""

import itertools
import sys
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from . import files
from .records import Conversation, Converter

__all__ = ["Contents", "Conversation", "load", "question", "read", "tokenize"]


class Contents(NamedTuple):
    conversations: list[Conversation]
    # "text", "json", "csv", "tsv" or "parquet".
    format: str
    # The fields that the conversations were made from, as the file spells them.
    fields: set[str]


def load(path: Path, limit: int | None = None, *, with_settings: bool = False) -> Contents:
    """Parses no further than `limit` records. Names the fields that it ignores on stderr."""
    converter, conversations, kind = Converter(with_settings), [], ""
    try:
        with closing(files.records(path)) as records:
            for record in itertools.islice(records, limit):
                kind = record.format
                try:
                    conversations.append(converter.convert(record.value))
                except ValueError as error:
                    raise files.BadFile(str(error), record.place) from None
    except files.BadFile as error:
        raise ValueError(f"{path}{error.place and ', '}{error.place}: {error}.") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to hold prompts. Check the file.") from None
    if not conversations:
        raise ValueError(f"{path} holds no prompts. Give it one a line.")
    if converter.ignored:
        print(f"{path}: ignoring {', '.join(map(repr, converter.ignored))}.", file=sys.stderr)
    return Contents(conversations, kind, converter.used)


def read(path: Path, limit: int | None = None) -> list[Conversation]:
    return load(path, limit).conversations


def question(conversation: Conversation) -> Conversation:
    """What comes before the last answer."""
    while conversation[-1]["role"] == "assistant":
        conversation = conversation[:-1]
    return conversation


def tokenize(tokenizer: Any, messages: Conversation) -> list[int]:
    """A prompt as the server would see it. A model with no chat template gets the bare text."""
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        return tokenizer.encode("\n\n".join(message["content"] for message in messages))
    first = dict(messages[0])
    tools, _ = first.pop("tools", None), first.pop("settings", None)
    try:
        return tokenizer.apply_chat_template(
            [first, *messages[1:]], tools=tools, add_generation_prompt=True, return_dict=False
        )
    except (TemplateError, TypeError) as error:
        raise ValueError(
            f"The target's chat template refuses the record that starts "
            f"{first['content'][:60]!r}: {error}. Correct or remove it."
        ) from None
