"""Making room in the log stream before it fills. Only logs of attempts that have ended are purged."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping

import structlog
from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.service.log_intake import LogWatches
from benchfleet_proto import subjects
from benchfleet_proto.record import AttemptRecord

HIGH_WATER = 0.8
LOW_WATER = 0.6
NOISY_SHARE = 0.05
"""Logs larger than this share of the stream go first, so that one flood does not evict a thousand small logs."""
FLOOD_SHARE = 0.2
CHECK_SECONDS = 0.5
IDLE_CHECKS = 10

log = structlog.get_logger()


class Retention:
    def __init__(self, nats: Client, capacity: int, running: Mapping[str, object], watches: LogWatches) -> None:
        self._nats = nats
        self._capacity = capacity
        self._running = running
        self._watches = watches
        self._noisy: deque[str] = deque()
        self._passed: dict[str, None] = {}
        """Subjects that were the oldest while their attempts still ran."""
        self._cursor = 1
        self._newly_noisy = False

    def note_end(self, attempt: AttemptRecord) -> None:
        if self._capacity > 0 and sum(step.log_bytes for step in attempt.steps) > self._capacity * NOISY_SHARE:
            self._noisy.extend(subjects.log(share.node, attempt.token) for share in attempt.nodes)
            self._newly_noisy = True

    async def run(self, bytes_read: Callable[[], int]) -> None:
        seen, idle = -1, 0
        if self._capacity <= 0:
            await asyncio.Event().wait()  # An operator has lifted the stream's limit.
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            idle += 1
            if seen == bytes_read() and idle < IDLE_CHECKS and not self._newly_noisy:
                continue
            seen, idle, self._newly_noisy = bytes_read(), 0, False
            if await self._fill() > HIGH_WATER:
                await self._make_room()

    async def _make_room(self) -> None:
        purged = 0
        async for subject in self._victims():
            await jetstream.call(self._nats, f"STREAM.PURGE.{subjects.LOGS_STREAM}", {"filter": subject})
            purged += 1
            if await self._fill() <= LOW_WATER:
                break
        if purged:
            log.info("logs_purged", count=purged)

    async def _victims(self) -> AsyncIterator[str]:
        while self._noisy:
            yield self._noisy.popleft()
        # While running logs are what fills the stream, room would go to their flood at the cost of everyone's history.
        if self._watches.running_bytes() > self._capacity * FLOOD_SHARE:
            return
        for subject in [subject for subject in self._passed if not self._runs(subject)]:
            del self._passed[subject]
            yield subject
        query = {"next_by_subj": f"{subjects.LOGS}.>"}
        while message := await jetstream.get_message(self._nats, subjects.LOGS_STREAM, seq=self._cursor, **query):
            self._cursor = message.seq + 1
            if self._runs(message.subject):
                self._passed[message.subject] = None
            else:
                yield message.subject

    def _runs(self, subject: str) -> bool:
        return subject.rpartition(".")[2] in self._running

    async def _fill(self) -> float:
        return (await jetstream.stream_info(self._nats, subjects.LOGS_STREAM)).state.bytes / self._capacity
