"""Taking messages out of a stream so that their bytes leave the broker's disk too.

A stream is stored in blocks of up to 8 MiB. A purge or a plain removal leaves a message's bytes in its block. An
*erase* overwrites them: in place up to nats-server 2.11.6, and since then by writing the whole block anew, which takes
about 20 ms for each message. Those servers also compact a block at once if a removal leaves it over half dead, unless
it is the last block or holds under 2 MiB. So the middle of a long run of messages is only removed, which drops the
blocks that it fills. Then enough of both its ends is erased to have the blocks that it shares with others compacted.

A replicated stream's messages are in each server's Raft log too, which a server drops once it has grown by 8 MiB.
"""

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Self

from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.jetstream import JetStreamError
from benchfleet.bus.reader import Stored
from benchfleet.plumbing.tasks import paced
from benchfleet_proto.units import KIB, MIB

BLOCK_BYTES = 8 * MIB
PADDING = os.urandom(512 * KIB)
"""Random, since a server compresses what it replicates."""
PADDINGS_PER_BLOCK = BLOCK_BYTES // len(PADDING) + 1
SMALLEST_COMPACTED_BYTES = 2 * MIB
MAX_ALL_ERASED = 100
"""Up to so many messages of a stream are all erased, which is quicker than padding it."""
REMOVALS_AT_ONCE = 32
FIRST_TO_REWRITE_BLOCKS = (2, 11, 7)
FULLEST_SHARE = 0.9
"""Padding never fills more of a stream's limit, or other jobs' output would be purged to make room."""
RECORD_OVERHEAD_BYTES = 30
_NOT_REMOVED = (10043, 10057)

AsOnlyWriter = Callable[[], AbstractAsyncContextManager[object]]


class Run(NamedTuple):
    """Consecutive sequences."""

    first: int
    last: int
    size: int


