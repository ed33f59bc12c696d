"""The fenced journal. Each append names the sequence that it expects, so a deposed controller cannot write."""

import os
from collections.abc import Callable, Iterable
from typing import TypeVar

import msgspec
from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.reader import StreamReader
from benchfleet.scheduler.facts import Fact
from benchfleet_proto import FORMAT_VERSION, subjects
from benchfleet_proto.errors import InputError
from benchfleet_proto.units import KIB, MIB

T = TypeVar("T")

PART_BYTES = 512 * KIB
MIN_BYTES_BETWEEN_SNAPSHOTS = 8 * MIB
PART_SUBJECT = f"{subjects.JOURNAL}.part"
SNAPSHOT_SUBJECT = f"{subjects.JOURNAL}.snapshot"
"""Only a snapshot's last part has this subject: it is the commit marker."""


class Part(msgspec.Struct, kw_only=True):
    """An entry is a list of facts, cut into parts. It counts only once all of them are stored."""

    version: int = FORMAT_VERSION
    cluster: str
    epoch: int
    index: int
    total: int
    data: bytes


_decode_part = msgspec.msgpack.Decoder(Part).decode
_decode_facts = msgspec.msgpack.Decoder(list[Fact]).decode


class Journal:
    def __init__(self, nats: Client) -> None:
        self.cluster = os.urandom(8).hex()
        self.epoch = 0
        self.stored_epoch = 0
        """Orders carry this one: an epoch counts only once it has passed the fence."""
        self.last_seq = 0
        self.is_empty = True
        self._nats = nats
        self._snapshot_seq = 0
        self._snapshot_bytes = 0
        self._bytes_since_snapshot = 0

    @property
    def wants_snapshot(self) -> bool:
        return self.is_empty or self._bytes_since_snapshot > max(MIN_BYTES_BETWEEN_SNAPSHOTS, 2 * self._snapshot_bytes)

    async def replay(self, apply: Callable[[Fact], None]) -> None:
        """From the last snapshot on."""
        marker = await jetstream.get_message(self._nats, subjects.JOURNAL_STREAM, last_by_subj=SNAPSHOT_SUBJECT)
        self.last_seq = (await jetstream.stream_info(self._nats, subjects.JOURNAL_STREAM)).state.last_seq
        if marker is None:
            return
        self.is_empty = False
        self._snapshot_seq = expected = marker.seq - _read(_decode_part, marker.data).index
        pieces: list[bytes] = []
        async with StreamReader(self._nats, subjects.JOURNAL_STREAM, f"{subjects.JOURNAL}.>", expected) as reader:
            async for message in reader.backlog():
                if message.seq > self.last_seq or message.seq != expected:
                    break
                expected += 1
                part = _read(_decode_part, message.data)
                self.cluster, self.epoch = part.cluster, part.epoch
                pieces[part.index :] = [part.data]
                if len(pieces) == part.total:
                    entry = b"".join(pieces)
                    self._count(len(entry), snapshot=message.seq == marker.seq)
                    # A later snapshot repeats what the entries before it said.
                    if message.subject == SNAPSHOT_SUBJECT and message.seq != marker.seq:
                        raise ConnectionError("another controller wrote a snapshot during the replay")
                    for fact in _read(_decode_facts, entry):
                        apply(fact)
        if expected <= self.last_seq:
            await self._confirm_missing(expected)

    async def append(self, facts: list[Fact]) -> None:
        await self._write(msgspec.msgpack.encode(facts), snapshot=False)

    async def write_snapshot(self, facts: Iterable[Fact]) -> None:
        previous, first = self._snapshot_seq, self.last_seq + 1
        await self._write(msgspec.msgpack.encode(list(facts)), snapshot=True)
        self._snapshot_seq, self.is_empty = first, False
        if previous > 1:
            await jetstream.call(self._nats, f"STREAM.PURGE.{subjects.JOURNAL_STREAM}", {"seq": previous})

    async def _confirm_missing(self, seq: int) -> None:
        """Facts after a hole cannot be applied. If the hole is real, the rest counts as lost storage."""
        if await jetstream.get_message(self._nats, subjects.JOURNAL_STREAM, seq=seq):
            raise ConnectionError("the replay of the journal was cut short")
        self._bytes_since_snapshot = 2**62

    async def _write(self, entry: bytes, snapshot: bool) -> None:
        starts = range(0, len(entry), PART_BYTES)
        for index, start in enumerate(starts):
            data = entry[start : start + PART_BYTES]
            part = Part(cluster=self.cluster, epoch=self.epoch, index=index, total=len(starts), data=data)
            subject = SNAPSHOT_SUBJECT if snapshot and index == len(starts) - 1 else PART_SUBJECT
            headers = {"Nats-Expected-Last-Sequence": str(self.last_seq)}
            # Servers before 2.10 do not check an expected sequence of 0, but they do check it for a subject.
            if self.last_seq == 0:
                headers["Nats-Expected-Last-Subject-Sequence"] = "0"
            self.last_seq = await jetstream.append(self._nats, subject, msgspec.msgpack.encode(part), headers)
            self.stored_epoch = part.epoch
        self._count(len(entry), snapshot)

    def _count(self, size: int, snapshot: bool) -> None:
        overhead = 200
        if snapshot:
            self._snapshot_bytes, self._bytes_since_snapshot = size, 0
        else:
            self._bytes_since_snapshot += size + overhead


def _read(decode: Callable[[bytes], T], data: bytes) -> T:
    try:
        value = decode(data)
    except msgspec.MsgspecError as error:
        raise InputError(f"the journal holds what this release cannot read ({error}); upgrade benchfleet") from error
    if isinstance(value, Part) and value.version > FORMAT_VERSION:
        raise InputError(f"the journal has format {value.version}, from a later release; upgrade benchfleet")
    return value
