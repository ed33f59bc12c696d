"""Making room in the log stream before it fills. A large log never costs an ordinary one its place."""

import asyncio
import heapq
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence

import structlog
from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.reader import StreamReader
from benchfleet.scheduler.jobs import Attempt
from benchfleet.service.log_intake import LogWatches
from benchfleet.service.watch import RankWatch
from benchfleet_proto import subjects
from benchfleet_proto.chunks import decode_chunk
from benchfleet_proto.messages import MALFORMED, MAX_CHUNK_BYTES
from benchfleet_proto.record import AttemptRecord

LARGE_SHARE = 0.05
"""A rank's log is large if it takes more than this share of the stream."""
HIGH_WATER = 0.8
LOW_WATER = 0.6
"""When ordinary logs alone pass the high mark, the oldest go until they are at the low one."""
NEARLY_FULL = 0.9
"""Past this, large logs go: those of ended attempts first."""
CHECK_SECONDS = 0.25
IDLE_CHECKS = 20
MAX_SURVEYED_LOGS = 200
SUBJECTS_PER_PAGE = 100_000
ALL_LOGS = f"{subjects.LOGS}.>"

log = structlog.get_logger()


class Retention:
    def __init__(self, nats: Client, running: Mapping[str, Attempt], watches: LogWatches) -> None:
        self.capacity = 0
        self._nats = nats
        self._running = running
        self._watches = watches
        self._large: dict[str, int] = {}
        """The sizes of ended attempts' large logs, by subject, oldest first."""
        self._surveyed = False
        self._passed: dict[str, None] = {}
        """Subjects that were the oldest while their attempts still ran."""
        self._cursor = 1
        self._evicting = False

    def note_end(self, attempt: AttemptRecord, watches: Sequence[RankWatch]) -> None:
        for rank, watch in enumerate(watches):
            if self._is_large(watch.stored_bytes + watch.purged_bytes):
                self._large[subjects.log(attempt.nodes[rank].node, attempt.token)] = watch.stored_bytes

    async def run(self, bytes_read: Callable[[], int]) -> None:
        seen, idle, settled = -1, 0, False
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            idle += 1
            if not settled or seen != bytes_read() or idle >= IDLE_CHECKS:
                seen, idle = bytes_read(), 0
                settled = await self._make_room()

    async def _make_room(self) -> bool:
        """False if it is to be tried again soon."""
        info = await jetstream.stream_info(self._nats, subjects.LOGS_STREAM)
        # An operator may change the limit at any time, or lift it.
        state, self.capacity = info.state, info.config["max_bytes"]
        self._watches.stream_is_full = 0 < self.capacity * NEARLY_FULL < state.bytes + MAX_CHUNK_BYTES
        if self.capacity <= 0 or state.bytes <= self.capacity * (LOW_WATER if self._evicting else HIGH_WATER):
            self._evicting = False
            return True
        if not self._surveyed:
            await self._survey()
        purged = await self._purge_large(state.bytes - self.capacity * NEARLY_FULL)
        purged += await self._purge_oldest()
        if purged:
            log.info("logs_purged", count=purged)
        return not self._evicting and state.bytes <= self.capacity * NEARLY_FULL

    async def _purge_large(self, excess: float) -> int:
        purged = 0
        while excess > 0 and self._large:
            subject = next(iter(self._large))
            excess -= self._large[subject]
            await self._purge(subject)
            purged += 1
        for subject, watch in sorted(self._floods(), key=lambda flood: -flood[1].stored_bytes):
            if excess > 0 and watch.stored_bytes and not watch.rereading:
                # Only what has been read goes, so the verdict loses nothing.
                excess -= watch.stored_bytes
                watch.stored_bytes, watch.purged_bytes = 0, watch.purged_bytes + watch.stored_bytes
                await self._purge(subject, seq=watch.stored_through + 1)
                purged += 1
        return purged

    async def _purge_oldest(self) -> int:
        purged, oldest = 0, self._oldest()
        while (fill := await self._ordinary_fill()) is not None:
            self._evicting = fill > (LOW_WATER if self._evicting else HIGH_WATER)
            if not self._evicting or (subject := await anext(oldest, None)) is None:
                break
            await self._purge(subject)
            purged += 1
        return purged

    async def _ordinary_fill(self) -> float | None:
        """The share that ordinary logs take. None while it cannot be told whose the newest chunks are."""
        state = await self._state()
        for _ in range(IDLE_CHECKS):
            if await self._is_read_through(state.last_seq):
                large = sum(self._large.values()) + sum(watch.stored_bytes for _, watch in self._floods())
                return (state.bytes - large) / self.capacity
            await asyncio.sleep(CHECK_SECONDS / IDLE_CHECKS)
        return None

    async def _is_read_through(self, seq: int) -> bool:
        if any(watch.inherited for _, watch in self._running_logs()):
            return False
        if (followed := self._watches.followed_through) >= seq:
            return True
        unread = await jetstream.get_message(self._nats, subjects.LOGS_STREAM, seq=followed + 1, next_by_subj=ALL_LOGS)
        return unread is None or unread.seq > seq

    async def _oldest(self) -> AsyncIterator[str]:
        for subject in [subject for subject in self._passed if not self._runs(subject)]:
            del self._passed[subject]
            yield subject
        query = {"next_by_subj": ALL_LOGS}
        while message := await jetstream.get_message(self._nats, subjects.LOGS_STREAM, seq=self._cursor, **query):
            self._cursor = message.seq + 1
            if self._runs(message.subject):
                self._passed[message.subject] = None
            else:
                yield message.subject

    async def _survey(self) -> None:
        """Find the large logs of earlier terms. The broker counts only their chunks."""
        self._surveyed = True
        counts: dict[str, int] = {}
        while len(counts) % SUBJECTS_PER_PAGE == 0:
            page = (await self._state(subjects_filter=ALL_LOGS, offset=len(counts))).subjects
            if page.keys() <= counts.keys():
                break
            counts |= page
        unknown = (subject for subject in counts if not (self._runs(subject) or subject in self._large))
        found = []
        for subject in heapq.nlargest(MAX_SURVEYED_LOGS, unknown, key=counts.__getitem__):
            if not self._is_large(counts[subject] * MAX_CHUNK_BYTES):
                break
            last = await jetstream.get_message(self._nats, subjects.LOGS_STREAM, last_by_subj=subject)
            if last is None or not self._is_large(_length_through(last.data)):
                continue
            if self._is_large(size := await self._size(subject)):
                found.append((last.seq, subject, size))
        self._large = {subject: size for _, subject, size in sorted(found)} | self._large

    async def _size(self, subject: str) -> int:
        """A log's length does not tell how well it is packed."""
        size = 0
        async with StreamReader(self._nats, subjects.LOGS_STREAM, subject, headers_only=True) as reader:
            async for message in reader.backlog():
                size += int(text) if (text := (message.headers or {}).get("Nats-Msg-Size", "")).isdecimal() else 0
        return size

    def _running_logs(self) -> Iterator[tuple[str, RankWatch]]:
        for attempt in self._running.values():
            for share, watch in zip(attempt.record.nodes, self._watches.of(attempt), strict=True):
                yield subjects.log(share.node, attempt.token), watch

    def _floods(self) -> Iterator[tuple[str, RankWatch]]:
        return (log for log in self._running_logs() if self._is_large(log[1].stored_bytes + log[1].purged_bytes))

    def _is_large(self, size: int) -> bool:
        return self.capacity > 0 and size > self.capacity * LARGE_SHARE

    def _runs(self, subject: str) -> bool:
        return subject.rpartition(".")[2] in self._running

    async def _purge(self, subject: str, **limit: int) -> None:
        await jetstream.call(self._nats, f"STREAM.PURGE.{subjects.LOGS_STREAM}", {"filter": subject, **limit})
        self._large.pop(subject, None)

    async def _state(self, **query: object) -> jetstream.StreamState:
        return (await jetstream.stream_info(self._nats, subjects.LOGS_STREAM, **query)).state


def _length_through(body: bytes) -> int:
    try:
        chunk = decode_chunk(body)
    except MALFORMED:
        return 0
    return chunk.offset + len(chunk.data)
