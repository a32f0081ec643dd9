"""Splits a file into records, one at a time. The file's name gives its format."""

import csv
import gzip
import io
import itertools
import json
import re
import sys
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..disk import LFS_POINTER
from .records import from_cell, is_message, names_a_prompt

# By suffix. Any other name means plain text.
FORMATS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
    ".tsv": "tsv",
}
# Formats that would turn into nonsense as plain text.
UNREAD = re.compile(
    r"\.(7z|arrow|bz2|docx?|feather|html?|ods|pdf|pkl|rtf|tar|tgz|toml|xlsx?|xml|xz|ya?ml|zip|zst)"
)
# Files that were joined have one where each began.
BOM = "\ufeff"
# How much is parsed at a time. More is a little faster, and holds more that may not be kept.
CHUNK, PARQUET_ROWS = 1 << 16, 64

# No prompt starts as {"... or [{"..., so such a file is JSON even if its name says nothing.
_JSON_RECORD = re.compile(r'\s*(\[\s*)*\{\s*"')
_JSON_GAP = re.compile(rf"[\s,{BOM}]+")
# First lines that show a file to be other than plain text, which is then refused.
_JSON_STRINGS = re.compile(r'\[\s*(".*"\s*[],])?')
_HEADER = re.compile(r'[\w" ]*([,;\t](?! )[\w" ]*)+')  # Prose has a space after a comma.
# Excel's way to name a table's delimiter.
_SEP = re.compile(r'"?sep=(.)"?\s*')

# Each record, after its place in the file, such as "line 3".
Parsed = Iterator[tuple[str, Any]]


class Record(NamedTuple):
    format: str
    place: str
    value: Any


class BadFile(ValueError):
    def __init__(self, problem: str, place: str = "") -> None:
        super().__init__(problem)
        self.place = place


def records(path: Path) -> Generator[Record, None, None]:
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    kind = FORMATS.get(suffix, "text")
    if UNREAD.fullmatch(suffix):
        raise BadFile(f"{suffix} files are not read. Give it as JSONL, CSV or plain text")
    try:
        with path.open("rb") as stored:
            if stored.peek().startswith(LFS_POINTER):
                raise BadFile("this is a Git LFS pointer, not the data. Run `git lfs pull`")
            file: Any = gzip.open(stored) if name.endswith(".gz") else stored  # noqa: SIM115
            if kind != "parquet":
                start = file.peek(io.DEFAULT_BUFFER_SIZE)
                encoding = json.detect_encoding(start)
                if _JSON_RECORD.match(start.decode(encoding, "ignore")):
                    kind = "json"
                # A byte that is not UTF-8 is refused with its record, whose line is then known.
                file = io.TextIOWrapper(file, encoding, "surrogateescape")
            for place, value in _PARSERS[kind](file):
                yield Record(kind, place, value)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadFile(f"this is not a whole gzip file ({error}). Copy it again") from None
    except UnicodeDecodeError as error:
        raise BadFile(f"this is not {error.encoding.upper()}. Save the file as UTF-8") from None
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror or error}.") from None


def _lines(file: IO[str]) -> Iterator[str]:
    return (line.removeprefix(BOM) for line in file)


def _text(file: IO[str]) -> Parsed:
    lines = ((f"line {number}", line.strip()) for number, line in enumerate(_lines(file), 1))
    for index, (place, line) in enumerate(it for it in lines if it[1]):
        if index == 0 and _JSON_STRINGS.fullmatch(line):
            raise BadFile("this is a JSON list, not a prompt. End the file's name in .json", place)
        if index == 0 and _HEADER.fullmatch(line) and names_a_prompt(re.split('[,;\t"]', line)):
            raise BadFile("this is a table's header. End the file's name in .csv or .tsv", place)
        yield place, line


