"""Making the streams, and what their limits are known by."""

import asyncio
import contextlib
import math
from typing import Any

import nats.errors
from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.jetstream import JetStreamError
from benchfleet.bus.stream_settings import NO_LIMIT, create_stream, sized
from benchfleet.server.settings import Settings
from benchfleet_proto import subjects
from benchfleet_proto.errors import InputError, UnreachableError
from benchfleet_proto.nats_client import is_clustered
from benchfleet_proto.subjects import LEASE_STREAM, PROBE_STREAM
from benchfleet_proto.units import GIB, MIB, format_size

LEASE_SUBJECT = f"$KV.{subjects.LEASE_BUCKET}.controller"
MIN_PAYLOAD_BYTES = MIB
PROBED_BYTES = (MIB, 2**48)
CLUSTER_SETTLE_SECONDS = 1.5

_SIZES_OF_RELEASE_0_2 = {10 * GIB >> halvings for halvings in range(16)}
"""The fixed limits that release 0.2 gave the log and artifact streams, which it left without a description."""


async def ensure_streams(client: Client, settings: Settings) -> None:
    if client.max_payload < MIN_PAYLOAD_BYTES:
        raise InputError(f"the broker's max_payload is {format_size(client.max_payload)}; set it to 1MB or more")
    try:
        await jetstream.call(client, "INFO")
    except (nats.errors.NoRespondersError, JetStreamError) as error:
        if isinstance(error, JetStreamError) and error.code not in jetstream.NOT_ENABLED:
            raise
        raise UnreachableError(
            "the server has no JetStream; start nats-server with -js, or free its disk and restart it"
        ) from error
    streams: dict[str, dict[str, Any]] = {
        LEASE_STREAM: {"subjects": [f"$KV.{subjects.LEASE_BUCKET}.>"], "max_msgs_per_subject": 1},
        subjects.JOURNAL_STREAM: {"subjects": [f"{subjects.JOURNAL}.>"]},
        subjects.RESULTS_STREAM: {"subjects": [f"{subjects.RESULTS}.>"]},
        subjects.SPECS_STREAM: {"subjects": [f"{subjects.SPECS}.>"]},
        subjects.REVISIONS_STREAM: {"subjects": [f"{subjects.REVISIONS}.>"]},
        subjects.DELETIONS_STREAM: {"subjects": [f"{subjects.DELETIONS}.>"]},
        subjects.ACCEPTED_STREAM: {"subjects": [f"{subjects.ACCEPTED}.>"]},
        # When it is full, agents keep their spools. Discarding old messages would let one job evict another's log.
        subjects.LOGS_STREAM: {"subjects": [f"{subjects.LOGS}.>"], "discard": "new", **sized(NO_LIMIT)},
    }
    for name, config in streams.items():
        chosen: dict[str, Any] = {"num_replicas": settings.replicas} if settings.replicas else {}
        if name == subjects.REVISIONS_STREAM:
            # It once kept only a job's latest. What the broker drops stays on its disk, where `delete` cannot reach.
            chosen["max_msgs_per_subject"] = NO_LIMIT
        if name == subjects.LOGS_STREAM and settings.log_storage:
            chosen |= sized(settings.log_storage)
        try:
            await _ensure(client, name, config, chosen)
        except JetStreamError as error:
            if error.code in jetstream.NO_ROOM and "max_bytes" in chosen:
                size = format_size(settings.log_storage or 0)
                raise InputError(f"the broker has no room for {size} of logs; lower --log-storage") from error
            if error.code == jetstream.NO_PEERS:
                fix = "start the other servers, or if all run, restart them one by one; --replicas 1 needs only one"
                raise UnreachableError(f"the NATS cluster cannot place {name} ({error}); {fix}") from error
            if error.code == jetstream.NOT_CLUSTERED:
                raise InputError("--replicas above 1 needs a cluster of NATS servers; leave it out") from error
            raise


async def _ensure(client: Client, name: str, config: dict[str, Any], chosen: dict[str, Any]) -> None:
    try:
        existing = (await jetstream.stream_info(client, name)).config
    except JetStreamError as error:
        if error.code != jetstream.NO_STREAM:
            raise
    else:
        if existing | chosen != existing:
            await jetstream.call(client, f"STREAM.UPDATE.{name}", existing | chosen)
        return
    await create_stream(client, name, config | chosen, chosen.get("num_replicas"))


def is_self_sizing(config: dict[str, Any]) -> bool:
    if config.get("description"):
        return config | sized(config["max_bytes"]) == config
    return config["max_bytes"] in _SIZES_OF_RELEASE_0_2


async def unreserved_room(client: Client, *, in_haste: bool = False) -> int:
    """What the broker lets one more stream reserve, to within 2%. It tells that only by refusing to reserve more.

    A NATS cluster takes a moment to learn that a reservation has ended. `in_haste` does not wait, and may find less.
    """
    settle_seconds = CLUSTER_SETTLE_SECONDS if is_clustered(client) and not in_haste else 0
    # One that a killed controller left behind would hold its room for ever.
    with contextlib.suppress(JetStreamError):
        await jetstream.call(client, f"STREAM.DELETE.{PROBE_STREAM}")
        await asyncio.sleep(settle_seconds)
    granted, (low, high) = 0, PROBED_BYTES
    while high > low * 1.02:
        size = math.isqrt(low * high)
        probe = {"name": PROBE_STREAM, "storage": "file", "max_bytes": size}
        try:
            await jetstream.call(client, f"STREAM.CREATE.{PROBE_STREAM}", probe)
        except JetStreamError as error:
            if not jetstream.lacks_room(error):
                raise
            high = size
        else:
            await jetstream.call(client, f"STREAM.DELETE.{PROBE_STREAM}")
            await asyncio.sleep(settle_seconds)
            granted = low = size
    return granted
