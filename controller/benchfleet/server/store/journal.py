"""The fenced journal. Each append names the sequence that it expects, so a deposed controller cannot write."""

import asyncio
import os
from collections.abc import Callable, Iterable

import msgspec
import structlog
from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.appender import Appender
from benchfleet.bus.erasing import PADDING, PADDINGS_PER_BLOCK
from benchfleet.bus.jetstream import JetStreamError
from benchfleet.bus.reader import StreamReader
from benchfleet.server.scheduler.facts import Fact
from benchfleet_proto import FORMAT_VERSION, subjects
from benchfleet_proto.errors import InputError
from benchfleet_proto.messages import MALFORMED
from benchfleet_proto.units import KIB, MIB

PART_BYTES = 512 * KIB
MIN_BYTES_BETWEEN_SNAPSHOTS = 8 * MIB
SNAPSHOTS_WORTH = 6
"""How many times a snapshot's size is journalled before the next. Less holds up answers; more slows a takeover."""
PART_SUBJECT = f"{subjects.JOURNAL}.part"


class Part(msgspec.Struct, kw_only=True):
    """An entry is a list of facts, cut into parts. It counts only once all of them are stored."""

    version: int = FORMAT_VERSION
    cluster: str
    epoch: int
    index: int
    total: int
    data: bytes


class _Versioned(msgspec.Struct):
    version: int


_encode = msgspec.msgpack.Encoder().encode
_decode_version = msgspec.msgpack.Decoder(_Versioned).decode
_decode_part = msgspec.msgpack.Decoder(Part).decode
_decode_facts = msgspec.msgpack.Decoder(list[Fact]).decode

log = structlog.get_logger()


