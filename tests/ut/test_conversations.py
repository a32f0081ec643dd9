import gzip
import json
import random
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from tests.models import add_tokenizer
from vllm_volley import cli, conversations
from vllm_volley.conversations import files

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


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return conversations.read(tmp_path / name, **options)

    return read


def chat(*texts, system=None):
    """The user's and the assistant's turns, in alternation."""
    turns = [("system", system)] if system else []
    turns += zip(("user", "assistant") * len(texts), texts, strict=False)
    return [{"role": role, "content": text} for role, text in turns]


HI, CODE = '{"role": "user", "content": "Hi"}', "Fix this:\n  def f():\n    pass"
A, B = '{"prompt": "a"}', '{"prompt": "b"}'
CSV = f'id,prompt,answer\n1,"Hello, world",Hi\n2,"{CODE}",ok\n'
TSV = f'id\tprompt\tanswer\n1\tHello, world\tHi\n2\t"{CODE}"\tok\n'
TABLES = {
    "export.csv": CSV,
    "export.tsv": TSV,
    "EXPORT.CSV": CSV,
    "export.csv.gz": gzip.compress(CSV.encode()),
    "semicolons.csv": TSV.replace("\t", ";"),
    "tabs.csv": TSV,
    "byte-order-mark.csv": f'\ufeffprompt,answer\n"Hello, world",Hi\n"{CODE}",ok',
    "utf-16.tsv": TSV.encode("utf-16"),
    "capitals.csv": CSV.replace("prompt,answer", "Prompt,ANSWER"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "spaces.csv": f'id , prompt , answer\n1, "Hello, world", Hi \n2, "{CODE}", ok\n',
    "empty-rows.csv": "\n" + CSV.replace("Hi\n", "Hi\n\n  \n") + ",,\n,,\n",
    "empty-last-column.csv": f'prompt,answer,\n"Hello, world",Hi,\n"{CODE}",ok,\n',
    "unnamed-index.csv": CSV.removeprefix("id"),
    "two-exports.csv": CSV.replace("Hi\n", "Hi\nid,prompt,answer\n"),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_its_prompts_with_their_answers(name, read):
    assert read(name, TABLES[name]) == [chat("Hello, world", "Hi"), chat(CODE, "ok")]


LAYOUTS = {
    "batch": (
        '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", '
        f'"body": {{"model": "m", "messages": [{HI}]}}}}',
        chat("Hi"),
    ),
    "trl": (
        f'{{"prompt": [{HI}], "completion": [{{"role": "assistant", "content": "Yo"}}]}}',
        chat("Hi", "Yo"),
    ),
    "lists": ('[{"content": "Hi", "role": "user"}]', chat("Hi")),
    "null prompt": ('{"prompt": null, "question": "Hi"}', chat("Hi")),
    "capitals": ('{"prompt": "Hi", "Response": "Yo"}', chat("Hi", "Yo")),
    "alpaca": ('{"instruction": "Add", "input": "1 2", "output": 3}', chat("Add\n\n1 2", "3")),
    "dolly": (
        '{"instruction": "When?", "context": "It opened in 1998.", "response": "1998"}',
        chat("When?\n\nIt opened in 1998.", "1998"),
    ),
    "squad": (
        '{"question": "When?", "context": "It began in 2000.", "answers": {"text": ["2000"]}}',
        chat("When?\n\nIt began in 2000.", "2000"),
    ),
    "orca": (
        '{"system_prompt": "pirate", "question": "Hi", "response": "Arr"}',
        chat("Hi", "Arr", system="pirate"),
    ),
    "system beside messages": (
        f'{{"system": "pirate", "messages": [{HI}]}}',
        chat("Hi", system="pirate"),
    ),
    "system beside sharegpt": (
        '{"system": "pirate", "conversations": [{"from": "human", "value": "Hi"}]}',
        chat("Hi", system="pirate"),
    ),
    "history": (
        '{"instruction": "Go on", "system": "pirate", "history": [["a", "b"]], "output": "x"}',
        chat("a", "b", "Go on", "x", system="pirate"),
    ),
    "missing answer": ('{"prompt": "Hi", "answer": NaN}', chat("Hi")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_record_keeps_its_context_system_prompt_history_and_answer(layout, read, capsys):
    record, expected = LAYOUTS[layout]
    assert read("data.jsonl", f"{record}\n{record}\n") == [expected] * 2
    assert ("ignoring" in capsys.readouterr().err) == (layout == "batch")  # Its "model".


def test_each_ignored_field_is_named_once(read, capsys):
    record = {"id": 1, "blank": None, "messages": [ASKED | {"weight": 1}], "answer": "42"}
    assert read("data.jsonl", lines(record)) == [[ASKED]] * 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("data.jsonl: ignoring 'messages[].weight', 'id', 'answer'.")


def test_tools_and_their_calls_reach_the_chat_template(read, tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "w3", "arguments": '{"a": "w4"}'}}
    messages = [
        {"role": "user", "content": "w2"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "w5"},
        {"role": "assistant", "content": "w6"},
    ]
    record = {"messages": messages, "tools": [{"type": "function", "function": {"name": "w1"}}]}
    (conversation,) = read("tools.jsonl", json.dumps(record))
    tokenizer = AutoTokenizer.from_pretrained(add_tokenizer(tmp_path))
    tokenizer.chat_template = (
        "{{ tools[0].function.name }} {% for m in messages %}{{ m.content }} "
        "{% for c in m.tool_calls %}{{ c.function.name }} {{ c.function.arguments.a }} "
        "{% endfor %}{% endfor %}"
    )
    question = conversations.question(conversation)
    assert conversations.tokenize(tokenizer, question) == [1, 2, 3, 4, 5]
    assert conversation[-1] == messages[-1]


ODD_BUT_CLEAR = {
    "data.jsonl.gz": gzip.compress(f"{A}\n{B}\n".encode()),
    "lines.json": f"{A}\n{B}\n",
    "list.jsonl": f"[{A}, {B}]",
    "lines.txt": f"{A}\n{B}\n",
    "strings.json": '["a", "b"]',
    "strings.jsonl": '"a"\n"b"\n',
    "indented.jsonl": '{\n  "prompt": "a"\n}\n{\n  "prompt": "b"\n}',
    "commas.jsonl": f"{A},\n{B},\n",
    "last-comma.json": f"[{A},\n{B},\n]",
    "nan.jsonl": f'{{"prompt": "a", "score": NaN}}\n{B}',
    "one-column.csv": "prompt\na\nb\n",
    "no-header.csv": "a\nb\n",
    "prompts.md": "a\nb\n",
}


@pytest.mark.parametrize("name", ODD_BUT_CLEAR)
def test_a_file_with_only_one_meaning_is_read(name, read):
    assert read(name, ODD_BUT_CLEAR[name]) == [chat("a"), chat("b")]


@pytest.mark.parametrize("seed", range(4))
def test_json_reads_the_same_wherever_a_chunk_ends(seed, read, monkeypatch):
    rng = random.Random(seed)
    texts = ["a" + "".join(rng.choices('[]{},"\\\n é😀', k=rng.randrange(40))) for _ in range(30)]
    records = [rng.choice([text, {"prompt": text, "n": -1.5e9}, chat(text)]) for text in texts]
    for chunk in range(1, 60, 7):
        monkeypatch.setattr(files, "CHUNK", chunk)
        for indent in (None, 1):
            each = "\n".join(json.dumps(record, indent=indent) for record in records)
            for content in (each, json.dumps(records, indent=indent)):
                assert read("data.json", content) == list(map(chat, texts))
            with pytest.raises(ValueError, match=f"line {each.count(chr(10)) + 2}: .*not valid"):
                read("data.json", each + "\n{oops}")


def test_parquet_gives_text_and_message_columns(tmp_path):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    rows = [{"prompt": CODE, "answer": "ok", "messages": None}, {"messages": [ASKED, TOLD]}]
    parquet.write_table(arrow.Table.from_pylist(rows * 50), path := tmp_path / "prompts.parquet")
    assert conversations.read(path) == [chat(CODE, "ok"), [ASKED, TOLD]] * 50
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="not a whole Parquet file"):
        conversations.read(path)


IMAGE = '[{"type": "text", "text": "What?"}, {"type": "image_url", "text": null}]'
REFUSED = {
    "prompts.yaml": ("- prompt: Hello\n- prompt: |\n    two\n    lines\n", ".yaml files are not"),
    "book.xlsx": (b"PK\x03\x04", ".xlsx files are not read"),
    "strings.txt": ('["first prompt", "second prompt"]\n', "line 1: this is a JSON list"),
    "table.txt": (TSV, "line 1: this is a table's header"),
    "latin-1.txt": (b"tea\ncaf\xe9\n", "line 2: this is not UTF-8"),
    "lfs.txt": ("version https://git-lfs.github.com/spec/v1\noid sha256:ab\n", "Git LFS pointer"),
    "lfs.parquet": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "msg_per_line.jsonl": (
        '{"role": "user", "text": "Hi"}\n{"role": "assistant", "text": "Yo"}\n',
        "line 2: this is one message, not a conversation",
    ),
    "image.jsonl": (
        f'{{"messages": [{{"role": "user", "content": {IMAGE}}}]}}',
        "'image_url' holds no text",
    ),
    "embeddings.jsonl": (
        '{"custom_id": "1", "url": "/v1/embeddings", "body": {"input": "a"}}',
        "generates no text",
    ),
    "cut.json": (f"[{A},\n{B},\n", "the file was cut short"),
    "cut.jsonl.gz": (gzip.compress(f"{A}\n{B}\n".encode())[:-12], "not a whole gzip file"),
    "pairs.jsonl": ('["a", "b"]\n["c", "d"]\n', "line 2: this is a second list"),
    "deep.json": ('{"a": ' * 5000 + "1" + "}" * 5000, "nested too deeply|has no prompt"),
    "deep-list.json": ("[" * 5000 + "]" * 5000, "nested too deeply|a message should"),
    "fenced.jsonl": (f"```json\n{A}\n```\n", "line 1: this record is not valid JSON"),
    "title.csv": (f"My prompts\n\n{CSV}", 'the first row names no "prompt" column'),
    "header-only.csv": ("id,prompt\n", "holds no prompts"),
    "unquoted.csv": ("prompt,answer\nHello, world,Hi\n", "line 2: this row has 3 cells"),
    "open-quote.csv": ('prompt\na\n"b\nc\n', "line 3: the quotes in '\"b' do not pair up"),
    "empty-cell.csv": (CSV + "3,,ok\n", "line 6: the prompt is empty"),
    "twice.csv": ("prompt,prompt\na,b\n", "two columns are named 'prompt'"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_rightly_is_refused_with_the_cause(name, read, tmp_path, capsys):
    content, cause = REFUSED[name]
    with pytest.raises(ValueError, match=f"{name}.*({cause})"):
        read(name, content)
    assert cli.main(["bench", "model", "--prompts", str(tmp_path / name)]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith(f"volley bench: {tmp_path / name}")


def write_500_megabytes(path):
    """What a reader would get from it is that large. On disk it is sparse or compressed."""
    prompt, size = "word " * 200, 500 << 20
    record = json.dumps({"prompt": prompt})
    if path.suffix == ".parquet":
        parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
        column = arrow.DictionaryArray.from_arrays([0] * (size // len(prompt)), [prompt])
        parquet.write_table(arrow.table({"prompt": column}), path, store_schema=False)
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(f"{record}\n".encode() * 1100) * 500)
    else:
        starts = {".json": "[" + f"{record}," * 999, ".jsonl": f"{record}\n" * 999}
        with path.open("w") as file:
            file.write(starts.get(path.suffix, "prompt\n" + f"{prompt}\n" * 999))
            file.truncate(size)


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".jsonl.gz", ".csv", ".txt", ".parquet"])
def test_memory_follows_the_prompts_that_are_kept(suffix, tmp_path):
    write_500_megabytes(path := tmp_path / f"large{suffix}")
    # The plot's name stops the command once it has read the prompts, before an engine starts.
    program = "from vllm_volley import cli; cli.main(); print(open('/proc/self/status').read())"
    arguments = ["bench", "model", "--prompts", path, "--limit", "8", "--plot", tmp_path / "a.txt"]
    run = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True)
    assert b"Cannot draw" in run.stderr
    peak_kilobytes = int(run.stdout.split(b"VmHWM:")[1].split()[0])
    assert peak_kilobytes < 290_000


RIVER, LAKE = "Name a river.", "Name a lake."
IN_A_CELL = json.dumps([{"role": "user", "content": RIVER}]).replace('"', '""')


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("joined.csv", f"\ufeffprompt,n\n{RIVER},1\n\ufeffprompt,n\n{LAKE},2\n", [RIVER, LAKE]),
        (
            "joined.jsonl",
            f'\ufeff{{"prompt":"{RIVER}"}}\n\ufeff{{"prompt":"{LAKE}"}}',
            [RIVER, LAKE],
        ),
        ("joined.txt", f"\ufeff{RIVER}\n\ufeff{LAKE}\n", [RIVER, LAKE]),
        ("messages.csv", f'prompt\n"{IN_A_CELL}"\n', [RIVER]),
        ("other-json.csv", 'prompt\n"[1, 2]"\n', ["[1, 2]"]),
        ("excel.csv", f"sep=|\nprompt|n\n{RIVER}|1\n", [RIVER]),
        ("code.tsv", 'prompt\tn\n"if a:\n\tb"\t1\n', ["if a:\n\tb"]),
        ("prose.txt", "Question, if I may\n", ["Question, if I may"]),
        ("zero.jsonl", '{"instruction": "Add one.", "input": 0}', ["Add one.\n\n0"]),
        ("false.jsonl", '{"instruction": "Negate.", "input": false}', ["Negate.\n\nfalse"]),
        ("turns.jsonl", json.dumps({"question_id": 1, "turns": [RIVER, "Another."]}), [RIVER]),
    ],
)
def test_a_file_as_people_save_it_gives_its_prompts(name, text, prompts, tmp_path):
    (tmp_path / name).write_text(text)
    assert [it[0]["content"] for it in conversations.read(tmp_path / name)] == prompts


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.tsv",
            'prompt\tn\n"Call a cab\t1\nWho?\t2\n12"\t3\n',
            """line 2: a quote in '"Call a cab""",
        ),
        (
            "a.tsv",
            'prompt\tn\nA\t1\n"Hi" in French?\t2\n',
            """line 3: the quotes in '"Hi" in French""",
        ),
        ("a.txt", f"Question ID,Question,Answer\n1,{RIVER},Nile\n", "End the file's name in .csv"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_with_its_line(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        conversations.read(tmp_path / name)
