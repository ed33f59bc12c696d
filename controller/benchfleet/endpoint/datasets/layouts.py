"""Telling JSON, a table and plain text apart by their content, and reading each as records of named fields."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from benchfleet.endpoint.datasets.files import MAX_ROW_CHARACTERS, BadRow, JsonValues, lines_of, read_pieces

HEAD_LINES = 20
INPUT_FIELDS = ("inputlength", "requesttokens", "contexttokens")  # Mooncake's, BurstGPT's and Azure's
OUTPUT_FIELDS = (
    "outputlength",
    "responsetokens",
    "generatedtokens",
    "outputtokens",
    "outputlen",
    "maxtokens",
    "maxcompletiontokens",
)
PROMPT_FIELDS = ("prompt", "textinput", "text", "question")
THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.'\s])\d{3}(?:\1\d{3})*")

Record = dict[str, Any]
"""A row's fields, by `field_name`."""

_SEPARATORS = ",;\t|"
_TRACE_COLUMNS = frozenset((*INPUT_FIELDS, *OUTPUT_FIELDS[:3]))
_OBJECT = re.compile(r"""\{\s*["']""")
_LINE_OF_JSON = re.compile(r"""\{\s*["']|"\w+"\s*:|[][{},]+$""")
_MESSAGE_LIST = re.compile(r'\[\s*\{\s*"(?:role|content|from)"')
_ARRAY = re.compile(r'\[\s*(?:\{\s*"|\[\s*\{|"[^\n]*"\s*[,\]]|\]\s*$)')
_NUMBER_CELL = re.compile(r'\s*"?\d[\d.:/ TZ+-]*"?\s*')


@lru_cache(maxsize=1024)
def field_name(written: str) -> str:
    """The name in lower case, less its spaces and marks, so that `Request tokens` equals `request_tokens`."""
    return re.sub(r"[\W_]", "", written.lower())


def read_records(path: Path) -> Iterator[tuple[int, Record]]:
    """Each row with its line. Empty rows are left out."""
    pieces = read_pieces(path)
    start = next(pieces)
    pieces, head = itertools.chain([start], pieces), start.split("\n", HEAD_LINES * 10)[: HEAD_LINES * 10]
    filled, start = [line.strip() for line in head if line.strip()][:HEAD_LINES], start.lstrip()
    if _is_json(start, filled):
        values = JsonValues(pieces, in_array=bool(_ARRAY.match(start)) and not _MESSAGE_LIST.match(start))
        return ((line, _record_of(value, line)) for line, value in values)
    if header := _find_header(head):
        above, separator = header
        return _table(lines_of(pieces), above, separator, _thousands_mark(head[above:], separator))
    if sum(map(_is_row_of_numbers, filled)) * 2 > len(filled):
        raise BadRow(
            "this looks like a table, but no header names its columns as BurstGPT does (Timestamp, Request tokens, "
            "Response tokens) or as Azure does (TIMESTAMP, ContextTokens, GeneratedTokens)"
        )
    lines = enumerate((line.strip().lstrip("\ufeff") for line in lines_of(pieces)), start=1)
    return ((number, {"prompt": line}) for number, line in lines if line)


def _is_json(start: str, lines: list[str]) -> bool:
    """Also true of JSON that is damaged, so that its bad row is named and its lines are not sent as prompts."""
    if sum(bool(_LINE_OF_JSON.match(line)) for line in lines) * 2 >= len(lines) or all(map(_is_json_string, lines)):
        return True
    return bool(_ARRAY.match(start) or _OBJECT.match(start)) and not _is_json_in_a_sentence(lines[0])


def _is_json_in_a_sentence(line: str) -> bool:
    try:
        return line[json.JSONDecoder().raw_decode(line)[1] :].lstrip(" .,:")[:1].isalpha()
    except (ValueError, RecursionError):
        return False


def _is_json_string(line: str) -> bool:
    try:
        return line.startswith('"') and isinstance(json.loads(line), str)
    except ValueError:
        return False


def _is_row_of_numbers(line: str) -> bool:
    cells = re.split(f"[{_SEPARATORS}]", line)
    return sum(bool(_NUMBER_CELL.fullmatch(cell)) for cell in cells) >= max(2, len(cells) / 2)


def _record_of(value: object, line: int) -> Record:
    match value:
        case {"body": dict(fields)} | dict(fields):  # the first is a line of OpenAI's batch files
            return {field_name(name): field for name, field in fields.items() if field is not None}
        case str():
            return {"prompt": value}
        case list():
            return {"messages": value}
    raise BadRow("it is not a JSON object", line)


def _find_header(head: list[str]) -> tuple[int, str] | None:
    """How many lines stand above a table's header, and the separator of its cells."""
    for above, line in enumerate(head):
        for separator in _SEPARATORS:
            names = [field_name(cell) for cell in line.split(separator, 100)[:100] if len(cell) < 100]
            # A sentence may start with "Question," or mention "output length," too.
            has_prompts = not above and ("prompt" in names or (" " not in line and set(names) & set(PROMPT_FIELDS)))
            is_trace = len(set(names) & {"timestamp", *_TRACE_COLUMNS}) > 1
            if len(names) > 1 and (has_prompts or is_trace):
                return above, separator
    # A lone column of prompts has no separator, and its commas are text.
    return (0, "\x1f") if head[0].strip(' "').lower() == "prompt" else None


def _thousands_mark(lines: list[str], separator: str) -> str:
    """The mark that a spreadsheet has put between the thousands of the timestamps, if any.

    `1.028` alone could be a fraction. It is not where every timestamp fits groups of three, and one has no mark or a
    count of tokens has the same mark.
    """
    with contextlib.suppress(csv.Error):
        names, *rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        cells = [pair for row in rows for pair in zip(map(field_name, names), map(str.strip, row), strict=False)]
        times = [text for name, text in cells if name == "timestamp" and text]
        marks = {grouped[1] for text in times if (grouped := THOUSANDS.fullmatch(text))}
        if len(marks) == 1 and all(THOUSANDS.fullmatch(text) or re.fullmatch(r"\d{1,3}", text) for text in times):
            mark = marks.pop()
            is_in_counts = any(
                mark in text and THOUSANDS.fullmatch(text) for name, text in cells if name in _TRACE_COLUMNS
            )
            if (
                mark not in ".,"
                or mark == separator
                or is_in_counts
                or (separator == ";" and any(map(str.isdigit, times)))
            ):
                return mark
    return ""


def _table(lines: Iterator[str], above: int, separator: str, thousands_mark: str) -> Iterator[tuple[int, Record]]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    reader = csv.reader(itertools.islice(lines, above, None), delimiter=separator, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        header = next(reader)
        names = list(map(field_name, header))
        line = above + reader.line_num + 1
        for cells in reader:
            if any(map(str.strip, cells[len(names) :])):
                raise BadRow(f"it has {len(cells)} cells, and the header has {len(names)}", line)
            record = {name: text for name, cell in zip(names, cells, strict=False) if (text := cell.strip())}
            if thousands_mark and "timestamp" in record:
                record["timestamp"] = record["timestamp"].replace(thousands_mark, "")
            # The header comes again where files were joined.
            if record and cells[1:] != (header[1:] or None):
                yield line, record
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise BadRow(f"its quotes do not pair up ({error})", line) from None
