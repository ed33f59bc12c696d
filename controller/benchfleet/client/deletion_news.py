"""Telling a subscriber of deletions, also of those that were made while it was away."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.jetstream import JetStreamError
from benchfleet.plumbing.private_files import write_private
from benchfleet.text import ranges
from benchfleet_proto import api, subjects
from benchfleet_proto.deletions import Deletion
from benchfleet_proto.messages import MALFORMED

LOOK_SECONDS = 1.0


class DeletionNews:
    def __init__(self, note: Path, tell: Callable[[Deletion], None]) -> None:
        """`note` is the file that keeps the key of the last deletion that was told."""
        self._note, self._tell = note, tell
        self._deleted: list[api.IdRange] = []
        self._last_told = ""
        self._seq, self._due = 0, 0.0
        with contextlib.suppress(OSError, UnicodeError):
            self._last_told = note.read_text()

    def __contains__(self, job: int) -> bool:
        """Whether the job is known to be deleted. Its result can still be delivered until it has been erased."""
        return ranges.contains(self._deleted, job)

    async def catch_up(self, nats: Client) -> None:
        if time.monotonic() < self._due:
            return
        found = await self._read(nats)
        self._deleted = ranges.merged(
            [*self._deleted, *(ids for one in found if not one.logs_only for ids in one.jobs)]
        )
        told = next((at + 1 for at, one in enumerate(found) if one.key == self._last_told), 0)
        for deletion in found[told:]:
            if deletion.jobs:
                self._tell(deletion)
            self._last_told = deletion.key
            with contextlib.suppress(OSError):
                write_private(self._note, deletion.key)
        self._due = time.monotonic() + LOOK_SECONDS

    async def _read(self, nats: Client) -> list[Deletion]:
        found, seq, query = [], self._seq, {"next_by_subj": subjects.DELETION_BEGUN}
        try:
            while message := await jetstream.get_message(nats, subjects.DELETIONS_STREAM, seq=seq + 1, **query):
                seq = message.seq
                with contextlib.suppress(*MALFORMED):
                    found.append(msgspec.json.decode(message.data, type=Deletion))
        except JetStreamError as error:
            if error.code != jetstream.NO_STREAM:
                raise
        self._seq = seq
        return found