class Eraser:
    """Collects messages of one stream, in any order, and then erases them. The list is on disk, as it may be long."""

    def __init__(
        self,
        nats: Client,
        stream: str,
        as_only_writer: AsOnlyWriter = contextlib.nullcontext,
        *,
        was_cut_short: bool = False,
    ) -> None:
        """`as_only_writer` is entered around writes, for a stream whose writer goes by its last sequence."""
        self.left = 0
        self._was_cut_short = was_cut_short
        self._nats, self._stream, self._as_only_writer = nats, stream, as_only_writer
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE doomed (seq INTEGER PRIMARY KEY, size INTEGER)")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def add(self, message: Stored) -> None:
        lines = "".join(f"{key}: {value}\r\n" for key, value in (message.headers or {}).items())
        header_bytes = 4 + len(f"NATS/1.0\r\n{lines}\r\n") if lines else 0
        self._add(message.seq, len(message.subject) + header_bytes + len(message.data))

    async def add_subject(self, subject: str) -> None:
        """Add every message that the subject matches. It may have wildcards."""
        seq = 0
        while found := await jetstream.get_message(self._nats, self._stream, seq=seq + 1, next_by_subj=subject):
            self._add(seq := found.seq, len(found.subject) + len(found.data))

    async def erase(self) -> None:
        """Erase what has been added. If that is cut short, adding what is left and erasing it finishes the work."""
        had_messages = self.left > 0
        if self._rewrites_blocks and self.left > MAX_ALL_ERASED:
            await self._remove_middles()
        await self._remove(0, 2**63 - 1, overwrite=True)
        # A broker that was killed during an erase has removed that message and kept its bytes. If it is in the last
        # block, and that is under half full, the padding's removal has the block rewritten.
        may_be_half_erased = self._rewrites_blocks and self._was_cut_short
        if may_be_half_erased or ((had_messages or self._was_cut_short) and await self._is_replicated()):
            await self._seal()

    async def _is_replicated(self) -> bool:
        return bool((await jetstream.stream_info(self._nats, self._stream)).config["num_replicas"] > 1)

    @property
    def _rewrites_blocks(self) -> bool:
        version = self._nats.connected_server_version
        return (version.major, version.minor, version.patch) >= FIRST_TO_REWRITE_BLOCKS

    def _add(self, seq: int, size: int) -> None:
        row = seq, size + RECORD_OVERHEAD_BYTES
        self.left += self._db.execute("INSERT OR IGNORE INTO doomed VALUES (?, ?)", row).rowcount

    async def _remove_middles(self) -> None:
        long_runs = [run async for run in self._runs() if run.size > SMALLEST_COMPACTED_BYTES]
        if not long_runs:
            return
        is_sealed = await self._seal()
        state = (await jetstream.stream_info(self._nats, self._stream)).state
        doomed, largest = self._db.execute("SELECT sum(size), max(size) FROM doomed").fetchone()
        # The margin must outweigh what stays in its block before its last message goes, which compacts nothing.
        margin = max(min(state.bytes - doomed, BLOCK_BYTES // 2) + 2 * largest, SMALLEST_COMPACTED_BYTES)
        for run in reversed(long_runs):
            if not is_sealed:
                after = BLOCK_BYTES
            elif await jetstream.get_message(self._nats, self._stream, seq=run.last + 1, next_by_subj=">"):
                after = margin
            else:
                after = 0
            first = self._end_of_margin(run, margin if run.first > state.first_seq else 0, "ASC")
            await self._remove(first + 1, self._end_of_margin(run, after, "DESC") - 1, overwrite=False)

    async def _runs(self) -> AsyncIterator[Run]:
        run = None
        async for seq, size in paced(self._db.execute("SELECT seq, size FROM doomed ORDER BY seq")):
            if run and seq != run.last + 1:
                yield run
                run = None
            run = Run(run.first, seq, run.size + size) if run else Run(seq, seq, size)
        if run:
            yield run

    def _end_of_margin(self, run: Run, margin: int, order: str) -> int:
        query = f"SELECT seq, size FROM doomed WHERE seq BETWEEN ? AND ? ORDER BY seq {order}"
        seq = 0
        for seq, size in self._db.execute(query, [run.first, run.last]):
            if (margin := margin - size) < 0:
                return int(seq)
        return int(seq)

    async def _seal(self) -> bool:
        """Fill the stream's last block with padding. False if there is no room, or a consumer would be sent it."""
        nats, stream = self._nats, self._stream
        subject = f"benchfleet.padding.{stream}"
        # An earlier try may have left some.
        await jetstream.call(nats, f"STREAM.PURGE.{stream}", {"filter": subject}, jetstream.SLOW_CALL_SECONDS)
        info = await jetstream.stream_info(nats, stream)
        config, needed = info.config, info.state.bytes + PADDINGS_PER_BLOCK * len(PADDING)
        if 0 < config["max_bytes"] * FULLEST_SHARE < needed or await self._has_unfiltered_consumer():
            return False
        if subject not in config["subjects"]:
            await jetstream.call(nats, f"STREAM.UPDATE.{stream}", config | {"subjects": [*config["subjects"], subject]})
        stored: list[int] = []
        async with self._as_only_writer():
            with contextlib.suppress(JetStreamError):
                while len(stored) < PADDINGS_PER_BLOCK:
                    stored.append(await jetstream.append(nats, subject, PADDING, {}))
        for seq in reversed(stored):
            await self._remove_one(seq, overwrite=False)
        return len(stored) == PADDINGS_PER_BLOCK

    async def _has_unfiltered_consumer(self) -> bool:
        method, offset = f"CONSUMER.LIST.{self._stream}", 0
        while page := (await jetstream.call(self._nats, method, {"offset": offset}))["consumers"]:
            offset += len(page)
            for config in (consumer["config"] for consumer in page):
                for subject in config.get("filter_subjects") or [config.get("filter_subject") or ">"]:
                    if {"*", ">"}.intersection(subject.split(".")[:2]):
                        return True
        return False

    async def _remove(self, first: int, last: int, *, overwrite: bool) -> None:
        """The newest goes first, since the broker then shrinks the blocks as they empty."""
        newest = "SELECT seq FROM doomed WHERE seq BETWEEN ? AND ? ORDER BY seq DESC LIMIT ?"
        at_once = 1 if overwrite and self._rewrites_blocks else REMOVALS_AT_ONCE
        while batch := [seq for (seq,) in self._db.execute(newest, [first, last, at_once])]:
            await asyncio.gather(*(self._remove_one(seq, overwrite=overwrite) for seq in batch))
            self.left -= self._db.execute(
                "DELETE FROM doomed WHERE seq BETWEEN ? AND ?", [batch[-1], batch[0]]
            ).rowcount

    async def _remove_one(self, seq: int, *, overwrite: bool) -> None:
        method, request = f"STREAM.MSG.DELETE.{self._stream}", {"seq": seq, "no_erase": not overwrite}
        try:
            await jetstream.call(self._nats, method, request, jetstream.SLOW_CALL_SECONDS)
        except JetStreamError as error:
            if error.code not in _NOT_REMOVED or await jetstream.get_message(self._nats, self._stream, seq=seq):
                raise
