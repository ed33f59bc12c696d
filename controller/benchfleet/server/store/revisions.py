"""Records that `reparse` has changed. They have a stream of their own, so that subscribers get one result for a job.

The stream keeps every revision, and the index lays a job's latest over its result. No decision of the scheduler rests
on a revision, so they need no place in the journal.
"""

import asyncio
from collections.abc import Callable, Sequence

import msgspec
from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.appender import Appender
from benchfleet.bus.jetstream import JetStreamError
from benchfleet.server.store.index import Index
from benchfleet_proto import subjects
from benchfleet_proto.connection import BUS_ERRORS
from benchfleet_proto.errors import InputError
from benchfleet_proto.record import JobRecord


class Revisions:
    def __init__(
        self,
        nats: Client,
        index: Index,
        end_term: Callable[[Exception], None],
        on_stored: Callable[[list[JobRecord]], None],
    ) -> None:
        self.turn = asyncio.Lock()
        """Held from reading records until their revisions are stored, so that none is made from a stale record."""
        self._nats, self._index, self._end_term, self._on_stored = nats, index, end_term, on_stored
        self._appender = Appender(nats)

    async def store(self, records: Sequence[JobRecord]) -> None:
        """Returns once the stream and the index both have them."""
        if not records:
            return
        try:
            await self._append(records)
        except (*BUS_ERRORS, JetStreamError) as error:
            # Some may be stored, and the next term's index reads those.
            self._end_term(error)
            raise
        self._on_stored(list(records))

    async def _append(self, records: Sequence[JobRecord]) -> None:
        last = await self._index.catch_up_on_revisions(self._nats)
        messages = [
            (
                f"{subjects.REVISIONS}.{record.id}",
                msgspec.json.encode(record),
                f"{subjects.NUMBER_HEADER}: {seq + 1}\r\nNats-Expected-Last-Sequence: {seq}",
            )
            for seq, record in enumerate(records, start=last)
        ]
        try:
            await self._appender.append_all(messages)
        except JetStreamError as error:
            if not jetstream.lacks_room(error):
                raise
            await self._index.catch_up_on_revisions(self._nats)
            raise InputError(
                f"the broker has no room for the new metrics ({error}); raise its max_file_store"
            ) from error
        self._index.add(subjects.REVISIONS_STREAM, [body for _, body, _ in messages], last + len(messages))
        await self._index.save()
