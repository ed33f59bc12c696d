"""Moving journalled results and submissions into their own streams, each exactly once.

Every message has a number and is appended at an expected sequence. A new controller reads the last number in the
stream, so it knows which of the journal's items are there already.
"""

import asyncio
from collections.abc import Callable
from itertools import islice
from typing import Generic, TypeVar

from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.scheduler.state import Backlog
from benchfleet.service.index import Index
from benchfleet_proto.units import MIB

NUMBER_HEADER = "Benchfleet-Number"
MAX_IN_FLIGHT = 256
MAX_BYTES_IN_FLIGHT = 4 * MIB
MAX_FOREIGN_MESSAGES = 1000

T = TypeVar("T")


class Publisher(Generic[T]):
    def __init__(
        self, nats: Client, index: Index, stream: str, backlog: Backlog[T], encode: Callable[[T], tuple[str, bytes]]
    ) -> None:
        self._nats = nats
        self._index = index
        self._stream = stream
        self._backlog = backlog
        self._encode = encode
        self._cluster = ""
        self._last_seq = 0
        self._journalled = 0
        self._wake = asyncio.Event()

    @property
    def decided(self) -> int:
        return self._backlog.stored + len(self._backlog.items)

    async def resume(self, cluster: str) -> bool:
        """True if the stream is ahead of the journal, which must then have lost its end."""
        self._cluster = cluster
        state = (await jetstream.stream_info(self._nats, self._stream)).state
        self._last_seq = state.last_seq
        for seq in islice(range(state.last_seq, max(state.first_seq, 1) - 1, -1), MAX_FOREIGN_MESSAGES):
            message = await jetstream.get_message(self._nats, self._stream, seq=seq)
            if message and (header := message.header(NUMBER_HEADER)):
                writer, _, number = header.partition(":")
                last = int(number) if writer == cluster else 0
                ahead = last > self.decided
                self._backlog.drop_through(last)
                self._backlog.stored = max(self._backlog.stored, last)
                return ahead
        return False

    def allow(self, journalled: int) -> None:
        if journalled > self._journalled:
            self._journalled = journalled
            self._wake.set()

    async def run(self, on_stored: Callable[[list[T]], None]) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._journalled > self._backlog.stored:
                messages = self._next_messages()
                outcomes = await asyncio.gather(
                    *(self._append(offset, *message) for offset, message in enumerate(messages)), return_exceptions=True
                )
                for outcome in outcomes:
                    if isinstance(outcome, BaseException):
                        raise outcome
                self._last_seq += len(messages)
                self._index.add(self._stream, [body for _, body in messages], self._last_seq)
                on_stored(self._backlog.drop_through(self._backlog.stored + len(messages)))

    def _next_messages(self) -> list[tuple[str, bytes]]:
        messages, size = [], 0
        for item in islice(self._backlog.items, min(MAX_IN_FLIGHT, self._journalled - self._backlog.stored)):
            messages.append(self._encode(item))
            size += len(messages[-1][1])
            if size > MAX_BYTES_IN_FLIGHT:
                break
        return messages

    async def _append(self, offset: int, subject: str, body: bytes) -> None:
        number = f"{self._cluster}:{self._backlog.stored + offset + 1}"
        # Old servers check an expected sequence of 0 only for a subject.
        headers = {NUMBER_HEADER: number, "Nats-Expected-Last-Sequence": str(self._last_seq + offset)}
        if self._last_seq + offset == 0:
            headers["Nats-Expected-Last-Subject-Sequence"] = "0"
        await jetstream.append(self._nats, subject, body, headers)
