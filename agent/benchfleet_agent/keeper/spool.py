"""A step's output on disk: secrets masked, and the middle left out past the cap or on a full disk."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable

from benchfleet_agent.keeper.layout import write_all

MASK = b"***"
MAX_TAIL_BYTES = 8 * 2**20
"""Kept in memory once an attempt is past its cap, and shared among its steps."""
DISK_RETRY_SECONDS = 1.0
MIN_SECRET_LINE = 8


class Masker:
    """Holds back only what could be the start of a secret, so that whole lines pass at once."""

    def __init__(self, secrets: Iterable[str]) -> None:
        whole = {os.fsencode(secret) for secret in secrets if secret}
        # A key of several lines often comes out indented, or with other line ends.
        lines = {line.strip() for secret in whole for line in secret.splitlines()}
        self._secrets = sorted(whole | {line for line in lines if len(line) >= MIN_SECRET_LINE}, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._secrets))) if self._secrets else None
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        if not self._pattern:
            return data
        data, parts, position = self._held + data, [], 0
        undecided = self._undecided(data, 0)
        for match in self._pattern.finditer(data):
            if match.start() >= undecided:
                break
            parts += [data[position : match.start()], MASK]
            position = match.end()
            if position > undecided:
                undecided = self._undecided(data, position)
        self._held = data[undecided:]
        return b"".join([*parts, data[position:undecided]])

    def finish(self) -> bytes:
        held, self._held = self._held, b""
        return self._pattern.sub(MASK, held) if self._pattern else held

    def _undecided(self, data: bytes, start: int) -> int:
        """The first position from which the rest of `data` begins a secret."""
        first = len(data)
        for secret in self._secrets:
            position = data.find(secret[:1], max(start, len(data) - len(secret) + 1), first)
            while position >= 0 and not secret.startswith(data[position:]):
                position = data.find(secret[:1], position + 1, first)
            first = position if position >= 0 else first
        return first


class Allowance:
    """What one attempt's steps may still write."""

    def __init__(self, cap: int, steps: int) -> None:
        tails = min(cap // 2, MAX_TAIL_BYTES)
        self.head = cap - tails
        self.tail = max(1, tails // steps)


class Spool:
    """Only ever appended to, so that an offset that was shipped stays true. The tail is added when the step ends."""

    def __init__(self, path: str, allowance: Allowance, masker: Masker, on_error: Callable[[OSError], None]) -> None:
        self.length = 0
        self.dropped = 0
        self._path = path
        self._allowance = allowance
        self._masker = masker
        self._on_error = on_error
        self._descriptor: int | None = None
        self._tail = bytearray()
        self._gap = 0
        self._cause = ""
        self._retry_at = 0.0

    def write(self, data: bytes) -> None:
        self._store(self._masker.feed(data))

    def close(self) -> None:
        self._store(self._masker.finish())
        if self._tail and not self._append_tail():
            self.dropped += len(self._tail)
            self._tail.clear()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _store(self, data: bytes) -> None:
        room = self._allowance.head
        if self._tail and len(self._tail) < room and time.monotonic() >= self._retry_at:
            self._append_tail()
            room = self._allowance.head
        if data and not self._tail and room > 0 and self._append(data[:room]):
            data = data[room:]
        self._tail += data
        if (excess := len(self._tail) - self._allowance.tail) > 0:
            del self._tail[:excess]
            self._gap += excess
            self.dropped += excess

    def _append_tail(self) -> bool:
        cause = self._cause or "the log is over its cap"
        marker = f"\n[benchfleet: {self._gap} bytes left out here: {cause}]\n".encode() if self._gap else b""
        if not self._append(marker + self._tail):
            return False
        self._tail.clear()
        self._gap, self._cause = 0, ""
        return True

    def _append(self, data: bytes) -> bool:
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            write_all(self._descriptor, data)
        except OSError as error:
            if self._descriptor is not None:
                with contextlib.suppress(OSError):
                    os.ftruncate(self._descriptor, self.length)
            self._cause = "the node could not store them"
            self._retry_at = time.monotonic() + DISK_RETRY_SECONDS
            self._on_error(error)
            return False
        self.length += len(data)
        self._allowance.head -= len(data)
        return True
