"""Turns a record, in any of the layouts that data sets use, into a conversation."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

# OpenAI-style messages. The last is the assistant's if the file holds an answer. The record's
# tools, if any, are under "tools" in the first message, so that every prefix keeps them.
Conversation = list[dict[str, Any]]

# Where a record has several of a kind, the first wins.
MESSAGES = ("messages", "conversations")
PROMPTS = ("prompt", "question", "instruction", "text", "query", "problem", "input")
ANSWERS = ("completion", "response", "output", "answer")
# What else decides an answer or its drafts. They go under "settings" in the first message.
SETTINGS = ("prediction", "response_format", "structured_outputs", "tool_choice")
SYSTEM = ("system", "system_prompt", "instructions")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
}


def names_a_prompt(header: Iterable[str]) -> bool:
    return any(_folded(name) in (*MESSAGES, *PROMPTS) for name in header)


def is_message(value: Any) -> bool:
    """Whether this is one turn of a conversation, and not a record that happens to have a role."""
    return (
        isinstance(value, dict)
        and bool(value.keys() & {"role", "from"})
        and bool(value.keys() & {"content", "value", "tool_calls"})
        and not names_a_prompt(value)
    )


def from_cell(cell: str) -> Any:
    """A cell holds messages as JSON. Any other JSON in it may be a prompt's own text."""
    items = _objects(cell) if cell.startswith("[") else None
    return items if items and all(map(is_message, items)) else cell or None


class Converter:
    """Converts the records of one file, and notes which of their fields it used."""

    def __init__(self, takes_settings: bool = False) -> None:
        self.settings = SETTINGS if takes_settings else ()
        self.used: set[str] = set()
        # A dict, to keep the file's order.
        self.ignored: dict[str, None] = {}

    def convert(self, record: Any) -> Conversation:
        if isinstance(record, str):
            record = {"prompt": record}
        elif isinstance(record, list):
            record = {"messages": record}
        elif not isinstance(record, dict):
            raise ValueError('expected a record such as {"prompt": "..."} or {"messages": [...]}')
        fields = _Fields(_batch_body(record), self.used)

        if listed := fields.take(*MESSAGES, parse=lambda value: _decoded(value) or None):
            messages = self._messages(listed)
        else:
            messages = self._prompt(fields)
            if messages[-1]["role"] != "assistant":
                messages += self._answer(fields)
        if messages[-1]["role"] == "assistant" and not messages[-1]["content"].strip():
            messages.pop()
        if not any(it["role"] == "user" and it["content"].strip() for it in messages):
            raise ValueError("the prompt is empty. Fill it in, or remove the record")
        if messages[0]["role"] != "system" and (system := fields.take(*SYSTEM, parse=_string)):
            messages.insert(0, _turn("system", system))
        if tools := fields.take("tools", parse=_objects):
            messages[0]["tools"] = tools
        for name in self.settings:
            if value := fields.take(name, parse=_prediction if name == "prediction" else _decoded):
                messages[0].setdefault("settings", {})[name] = value
        self.ignored |= dict.fromkeys(fields.left())
        return messages

    def _prompt(self, fields: "_Fields") -> Conversation:
        names = list(fields.record)
        speaker = ROLES.get(str(fields.peek("role", "from")).lower(), "user")
        is_reply = speaker != "user" and fields.peek(*PROMPTS) is fields.peek("text")
        if is_message(fields.record) or is_reply:
            raise ValueError(
                "this is one message, not a conversation. Put each conversation's messages in "
                'one record: {"messages": [...]}'
            )
        instruction, prompt = fields.peek("instruction"), fields.take(*PROMPTS)
        if prompt is None and (turns := fields.take("turns", parse=_list)):
            prompt = turns[0]  # As in MT-Bench. The later ones follow answers that it lacks.
            self.ignored |= dict.fromkeys(["turns[1:]"] * bool(turns[1:]))
        if prompt is None and names_a_prompt(names):
            raise ValueError("the prompt is empty. Fill it in, or remove the record")
        if prompt is None:
            known = ", ".join(f'"{name}"' for name in (*PROMPTS, *MESSAGES))
            found = ", ".join(f'"{name}"' for name in names[:8]) or "nothing"
            raise ValueError(f"the record has no prompt. Give it one of {known}. It has {found}")
        if isinstance(prompt, list) and not _is_parts(prompt):
            return self._messages(prompt)

        text = _text(prompt, "user")
        if prompt == instruction and not _is_blank(given := fields.take("input")):
            text += (
                f"\n\n{given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)}"
            )
        if (context := fields.take("context", parse=_string)) and context not in text:
            text += f"\n\n{context}"
        history = fields.take("history", parse=_history) or []
        return self._messages([*history, {"role": "user", "content": text}])

    def _answer(self, fields: "_Fields") -> Conversation:
        answer = fields.take(*ANSWERS, parse=_reply)
        if answer is None:
            answer = fields.take("answers", parse=_first_reply) or ""
        if isinstance(answer, list) and not _is_parts(answer):
            return self._messages(answer)
        return [_turn("assistant", answer)]

    def _messages(self, items: Any) -> Conversation:
        if not _objects(items):
            raise ValueError('a message should look like {"role": "user", "content": "..."}')
        return [self._message(_Fields(item, self.used)) for item in items]

    def _message(self, fields: "_Fields") -> dict[str, Any]:
        named = fields.take("role", "from")
        if (role := ROLES.get(str(named).lower())) is None:
            known = '"system", "user", "assistant" or "tool"'
            raise ValueError(f"the role {named!r} is not known. Use {known}")
        content, calls = fields.take("content", "value"), fields.take("tool_calls", parse=_objects)
        message = _turn(role, "" if calls and content is None else content)
        if calls:
            message["tool_calls"] = [_tool_call(call) for call in calls]
        for name in ("name", "tool_call_id") if role == "tool" else ():
            if value := fields.take(name):
                message[name] = value
        self.ignored |= dict.fromkeys(f"messages[].{name}" for name in fields.left())
        return message


