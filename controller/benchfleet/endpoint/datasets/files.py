"""Reading a file of any size as numbered lines or JSON values, with only one of them in memory."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from benchfleet.text.logfiles import read_log
from benchfleet_proto.units import MIB

MAX_ROW_CHARACTERS = 64 * MIB

_GAP = re.compile(r"[\s\ufeff,]*")
_TOO_LONG = "it is over 64 MiB, the limit for one row"


class BadRow(Exception):
    """What is wrong with a row. The reader that knows the row's line adds it."""

    def __init__(self, problem: str, line: int = 0) -> None:
        super().__init__(problem)
        self.line = line


def read_pieces(path: Path) -> Iterator[str]:
    """The file's text in pieces, with plain line ends. It may be gzipped, or in UTF-16."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")(), translate=True)
    line = 1
    try:
        for data in read_log(path.absolute()):
            if line == 1 and b"\0" in data:
                raise BadRow("this is not a text file; export it as CSV or as JSON lines")
            piece = decoder.decode(data)
            line += piece.count("\n")
            yield piece
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise BadRow("it is not UTF-8 text; save the file as UTF-8", line) from None


def lines_of(pieces: Iterator[str]) -> Iterator[str]:
    """The lines, each with its line end."""
    rest, count = "", 0
    for piece in pieces:
        *lines, unfinished = piece.split("\n")
        if lines:
            lines[0], rest = rest + lines[0], ""
        count += len(lines)
        yield from (line + "\n" for line in lines)
        if len(rest := rest + unfinished) > MAX_ROW_CHARACTERS:
            raise BadRow(_TOO_LONG, count + 1)
    if rest:
        yield rest


class JsonValues:
    """The values of a file of JSON lines, or the items of one array, each with the line on which it starts."""

    def __init__(self, pieces: Iterator[str], in_array: bool) -> None:
        self._pieces, self._in_array = pieces, in_array
        self._text, self._at, self._line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def __iter__(self) -> Iterator[tuple[int, object]]:
        is_open = False
        while first := self._next_character():
            if self._in_array and first == "[]"[is_open]:
                is_open = not is_open
                self._at += 1
            else:
                yield self._line, self._value()
        if is_open:
            raise BadRow("the file ends before its array does; was it cut short?", self._line)

    def _next_character(self) -> str:
        while True:
            if gap := _GAP.match(self._text, self._at):
                self._advance(gap.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> object:
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No token holds a line break, so an error with one after it is not for want of more text.
                if self._text.find("\n", error.pos) >= 0 or not self._read_more():
                    raise BadRow(f"it is not valid JSON ({error.msg.removesuffix(' at')})", self._line) from None
            except (RecursionError, ValueError):
                raise BadRow("its JSON is nested too deeply, or has an endless number", self._line) from None
            else:
                self._advance(end)
                return value

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """At least double the unread text, so that a long value is parsed only a few times."""
        parts = [self._text[self._at :]]
        if (wanted := len(parts[0])) > MAX_ROW_CHARACTERS:
            raise BadRow(_TOO_LONG, self._line)
        for piece in filter(None, self._pieces):
            parts.append(piece)
            if (wanted := wanted - len(piece)) <= 0:
                break
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1
