"""Moving journalled results and submissions into their own streams, each exactly once.

Every message has a number and is appended at an expected sequence. A new controller reads the last numbers in the
stream, so it knows which of the journal's items are there already.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable
from itertools import islice
from typing import Generic, TypeVar

from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.appender import Appender
from benchfleet.bus.reader import StreamReader
from benchfleet.server.scheduler.state import Backlog
from benchfleet.server.store.index import Index
from benchfleet_proto.subjects import NUMBER_HEADER
from benchfleet_proto.units import MIB

MAX_IN_FLIGHT = 256
MAX_BYTES_IN_FLIGHT = 4 * MIB
GATHER_SECONDS = 0.02
"""The pause after a batch, so that results which come quickly share a write. A lone one never waits."""
BUSY_MESSAGES = 8
"""After a batch of this many, the commit of the index may be put off."""
TAIL_MESSAGES = 2 * MAX_IN_FLIGHT
"""How much of a stream's end a takeover reads. A number is stored at most `MAX_IN_FLIGHT` out of order."""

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
        self._present: set[int] = set()
        """Numbers stored ahead of their turn. A stranger's message that lands in a batch takes the place of one."""
        self._wake = asyncio.Event()
        self._turn = asyncio.Lock()

    @property
    def decided(self) -> int:
        return self._backlog.decided

    async def resume(self, cluster: str) -> bool:
        """Skip what the stream has already. True if it is ahead of the journal, which must then have lost its end."""
        self._cluster = cluster
        info = await jetstream.stream_info(self._nats, self._stream)
        self._last_seq = info.state.last_seq
        numbers = await self._tail_numbers(info.config["subjects"][0], info.state.first_seq)
        last = max(numbers, default=0)
        ahead = last > self.decided
        missing = (n for n in range(max(self._backlog.stored, last - MAX_IN_FLIGHT) + 1, last) if n not in numbers)
        through = last if ahead else next(missing, last + 1) - 1
        self._backlog.drop_through(through)
        self._backlog.stored = max(self._backlog.stored, through)
        self._present = {number for number in numbers if number > through}
        return ahead

    async def _tail_numbers(self, subject: str, first_seq: int) -> set[int]:
        span = TAIL_MESSAGES
        while True:
            start = max(self._last_seq - span + 1, 1)
            async with StreamReader(self._nats, self._stream, subject, start, headers_only=True) as reader:
                headers = [(message.headers or {}).get(NUMBER_HEADER, "") async for message in reader.backlog()]
            marks = [match for header in headers if (match := re.fullmatch(r"(\w+):([0-9]{1,18})", header))]
            if len(marks) >= TAIL_MESSAGES or start <= max(first_seq, 1):
                return {int(mark[2]) for mark in marks if mark[1] == self._cluster}
            span *= 4

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Let another write to the stream meanwhile."""
        async with self._turn:
            try:
                yield
            finally:
                self._last_seq = (await jetstream.stream_info(self._nats, self._stream)).state.last_seq

    def allow(self, journalled: int) -> None:
        if journalled > self._journalled:
            self._journalled = journalled
            self._wake.set()

    async def run(self, on_stored: Callable[[list[T]], None]) -> None:
        appender = Appender(self._nats)
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._journalled > self._backlog.stored:
                async with self._turn:
                    messages, through = self._next_messages()
                    await appender.append_all(messages)
                    self._last_seq += len(messages)
                self._index.add(self._stream, [body for _, body, _ in messages], self._last_seq)
                on_stored(self._backlog.drop_through(through))
                await self._index.save(may_put_off=len(messages) >= BUSY_MESSAGES)
                if self._journalled - self._backlog.stored < MAX_IN_FLIGHT:
                    await asyncio.sleep(GATHER_SECONDS)

    def _next_messages(self) -> tuple[list[tuple[str, bytes, str]], int]:
        """The next batch as (subject, body, headers), and the number up to which it leaves nothing out."""
        messages: list[tuple[str, bytes, str]] = []
        size, number = 0, self._backlog.stored
        for item in islice(self._backlog.items, min(MAX_IN_FLIGHT, self._journalled - number)):
            number += 1
            if number not in self._present:
                subject, body = self._encode(item)
                expected = self._last_seq + len(messages)
                headers = f"{NUMBER_HEADER}: {self._cluster}:{number}\r\nNats-Expected-Last-Sequence: {expected}"
                messages.append((subject, body, headers))
                size += len(body)
            if size > MAX_BYTES_IN_FLIGHT:
                break
        return messages, number
