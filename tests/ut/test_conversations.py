import json

import pytest

from vllm_volley import conversations

ASKED = {"role": "user", "content": "Où est\u2028la gare ?"}
TOLD = {"role": "assistant", "content": "Là."}
SHARED = [{"from": "human", "value": ASKED["content"]}, {"from": "gpt", "value": "Là."}]


def lines(record):
    return f"\n{json.dumps(record, ensure_ascii=False)}\n \n{json.dumps(record)}\n\n"


FILES = {
    "text": (f"{ASKED['content']}\n\n  \n{ASKED['content']} ", [ASKED]),
    "prompts": (lines({"id": 3, "prompt": ASKED["content"]}), [ASKED]),
    "answers": (lines({"question": ASKED["content"], "answer": "Là."}), [ASKED, TOLD]),
    "blank answers": (lines({"prompt": ASKED["content"], "completion": " "}), [ASKED]),
    "messages": (lines({"messages": [ASKED, TOLD]}), [ASKED, TOLD]),
    "bare messages": (lines([ASKED, TOLD]), [ASKED, TOLD]),
    "parts": (lines([ASKED | {"content": [{"type": "text", "text": ASKED["content"]}]}]), [ASKED]),
    "sharegpt lines": (lines({"conversations": SHARED}), [ASKED, TOLD]),
    "sharegpt list": (json.dumps([{"conversations": SHARED}] * 2, indent=2), [ASKED, TOLD]),
}


@pytest.mark.parametrize("form", FILES)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_form_reads_the_same_however_it_was_saved(form, ending, encoding, tmp_path):
    text, expected = FILES[form]
    (tmp_path / "data").write_bytes(text.replace("\n", ending).encode(encoding))
    assert conversations.read(tmp_path / "data") == [expected] * 2


def test_plain_text_may_start_with_a_bracket(tmp_path):
    (tmp_path / "data.txt").write_text("[Draft] Hello\n{name} is a placeholder")
    assert len(conversations.read(tmp_path / "data.txt")) == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "cut', "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"promt": "a"}', 'no prompt. Give it one of "prompt"'),
        (b'{"prompt": 3}', "not text"),
        (b'{"prompt": " "}', "prompt is empty"),
        (b"17", "expected a record"),
        (b'{"messages": [{"role": "robot", "content": "a"}]}', "role 'robot'"),
        (b'{"messages": ["a"]}', "a message should look like"),
        (b'{"prompt": "\\ud83d"}', "surrogate"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named_by_number(line, message, tmp_path):
    good = b'{"prompt": "a"}'
    (tmp_path / "data.jsonl").write_bytes(b"\r\n".join([good, b"", line, good]))
    with pytest.raises(ValueError, match=f"data.jsonl, line 3: .*{message}"):
        conversations.read(tmp_path / "data.jsonl")
