"""Reads prompt files, for `volley adapt` and `volley bench`."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# OpenAI-style messages. The last is the assistant's if the file holds an answer.
Conversation = list[dict[str, str]]

PROMPT_KEYS = ("prompt", "question", "instruction", "text")
ANSWER_KEYS = ("completion", "response", "output", "answer")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
}
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)*\{\s*"')
_GAP = re.compile(r"[\s,]*")


class BadLine(ValueError):
    def __init__(self, path: Path, number: int, problem: str) -> None:
        super().__init__(f"{path}, line {number}: {problem}.")


def read(path: Path) -> list[Conversation]:
    """Plain text has a prompt a line. JSON has a record a line, or one list of them."""
    text = _decode(path)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _STARTS_AS_JSON.match(text):
        conversations = []
        for number, record in _records(path, text):
            try:
                conversations.append(_conversation(record))
            except ValueError as error:
                raise BadLine(path, number, str(error)) from None
    else:
        conversations = [_conversation(line.strip()) for line in text.split("\n") if line.strip()]
    if not conversations:
        raise ValueError(f"{path} holds no prompts. Give it one a line.")
    return conversations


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
    try:
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
    except TemplateError as error:
        raise ValueError(
            f"The target's chat template refuses the record that starts "
            f"{messages[0]['content'][:60]!r}: {error}. Correct or remove it."
        ) from None


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        number = len((error.object[: error.start] + b".").splitlines())
        raise BadLine(path, number, "this is not UTF-8. Save the file as UTF-8") from None
    return io.StringIO(text, newline=None).read()


def _records(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value, or each item if the file is one list, with the line it starts on."""
    decoder, at, number, counted = json.JSONDecoder(), 0, 1, 0
    text = text.rstrip()
    if text.lstrip().startswith("[") and not re.match(r'\s*\[\s*\{\s*"(role|from)"', text):
        at, text = text.index("[") + 1, text.removesuffix("]")
    while (at := _GAP.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        number, counted = number + text.count("\n", counted, at), at
        try:
            record, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            problem = f"this record is not valid JSON ({error.msg}: {where}). Correct or remove it"
            raise BadLine(path, number, problem) from None
        yield number, record


def _conversation(record: Any) -> Conversation:
    if isinstance(record, str):
        record = {"prompt": record}
    if isinstance(record, dict):
        record = record.get("messages") or record.get("conversations") or _pair(record)
    if not isinstance(record, list):
        raise ValueError('expected a record such as {"prompt": "..."} or {"messages": [...]}')
    messages = [_message(item) for item in record]
    if messages and messages[-1]["role"] == "assistant" and not messages[-1]["content"].strip():
        messages.pop()
    if not any(m["role"] == "user" and m["content"].strip() for m in messages):
        raise ValueError("the prompt is empty. Fill it in, or remove the record")
    return messages


def _pair(record: dict[str, Any]) -> list[dict[str, Any]]:
    prompt = next((record[key] for key in PROMPT_KEYS if key in record), None)
    if prompt is None:
        keys = ", ".join(f'"{key}"' for key in (*PROMPT_KEYS, "messages", "conversations"))
        raise ValueError(f"the record has no prompt. Give it one of {keys}")
    if isinstance(prompt, str) and record.get("instruction") == prompt and record.get("input"):
        prompt = f"{prompt}\n\n{record['input']}"
    answer = next((record[key] for key in ANSWER_KEYS if record.get(key) is not None), "")
    if isinstance(answer, int | float):
        answer = str(answer)
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def _message(item: Any) -> dict[str, str]:
    if not isinstance(item, dict):
        raise ValueError('a message should look like {"role": "user", "content": "..."}')
    role, content = item.get("role", item.get("from")), item.get("content", item.get("value"))
    if str(role).lower() not in ROLES:
        raise ValueError(f'the role {role!r} is not known. Use "system", "user" or "assistant"')
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        content = "\n".join(str(part["text"]) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the {role} message is not text. Give it as a string")
    try:
        content.encode()
    except UnicodeEncodeError:
        raise ValueError("the text holds half of a surrogate pair. Remove it") from None
    return {"role": ROLES[str(role).lower()], "content": content}
