"""Cuts a byte stream into whole lines of bounded length, the same however the stream is split."""

import re

MAX_LINE_BYTES = 16 * 1024
OVERLAP_BYTES = 512
"""A longer line is read in pieces that overlap, so that no signature falls between two."""

_ESCAPE = 0x1B
_STRETCH_BYTES = 2048
_SHORT_LINE_BYTES = 32
_TERMINAL_CODE = re.compile(rb"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\([0-~]|\][^\x07\x1b\r\n]{0,512}(?:\x07|\x1b\\))")


def split_off_lines(data: bytes) -> tuple[bytes, bytes]:
    """The finished lines, and the unfinished rest. A carriage return ends a line, as progress bars need."""
    if len(data) <= MAX_LINE_BYTES and data.endswith(b"\n"):
        return data, b""
    pieces = []
    copied = start = 0
    while True:
        limit = start + MAX_LINE_BYTES
        end = data.rfind(b"\n", start, limit)
        end = max(end, data.rfind(b"\r", max(start, end), limit))
        if end >= 0:
            start = end + 1
        elif limit <= len(data):
            pieces.append(data[copied:limit])
            copied = start = limit - OVERLAP_BYTES
        else:
            return b"\r".join([*pieces, data[copied:start]]), data[start:]


def count_lines(lines: bytes) -> int:
    # `count` looks at each byte in turn. `replace` leaps from line to line, which is quicker unless they are short.
    if len(lines) <= _STRETCH_BYTES or lines.count(b"\n", 0, _STRETCH_BYTES) > _STRETCH_BYTES // _SHORT_LINE_BYTES:
        return lines.count(b"\n")
    return len(lines) - len(lines.replace(b"\n", b""))


def without_terminal_codes(lines: bytes) -> bytes:
    if _ESCAPE not in lines:
        return lines
    # `find` is many times quicker than the expression, so that sees only the stretches that hold a code.
    pieces: list[bytes | memoryview] = []
    done = 0
    while (start := lines.find(_ESCAPE, done)) >= 0:
        end = lines.find(b"\n", start + _STRETCH_BYTES) + 1 or len(lines)
        pieces += memoryview(lines)[done:start], _TERMINAL_CODE.sub(b"", lines[start:end])
        done = end
    return b"".join([*pieces, memoryview(lines)[done:]])