class Journal:
    def __init__(self, nats: Client) -> None:
        self.cluster = os.urandom(8).hex()
        self.epoch = 0
        self.stored_epoch = 0
        """The epoch of the last write. Orders carry it, since an epoch counts only once it has passed the fence."""
        self.last_seq = 0
        self.is_empty = True
        self.has_hole = False
        """True if a message is missing. The facts after it cannot be applied, so they count as lost."""
        self._nats = nats
        self._appender = Appender(nats)
        self._snapshot_seq = 0
        self._snapshot_bytes = 0
        self._bytes_since_snapshot = 0
        self._trim_before = 0
        self._shed: asyncio.Future[None] | None = None
        self._padding_left = 0
        self.wake_writer: Callable[[], None] = lambda: None

    @property
    def is_shedding(self) -> bool:
        return self._shed is not None

    async def shed_past(self) -> None:
        """Return once nothing that is in the journal now is on the broker's disk.

        A purge frees only whole blocks. So the writer fills one with padding, and then purges up to a new snapshot.
        """
        self._shed, self._padding_left = asyncio.Future(), PADDINGS_PER_BLOCK
        self.wake_writer()
        await asyncio.shield(self._shed)

    async def pad(self) -> None:
        """Write some of the padding that `shed_past` waits for. It is an entry's first part, which a replay drops."""
        if not (self._shed and self._padding_left):
            return
        try:
            await self._write_part(PART_SUBJECT, PADDING, index=0, total=2)
        except JetStreamError as error:
            if not jetstream.lacks_room(error):
                raise
            self._shed.set_exception(error)
            self._shed = None
        self._padding_left -= 1
        self._count(len(PADDING), snapshot=False)

    @property
    def wants_snapshot(self) -> bool:
        due = self._bytes_since_snapshot > max(MIN_BYTES_BETWEEN_SNAPSHOTS, SNAPSHOTS_WORTH * self._snapshot_bytes)
        return due or self.is_empty or self.has_hole or (self.is_shedding and not self._padding_left)

    async def replay(self, apply: Callable[[Fact], None]) -> None:
        """Apply every fact from the last snapshot on."""
        # The end is read first. Whatever another controller writes or trims after that makes our next write fail.
        self.last_seq = (await jetstream.stream_info(self._nats, subjects.JOURNAL_STREAM)).state.last_seq
        if not (snapshots := await self._snapshots()):
            return
        self._snapshot_seq, marker = snapshots[-1]
        self._trim_before = snapshots[-2][0] if len(snapshots) > 2 else 0
        if marker > self.last_seq:
            raise ConnectionError("another controller wrote a snapshot during the replay")
        expected = self._snapshot_seq
        pieces: list[bytes] = []
        async with StreamReader(self._nats, subjects.JOURNAL_STREAM, f"{subjects.JOURNAL}.>", expected) as reader:
            async for message in reader.backlog():
                if message.seq > self.last_seq or message.seq != expected:
                    break
                expected += 1
                if (part := _read_part(message.data)) is None:
                    log.warning("stored_message_skipped", stream=subjects.JOURNAL_STREAM, seq=message.seq)
                    continue
                pieces[part.index :] = [part.data]
                if len(pieces) == part.total:
                    entry = b"".join(pieces)
                    self.cluster, self.epoch, self.is_empty = part.cluster, part.epoch, False
                    self._count(len(entry), snapshot=message.seq == marker)
                    for fact in _read_facts(entry):
                        apply(fact)
        if expected <= self.last_seq:
            if await jetstream.get_message(self._nats, subjects.JOURNAL_STREAM, seq=expected):
                raise ConnectionError("the replay of the journal was cut short")
            self.has_hole = True

    async def append(self, facts: list[Fact]) -> None:
        await self._write(_encode(facts), snapshot=False)
        # Not with the snapshot: each holds answers up for tens of milliseconds, and none should wait for both.
        if self._bytes_since_snapshot > self._snapshot_bytes:
            await self._trim()

    async def write_snapshot(self, facts: Iterable[Fact]) -> None:
        previous, first = self._snapshot_seq, self.last_seq + 1
        shed = None if self._padding_left else self._shed
        await self._write(_encode(list(facts)), snapshot=True)
        self._snapshot_seq, self.is_empty, self.has_hole = first, False, False
        if shed:
            self._trim_before, previous = first, 0
        await self._trim()
        self._trim_before = previous
        if shed:
            self._shed = None
            shed.set_result(None)

    async def _trim(self) -> None:
        """Purge what the last snapshot made needless. Call it only after a write has shown the journal to be ours."""
        seq, self._trim_before = self._trim_before, 0
        if seq > 1:
            await jetstream.call(self._nats, f"STREAM.PURGE.{subjects.JOURNAL_STREAM}", {"seq": seq})

    async def _snapshots(self) -> list[tuple[int, int]]:
        """The sequences of each snapshot's first and last part. Trimming leaves only two or three snapshots."""
        found, seq = [], 0
        query = {"next_by_subj": subjects.JOURNAL_SNAPSHOT}
        while marker := await jetstream.get_message(self._nats, subjects.JOURNAL_STREAM, seq=seq + 1, **query):
            seq = marker.seq
            if part := _read_part(marker.data):
                found.append((seq - part.index, seq))
        return found

    async def _write(self, entry: bytes, snapshot: bool) -> None:
        starts = range(0, len(entry), PART_BYTES)
        for index, start in enumerate(starts):
            subject = subjects.JOURNAL_SNAPSHOT if snapshot and index == len(starts) - 1 else PART_SUBJECT
            epoch = self.epoch
            await self._write_part(subject, entry[start : start + PART_BYTES], index, len(starts))
            self.stored_epoch = epoch
        self._count(len(entry), snapshot)

    async def _write_part(self, subject: str, data: bytes, index: int, total: int) -> None:
        part = Part(cluster=self.cluster, epoch=self.epoch, index=index, total=total, data=data)
        message = subject, _encode(part), f"Nats-Expected-Last-Sequence: {self.last_seq}"
        (self.last_seq,) = await self._appender.append_all([message])

    def _count(self, size: int, snapshot: bool) -> None:
        overhead = 200
        if snapshot:
            self._snapshot_bytes, self._bytes_since_snapshot = size, 0
        else:
            self._bytes_since_snapshot += size + overhead


def _read_part(data: bytes) -> Part | None:
    """The decoded part, or None for a message that no controller wrote."""
    try:
        if (version := _decode_version(data).version) > FORMAT_VERSION:
            raise InputError(f"the journal has format {version}, from a later release; upgrade benchfleet")
        return _decode_part(data)
    except MALFORMED:
        return None


def _read_facts(entry: bytes) -> list[Fact]:
    try:
        return _decode_facts(entry)
    except msgspec.MsgspecError as error:
        raise InputError(f"the journal holds what this release cannot read ({error}); upgrade benchfleet") from error
