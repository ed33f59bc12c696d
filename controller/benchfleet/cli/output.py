"""Writing to the terminal. Text from jobs passes through `printable`, so that it cannot send control codes."""

import re
import sys
from collections.abc import Iterable, Sequence

import msgspec

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """One line, with control characters spelled out."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def print_json(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")
    sys.stdout.buffer.flush()


def say(text: str) -> None:
    """A line for the user on stderr, so that stdout holds only what was asked for."""
    print(printable(text), file=sys.stderr, flush=True)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Plain aligned columns, which `grep` and `awk` can read. Columns that are empty throughout are left out."""
    cells = [["" if cell is None else printable(cell) for cell in row] for row in rows]
    shown = [column for column in range(len(header)) if not cells or any(row[column] for row in cells)]
    lines = [[printable(title) for title in header], *cells]
    widths = {column: max(len(line[column]) for line in lines) for column in shown}
    return "\n".join("  ".join(line[column].ljust(widths[column]) for column in shown).rstrip() for line in lines)
