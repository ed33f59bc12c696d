"""Which controller is active. The lease only avoids needless contests: safety comes from the journal's fence."""

import asyncio
import time

from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.server.store.streams import LEASE_SUBJECT
from benchfleet_proto.subjects import LEASE_STREAM

LEASE_SECONDS = 3.0
RENEW_SECONDS = 0.75
MAX_GRACE_SECONDS = 60.0
SETTLED_AFTER_RENEWALS = 10


class Lease:
    def __init__(self, holder: str) -> None:
        self._holder = holder.encode()
        self._revision = 0
        self._renewed = 0.0
        self._rival: tuple[int, float] | None = None
        """The revision last seen that was another's, and since when. Only our own clock is used."""
        self._rival_renewals = 0
        self._grace = 0.0
        """Extra time for a rival after we lost the lease by being busy. It has the same work, and would lose it too."""

    @property
    def rival_is_alive(self) -> bool:
        return self._rival_renewals > 0

    def listen_afresh(self) -> None:
        """Count the rival's silence from now on. Before a new connection, the silence may have been the broker's."""
        if self._rival:
            self._rival = -1, time.monotonic()

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() - self._renewed < LEASE_SECONDS

    async def try_to_take(self, nats: Client) -> bool:
        entry = await jetstream.get_message(nats, LEASE_STREAM, last_by_subj=LEASE_SUBJECT)
        revision, now = entry.seq if entry else 0, time.monotonic()
        # If the lease vanished with the store, its last holder gets a head start: it has the state in memory.
        if entry.data not in (b"", self._holder) if entry else self._rival:
            if self._rival is None or self._rival[0] != revision:
                self._rival_renewals += self._rival is not None and 0 < self._rival[0] < revision
                self._rival = revision, now
            if self._rival_renewals >= SETTLED_AFTER_RENEWALS:
                self._grace = 0.0
            if now - self._rival[1] < LEASE_SECONDS + self._grace:
                return False
        self._revision = revision
        try:
            await self._write(nats, self._holder)
        except jetstream.JetStreamError as error:
            if error.code in jetstream.WRONG_SEQUENCE:
                return False
            raise
        self._rival, self._rival_renewals, self._grace = None, 0, 0.0
        return True

    async def keep(self, nats: Client) -> None:
        """Renew the lease until it is lost, and then raise."""
        try:
            while True:
                worked = time.process_time()
                await asyncio.sleep(RENEW_SECONDS)
                await self._write(nats, self._holder)
        finally:
            # CPU time, because a controller that was only frozen must be quick to take over again.
            busy = time.process_time() - worked
            self._grace = min(3 * busy, MAX_GRACE_SECONDS) if busy > LEASE_SECONDS / 2 else 0.0

    async def release(self, nats: Client) -> None:
        entry = await jetstream.get_message(nats, LEASE_STREAM, last_by_subj=LEASE_SUBJECT)
        if entry and entry.data == self._holder:
            self._revision = entry.seq
            await self._write(nats, b"")

    async def _write(self, nats: Client, value: bytes) -> None:
        started = time.monotonic()
        headers = {"Nats-Expected-Last-Subject-Sequence": str(self._revision)}
        self._revision = await jetstream.append(nats, LEASE_SUBJECT, value, headers, timeout=LEASE_SECONDS)
        self._renewed = started
