"""Putting chunks into the broker's streams and getting them back, through restarts of the broker."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.jetstream import JetStreamError
from benchfleet.client.channel import RETRY_SECONDS, Channel
from benchfleet_proto.connection import BUS_ERRORS
from benchfleet_proto.errors import UnreachableError

OUTAGE_SECONDS = 60.0
_STARTING = (10008, jetstream.NO_STREAM)

T = TypeVar("T")


async def put(channel: Channel, subject: str, data: bytes) -> None:
    """Store one message in its stream. Raises `JetStreamError` if the broker refuses."""
    await patiently(channel, lambda nats: jetstream.append(nats, subject, data, {}))


async def get(channel: Channel, stream: str, subject: str) -> bytes | None:
    found = await patiently(channel, lambda nats: jetstream.get_message(nats, stream, last_by_subj=subject))
    return found.data if found else None


async def patiently(channel: Channel, call: Callable[[Client], Awaitable[T]]) -> T:
    """Make a JetStream call, again and again while the broker is away or starting."""
    deadline = time.monotonic() + OUTAGE_SECONDS
    while True:
        nats, problem = await channel.nats(), "the connection is lost"
        try:
            if nats.is_connected:
                return await call(nats)
        except (*BUS_ERRORS, JetStreamError) as error:
            if isinstance(error, JetStreamError) and error.code not in _STARTING:
                raise
            problem = str(error) or "no answer"
        channel.check_access()
        if time.monotonic() > deadline:
            raise UnreachableError(f"the broker stopped in the middle of a transfer ({problem}); try again")
        await asyncio.sleep(RETRY_SECONDS)
