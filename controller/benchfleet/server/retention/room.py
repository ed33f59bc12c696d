"""Sharing the broker's room out between logs and artifacts, so that neither is evicted while there is some to spare.

A stream's limit is also a reservation, and a server that restarts with less room than is reserved cannot serve its
streams. So a limit does not claim all that the stream may come to. It keeps ahead of what the stream holds.
"""

import asyncio
import contextlib
import math
import shutil
import time
from collections.abc import Mapping
from typing import NamedTuple

import structlog
from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.jetstream import JetStreamError, StreamInfo
from benchfleet.bus.stream_settings import sized
from benchfleet.server.settings import Settings
from benchfleet.server.store.streams import is_self_sizing, unreserved_room
from benchfleet_proto import subjects
from benchfleet_proto.units import GIB, MIB

SHARED_STREAMS = (subjects.LOGS_STREAM, subjects.ARTIFACTS_STREAM)
OTHER_STREAMS = (
    subjects.FILES_STREAM,
    subjects.JOURNAL_STREAM,
    subjects.RESULTS_STREAM,
    subjects.SPECS_STREAM,
    subjects.REVISIONS_STREAM,
    subjects.ACCEPTED_STREAM,
    subjects.DELETIONS_STREAM,
)
OTHERS_SECONDS = 5.0
"""How often the other streams are looked at. They grow slowly."""
MEASURE_AGAIN_SECONDS = 30.0
FILES_BYTES = 5 * GIB // 2
FILES_PARTS = 12
"""Shipped files are copies, and get `FILES_BYTES` or one part in so many of the room, whichever is less."""
KEPT_FREE_BYTES = 64 * MIB
"""Room kept for the journal and new results: a tenth of the whole, or this if it is more, but at most 30%."""
AHEAD_BYTES = 16 * GIB
"""How far a limit keeps ahead on a large broker. A stream can take this much while no controller runs."""
DISK_RESERVE_BYTES = 2 * GIB
UNCONTESTED_BYTES = 16 * GIB
"""Other files that fill the broker's disk never press logs and artifacts below this."""
IN_FLIGHT_BYTES = 64 * MIB
"""The most that can arrive between a look at a stream and a change of its limit."""

log = structlog.get_logger()


class Usage(NamedTuple):
    bytes: int
    last_seq: int
    capacity: int
    """What the stream may hold for now. 0 if it has no limit."""