class _Fields:
    """The fields of a record or a message. What has not been taken at the end was ignored."""

    def __init__(self, record: dict[Any, Any], used: set[str]) -> None:
        self.record, self.used = dict(record), used

    def peek(self, *names: str) -> Any:
        return next((self.record[key] for key in self._keys(names)), None)

    def take(self, *names: str, parse: Callable[[Any], Any] = lambda value: value) -> Any:
        """The first of these fields for which `parse` does not give None."""
        for key in self._keys(names):
            if (value := parse(self.record[key])) is not None:
                del self.record[key]
                self.used.add(key)
                return value
        return None

    def left(self) -> list[str]:
        return [str(key) for key, value in self.record.items() if not _is_blank(value)]

    def _keys(self, names: tuple[str, ...]) -> list[str]:
        """Exact spellings come first, then those in another case."""
        folded = {_folded(key): key for key in self.record}
        keys = [*names, *(folded[name] for name in names if name in folded)]
        return [key for key in keys if not _is_missing(self.record.get(key))]


def _folded(name: Any) -> str:
    return str(name).strip().lower()


def _is_missing(value: Any) -> bool:
    return value is None or value != value  # pandas writes a missing value as NaN.


def _is_blank(value: Any) -> bool:
    return _is_missing(value) or value in ("", [], {})


def _batch_body(record: dict[str, Any]) -> dict[str, Any]:
    """The request inside a line of an OpenAI batch file. Any other record is its own body."""
    if "custom_id" not in record or not isinstance(record.get("body"), dict):
        return record
    if not str(url := record.get("url", "completions")).endswith(("completions", "responses")):
        raise ValueError(f"a request to {url} generates no text. Remove it")
    return record["body"]


def _turn(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": _text(content, role)}


def _is_parts(value: list[Any]) -> bool:
    """Whether this is one message's content, such as [{"type": "text", "text": "..."}]."""
    return all(isinstance(part, dict) and not is_message(part) for part in value)


def _text(content: Any, role: str) -> str:
    if isinstance(content, list) and _is_parts(content):
        for part in content:
            kind = str(part.get("type") or "text")
            if not kind.endswith("text") or not isinstance(part.get("text"), str):
                raise ValueError(f"a part of type {kind!r} holds no text. Remove the record")
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the {role} message is not text. Give it as a string")
    try:
        content.encode()
    except UnicodeEncodeError as error:
        if "\udc80" <= content[error.start] <= "\udcff":  # How `files` keeps an undecodable byte.
            raise ValueError("this is not UTF-8. Save the file as UTF-8") from None
        raise ValueError("the text holds half of a surrogate pair. Remove it") from None
    return content


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """The API sends arguments as a JSON string, and chat templates expect an object."""
    if not isinstance(function := call.get("function"), dict):
        return call
    return call | {"function": function | {"arguments": _decoded(function.get("arguments") or {})}}


def _decoded(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON."""
    if isinstance(value, str):
        with suppress(json.JSONDecodeError):
            return json.loads(value)
    return value


# Parsers for `_Fields.take`. Each gives None for a value of another shape.


def _string(value: Any) -> str | None:
    return value if isinstance(value, str) and value.strip() else None


def _prediction(value: Any) -> Any:
    """A prediction that is itself JSON stays text."""
    decoded = _decoded(value)
    return decoded if isinstance(decoded, dict) and decoded.get("type") == "content" else value


def _list(value: Any) -> list[Any] | None:
    return value if isinstance(value := _decoded(value), list) else None


def _objects(value: Any) -> list[dict[str, Any]] | None:
    items = _list(value)
    return items if items and all(isinstance(item, dict) for item in items) else None


def _history(value: Any) -> list[dict[str, Any]] | None:
    """Earlier turns, as messages or as [question, answer] pairs."""
    turns = _list(value)
    if turns and all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        return [
            {"role": role, "content": content}
            for turn in turns
            for role, content in zip(("user", "assistant"), turn, strict=True)
        ]
    return turns if turns and all(map(is_message, turns)) else None


def _reply(value: Any) -> str | list[Any] | None:
    """Text, a number, messages, or the parts of one message."""
    if isinstance(value, list):
        return _objects(value)
    return str(value) if isinstance(value, str | int | float) else None


def _first_reply(value: Any) -> str | None:
    """Of several right answers, listed as SQuAD does: {"text": [...]} or [{"text": ...}]."""
    while isinstance(value, list | dict) and value:
        value = value[0] if isinstance(value, list) else value.get("text")
    return _string(value)
