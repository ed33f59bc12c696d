"""Which controller is active. The lease only avoids needless contests: safety comes from the journal's fence."""

import asyncio
import time

from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.service.streams import LEASE_STREAM, LEASE_SUBJECT

LEASE_SECONDS = 3.0
RENEW_SECONDS = 0.75


class Lease:
    def __init__(self, holder: str) -> None:
        self._holder = holder.encode()
        self._revision = 0
        self._renewed = 0.0
        self._rival: tuple[int, float] | None = None
        """The revision last seen that was another's, and since when. Only our own clock is used."""

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() - self._renewed < LEASE_SECONDS

    async def try_to_take(self, nats: Client) -> bool:
        entry = await jetstream.get_message(nats, LEASE_STREAM, last_by_subj=LEASE_SUBJECT)
        revision, now = entry.seq if entry else 0, time.monotonic()
        # If the lease vanished with the store, its last holder gets a head start: it has the state in memory.
        if entry.data not in (b"", self._holder) if entry else self._rival:
            if self._rival is None or self._rival[0] != revision:
                self._rival = revision, now
            if now - self._rival[1] < LEASE_SECONDS:
                return False
        self._revision = revision
        try:
            await self._write(nats, self._holder)
        except jetstream.JetStreamError as error:
            if error.code in jetstream.WRONG_SEQUENCE:
                return False
            raise
        self._rival = None
        return True

    async def keep(self, nats: Client) -> None:
        """Runs until the lease is lost, and then raises."""
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            await self._write(nats, self._holder)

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