def share_out(pool: int, used: Mapping[str, int]) -> dict[str, int]:
    """What each stream may hold: what it has, and an equal part of what is left.

    As the pool fills, the larger stream is the first to come near its share, and so the one that makes room.
    """
    spare, shares = (pool - sum(used.values())) // len(used), {}
    for name, size in used.items():
        ahead = max(min(pool // 4, AHEAD_BYTES), size // 2)
        # A pool can shrink at a stroke, and a stream that holds less than its equal part must not pay for that.
        untouched = min(pool // len(used), size + size // 8 + MIB)
        shares[name] = max(size + min(spare, ahead), untouched, MIB)
    return shares


class Room:
    def __init__(self, nats: Client, settings: Settings) -> None:
        self._nats, self._settings = nats, settings
        self._turn = asyncio.Lock()
        self._total: int | None = None
        """What the broker lets our streams reserve. It changes only with a restart, which ends the term."""
        self._measure_after = self._others_due = -math.inf
        self._streams: dict[str, StreamInfo] = {}

    async def size_new_streams(self) -> None:
        """Give new streams, which are made without a limit, their first one."""
        files = subjects.FILES_STREAM
        await self._look_at(*SHARED_STREAMS, files)
        files_are_new = is_self_sizing(self._streams[files].config) and not self._limit(files)
        if not files_are_new and all(map(self._limit, self._self_sizing())):
            return
        if total := await self._measured(in_haste=True):
            if files_are_new:
                await self._resize(files, min(total // FILES_PARTS, FILES_BYTES), is_idle=True)
            await self.usage(subjects.LOGS_STREAM)
        # Nothing is purged on the strength of a hasty figure.
        self._total = None

    async def usage(self, stream: str) -> Usage:
        """Look at a shared stream, having first brought the limits up to date."""
        async with self._turn:
            earlier = dict(self._streams)
            await self._look_at(*SHARED_STREAMS)
            shares = await self._shares()
            # Those that shrink go first, since the others need what they give up.
            for name in sorted(shares, key=lambda name: shares[name] - self._limit(name)):
                is_idle = name in earlier and earlier[name].state.last_seq == self._streams[name].state.last_seq
                await self._resize(name, shares[name], is_idle)
            state = self._streams[stream].state
            limits = [limit for limit in (self._limit(stream), shares.get(stream)) if limit]
            return Usage(state.bytes, state.last_seq, min(limits, default=0))

    async def _shares(self) -> dict[str, int]:
        """New limits for the streams whose size nobody has chosen. Empty while the limits can stay as they are."""
        ours = self._self_sizing()
        if not ours or not (self._total is not None or any(map(self._needs_sizing, ours))):
            return {}
        if time.monotonic() >= self._others_due:
            await self._look_at(*OTHER_STREAMS)
            self._others_due = time.monotonic() + OTHERS_SECONDS
        if (total := await self._measured()) is None:
            return {}
        others = [name for name in self._streams if name not in ours]
        room = total - sum(map(self._limit, others))
        pool = room - max(room // 10, min(KEPT_FREE_BYTES, room * 3 // 10))
        pool -= sum(self._streams[name].state.bytes for name in others if not self._limit(name))
        used = {name: self._streams[name].state.bytes for name in ours}
        if self._settings.broker_disk:
            with contextlib.suppress(OSError):
                free = shutil.disk_usage(self._settings.broker_disk).free
                pool = min(pool, max(sum(used.values()) + free - DISK_RESERVE_BYTES, UNCONTESTED_BYTES))
        return share_out(pool, used)

    async def _look_at(self, *names: str) -> None:
        for name in names:
            self._streams[name] = await jetstream.stream_info(self._nats, name)

    def _self_sizing(self) -> list[str]:
        chosen = {subjects.LOGS_STREAM} if self._settings.log_storage else set()
        return [name for name in SHARED_STREAMS if name not in chosen and is_self_sizing(self._streams[name].config)]

    def _needs_sizing(self, name: str) -> bool:
        """Whether the stream is new to us, or half full. Only then is the room measured, since that takes a while."""
        info = self._streams[name]
        return not info.config.get("description") or 2 * info.state.bytes >= self._limit(name)

    async def _measured(self, *, in_haste: bool = False) -> int | None:
        if self._total is None and time.monotonic() >= self._measure_after:
            try:
                unreserved = await unreserved_room(self._nats, in_haste=in_haste)
                self._total = unreserved + sum(map(self._limit, self._streams))
            except (JetStreamError, TimeoutError) as error:
                # A NATS cluster may put the probe on a server that is down. The fleet can do without it.
                log.warning("room_not_measured", why=str(error) or "no answer")
                self._measure_after = time.monotonic() + MEASURE_AGAIN_SECONDS
        return self._total

    async def _resize(self, name: str, wanted: int, is_idle: bool) -> None:
        info, limit = self._streams[name], self._limit(name)
        assert self._total is not None
        wanted = min(wanted, self._total - sum(self._limit(other) for other in self._streams if other != name))
        if not limit or wanted < limit:
            # The broker drops the oldest messages of a stream that is over its new limit, whatever they are.
            may_arrive = 0 if is_idle or not limit else IN_FLIGHT_BYTES
            wanted = max(wanted, info.state.bytes + max(info.state.bytes // 10, may_arrive), MIB)
            wanted = min(wanted, limit or wanted)
        if info.config.get("description") and 0.9 * limit < wanted < 1.01 * limit:
            return
        try:
            await jetstream.call(self._nats, f"STREAM.UPDATE.{name}", info.config | sized(wanted))
        except JetStreamError as error:
            if not jetstream.lacks_room(error):
                raise
            # Someone else has reserved some since, or the account's limit counts each replica.
            self._total -= max(wanted - limit, 0) // 2
        else:
            info.config |= sized(wanted)

    def _limit(self, name: str) -> int:
        return int(max(self._streams[name].config["max_bytes"], 0))
