"""A subscriber's note of its latest results, on its own disk.

An acknowledgement is lost if the subscriber or the broker is killed just after it was sent, and the broker then
delivers that result again. The note is written at once, and so tells such a repeat from a new result.
"""

import asyncio
import contextlib
import os
import struct
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from benchfleet.plumbing.private_files import locked, private_folder
from benchfleet_proto.errors import InputError

SLOTS = 4096
"""How many results are remembered. The file is a ring of that many entries."""
LOCK_SECONDS = 3.0
"""How long to wait for an earlier subscriber, which may just be ending."""
LOCK_POLL_SECONDS = 0.05

_ENTRY = struct.Struct("<QQ")
Mark = tuple[int, int]
"""A result's sequence number in its stream, and when it was stored. After a restore, the number alone may repeat."""


class HandledResults:
    def __init__(self, descriptor: int | None) -> None:
        self._descriptor = descriptor
        size = SLOTS * _ENTRY.size
        stored = b"" if descriptor is None else os.pread(descriptor, size, 0)
        self._ring: list[Mark] = list(_ENTRY.iter_unpack(stored.ljust(size, b"\0")))
        self._marks = set(self._ring)
        self._next = min(range(SLOTS), key=lambda slot: self._ring[slot][1])

    def __contains__(self, mark: Mark) -> bool:
        return mark in self._marks

    def add(self, mark: Mark) -> None:
        slot = self._next
        if self._descriptor is not None:
            with contextlib.suppress(OSError):  # On a full disk, the acknowledgement still counts.
                os.pwrite(self._descriptor, _ENTRY.pack(*mark), slot * _ENTRY.size)
        self._marks.discard(self._ring[slot])
        self._marks.add(mark)
        self._ring[slot], self._next = mark, (slot + 1) % SLOTS


@contextlib.asynccontextmanager
async def handled_results(path: Path, consumer: str, notice: Callable[[str], None]) -> AsyncIterator[HandledResults]:
    """Open the note, and keep any other subscriber on this host from the consumer meanwhile."""
    deadline = time.monotonic() + LOCK_SECONDS
    with contextlib.ExitStack() as held:
        descriptor = None
        while descriptor is None:
            try:
                descriptor = held.enter_context(locked(private_folder(path.parent) / path.name, wait=False))
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise InputError(
                        f"another process reads the consumer {consumer!r}, and each would get only some of the "
                        "results; stop it, or name another consumer"
                    ) from None
                await asyncio.sleep(LOCK_POLL_SECONDS)
            except OSError as error:
                notice(f"cannot keep notes in {path.parent} ({error.strerror}), so a kill may repeat some results")
                break
        yield HandledResults(descriptor)
