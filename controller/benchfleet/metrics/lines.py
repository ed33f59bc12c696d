"""From bytes in any pieces to clean lines, with the same lines however the bytes were split."""

import re
from collections.abc import Iterable, Iterator

MAX_LINE_BYTES = 64 * 1024
"""The rest of a longer line is not read."""

_NO_BREAK_SPACE = "\xa0".encode()
"""Output that was pasted from a web page has them."""
_ESCAPE = 0x1B
_TERMINAL_CODE = re.compile(rb"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b\n]*+(?:\x07|\x1b\\)|[()][0-9A-B])")
# Open MPI tags each write, so a row that is printed in parts has tags inside it too.
_MPI_TAG = re.compile(r"(?:\[[\w.,:@-]{1,80}+\]){1,2}<std(?:out|err)>:")
_PREFIX = re.compile(
    r"""(?:\s*+(?:
        [\w.-]++(?<=\d)\ ++\|(?=\ |$)                                    # docker compose
      | \[(?:[A-Za-z_]*+\ ?\d++)\]:?                                     # torchrun, MPICH
      | (?:\d++|[a-z][a-z._-]*+\d[\w.-]*+):(?=\s|$)                      # srun --label, pdsh
      | \([\w.:-]++\ pid=\d++[^)]*+\)                                    # Ray, vLLM
      | \[pod/[^\]\s]++\]                                                # kubectl logs --prefix
      | \[?\d{4}-\d\d-\d\d[T\ ]\d\d:\d\d:\d\d(?:[.,]\d++)?(?:Z|[-+]\d\d:?\d\d)?\]?(?=\s|$)
    )){1,4}""",
    re.VERBOSE | re.ASCII,
)


class LineBlocks:
    """Cuts a stream into blocks of whole lines. A carriage return ends a line, as progress bars mean it to."""

    __slots__ = ("_unfinished",)

    def __init__(self) -> None:
        self._unfinished = bytearray()

    @property
    def is_mid_line(self) -> bool:
        return bool(self._unfinished)

    def feed(self, data: bytes) -> Iterable[bytes]:
        if not self._unfinished and len(data) <= MAX_LINE_BYTES and data.endswith(b"\n"):
            return (_cleaned(data.replace(b"\r", b"\n")),)
        return self._cut(data)

    def _cut(self, data: bytes) -> Iterator[bytes]:
        # No line inside a piece of this size can be too long, so only a line that spans pieces needs measuring.
        for offset in range(0, len(data), MAX_LINE_BYTES):
            piece = data[offset : offset + MAX_LINE_BYTES].replace(b"\r", b"\n")
            room = MAX_LINE_BYTES - len(self._unfinished)
            first = piece.find(b"\n")
            if first < 0:
                self._unfinished += piece[:room]
                continue
            end = piece.rfind(b"\n") + 1
            block = b"".join((self._unfinished, piece[: min(first, room)], memoryview(piece)[first:end]))
            self._unfinished = bytearray(piece[end:])
            yield _cleaned(block)


def _cleaned(block: bytes) -> bytes:
    if _NO_BREAK_SPACE[-1] in block:
        block = block.replace(_NO_BREAK_SPACE, b" ")
    return _TERMINAL_CODE.sub(b"", block) if _ESCAPE in block else block


def decode(line: bytes) -> str:
    return line.decode(errors="replace").lstrip("\ufeff")


def without_prefix(line: str) -> str:
    """The line as the tool printed it, before a launcher put a rank, a host or a time in front."""
    if "]<std" in line:
        line = _MPI_TAG.sub("", line)
    prefix = None if line.startswith((":", "|", "#")) else _PREFIX.match(line)
    return (line[prefix.end() :] if prefix else line).strip()