def _json(file: IO[str]) -> Parsed:
    """Each top-level value, or each item of a top-level list. A list of messages is one record.

    Python's decoder parses each one. ijson would do the streaming too, but it refuses the NaN that
    `json.dumps` writes and a comma after a record, and it gives no line numbers.
    """
    decode = json.JSONDecoder().raw_decode
    # `text[at:]` has been read but not parsed, and starts on `line`.
    text, at, line = "", 0, 1
    # The place of the open list's bracket, and that list's messages if it is a conversation.
    opened, messages = "", list[Any]()
    # Whether a list has held whole records. Another after it could be [prompt, answer] pairs.
    has_listed = False
    while True:
        end, place = at + 1, f"line {line}"
        if gap := _JSON_GAP.match(text, at):
            end = gap.end()
        elif text.startswith("]" if opened else "[", at):
            if has_listed and not opened:
                raise BadFile("this is a second list. Give one list, or one record a line", place)
            if messages:
                yield opened, messages
            opened, messages = "" if opened else place, []
        else:
            try:
                value, end = decode(text, at)
            except json.JSONDecodeError as error:
                # An error on the last line that was read may only mean that the record goes on.
                if "\n" not in text[error.pos :] and (
                    more := file.read(max(CHUNK, len(text) - at))
                ):
                    text, at = text[at:] + more, 0
                    continue
                if at == len(text):
                    break
                where = line + text.count("\n", at, error.pos)
                problem = f"this record is not valid JSON ({error.msg}: line {where})"
                raise BadFile(f"{problem}. Correct or remove it", place) from None
            if opened and (messages or is_message(value)):
                messages.append(value)
            else:
                has_listed |= bool(opened)
                yield place, value
        at, line = end, line + text.count("\n", at, end)
    if opened:
        raise BadFile("the list is never closed, so the file was cut short. Copy it again", opened)


def _table(file: IO[str], delimiters: str) -> Parsed:
    """Of `delimiters`, it takes the one that gives the header a column of prompts."""
    csv.field_size_limit(sys.maxsize)
    lines = _lines(file)
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    number, first = next(filled, (1, ""))
    if named := _SEP.fullmatch(first):
        delimiters, (number, first) = named[1], next(filled, (number + 1, ""))
    titled = (
        delimiter
        for delimiter in delimiters
        if names_a_prompt(next(csv.reader([first], delimiter=delimiter, skipinitialspace=True), []))
    )
    delimiter = next(titled, None)
    rows = _rows(itertools.chain([first], lines), delimiter or delimiters[0], number)
    if delimiter is None:
        yield from _untitled_column(rows, has_columns=";" in first or "\t" in first)
        return
    place, header = next(rows)
    while not header[-1]:
        header.pop()
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise BadFile(f"two columns are named {repeated[0]!r}. Rename one", place)
    for place, cells in rows:
        if cells[: len(header)] == header:  # Two exports were joined.
            continue
        if len(cells) < len(header) or any(cells[len(header) :]):
            problem = f"this row has {len(cells)} cells, and the header has {len(header)}"
            fix = f"Put double quotes round any text that holds {delimiter!r} or a line break"
            raise BadFile(f"{problem}. {fix}", place)
        yield place, {name: from_cell(cell) for name, cell in zip(header, cells, strict=False)}


def _rows(lines: Iterator[str], delimiter: str, first_line: int) -> Parsed:
    lines, raw = itertools.tee(lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line, escape = first_line, 'Put the cell in double quotes, and write each " inside it as ""'
    try:
        for row in reader:
            spanned = list(itertools.islice(raw, first_line + reader.line_num - line))
            # Many tools write TSV with no quoting at all, and then each of these lines is a row.
            if (
                delimiter == "\t"
                and row[1:]
                and spanned[1:]
                and {it.count("\t") for it in spanned} == {len(row) - 1}
            ):
                problem = (
                    f"a quote in {spanned[0].strip()[:40]!r} runs on over lines that look like rows"
                )
                raise BadFile(f"{problem}. {escape}, or give the file as JSONL", f"line {line}")
            if any(cells := [cell.strip() for cell in row]):
                yield f"line {line}", cells
            line += len(spanned)
    except csv.Error as error:
        problem = f"the quotes in {next(raw).strip()[:40]!r} do not pair up ({error})"
        raise BadFile(f"{problem}. {escape}", f"line {line}") from None


def _untitled_column(rows: Parsed, has_columns: bool) -> Parsed:
    """A table needs no header if it has just one column."""
    for index, (place, cells) in enumerate(rows):
        if has_columns or any(cells[1:]) or names_a_prompt(cells):
            raise BadFile(
                'the first row names no "prompt" column. Make the header the first row, or end '
                "the file's name in .txt if each line is a prompt"
            )
        if index == 0:
            print(f"The table has no header, so {cells[0][:60]!r} is a prompt.", file=sys.stderr)
        yield place, from_cell(cells[0])


def _parquet(file: IO[bytes]) -> Parsed:
    try:
        import pyarrow.parquet
    except ImportError:
        raise BadFile("reading Parquet needs pyarrow. Run: pip install pyarrow") from None
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=CHUNK, pre_buffer=False)
        rows = (row for batch in table.iter_batches(PARQUET_ROWS) for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise BadFile(f"this is not a whole Parquet file ({error}). Copy it again") from None


_PARSERS: dict[str, Any] = {
    "text": _text,
    "json": _json,
    "csv": lambda file: _table(file, ",;\t"),
    "tsv": lambda file: _table(file, "\t"),
    "parquet": _parquet,
}
