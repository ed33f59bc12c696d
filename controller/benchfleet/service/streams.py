"""Making the streams."""

import os
from typing import Any

import nats.errors
from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.jetstream import JetStreamError
from benchfleet.service.settings import DEFAULT_LOG_STORAGE_BYTES, Settings
from benchfleet_proto import subjects
from benchfleet_proto.errors import InputError, UnreachableError
from benchfleet_proto.units import MIB, format_size

LEASE_STREAM = f"KV_{subjects.LEASE_BUCKET}"
LEASE_SUBJECT = f"$KV.{subjects.LEASE_BUCKET}.controller"
MIN_LOG_STORAGE_BYTES = MIB


async def ensure_streams(client: Client, settings: Settings) -> None:
    try:
        await jetstream.call(client, "INFO")
    except nats.errors.NoRespondersError as error:
        raise UnreachableError("the server has no JetStream; start nats-server with -js") from error
    streams: dict[str, dict[str, Any]] = {
        LEASE_STREAM: {"subjects": [f"$KV.{subjects.LEASE_BUCKET}.>"], "max_msgs_per_subject": 1},
        subjects.JOURNAL_STREAM: {"subjects": [f"{subjects.JOURNAL}.>"]},
        subjects.RESULTS_STREAM: {"subjects": [f"{subjects.RESULTS}.>"]},
        subjects.SPECS_STREAM: {"subjects": [f"{subjects.SPECS}.>"]},
        # When it is full, agents keep their spools. Discarding old messages would let one job evict another's log.
        subjects.LOGS_STREAM: {"subjects": [f"{subjects.LOGS}.>"], "discard": "new"},
    }
    for name, config in streams.items():
        chosen = {"num_replicas": settings.replicas, "max_bytes": settings.log_storage if "discard" in config else None}
        chosen = {key: value for key, value in chosen.items() if value is not None}
        try:
            await _ensure(client, name, config, chosen)
        except JetStreamError as error:
            if error.code in jetstream.NO_ROOM and "max_bytes" in chosen:
                size = format_size(settings.log_storage or 0)
                raise InputError(f"the broker has no room for {size} of logs; lower --log-storage") from error
            if "non-clustered" in str(error):
                raise InputError("--replicas above 1 needs a cluster of NATS servers; leave it out") from error
            raise


async def _ensure(client: Client, name: str, config: dict[str, Any], chosen: dict[str, int | None]) -> None:
    try:
        existing = (await jetstream.stream_info(client, name)).config
    except JetStreamError as error:
        if error.code != jetstream.NO_STREAM:
            raise
    else:
        if existing | chosen != existing:
            await jetstream.call(client, f"STREAM.UPDATE.{name}", existing | chosen)
        return
    clustered = len(client._server_info.get("connect_urls", ())) >= 3 or len(client.servers) >= 3
    defaults = {"name": name, "storage": "file", "num_replicas": 3 if clustered else 1}
    if "discard" in config and "max_bytes" not in chosen:
        defaults["max_bytes"] = await _room_for_logs(client)
    await jetstream.call(client, f"STREAM.CREATE.{name}", defaults | config | chosen)


async def _room_for_logs(client: Client) -> int:
    """At most half of what the broker may store. It tells that only by refusing to reserve more."""
    size, probe = DEFAULT_LOG_STORAGE_BYTES, f"BENCHFLEET_PROBE_{os.urandom(4).hex()}"
    while size > MIN_LOG_STORAGE_BYTES:
        try:
            await jetstream.call(
                client, f"STREAM.CREATE.{probe}", {"name": probe, "storage": "file", "max_bytes": 2 * size}
            )
        except JetStreamError as error:
            if "storage" not in str(error) and error.code not in jetstream.NO_ROOM:
                raise
            size //= 2
        else:
            await jetstream.call(client, f"STREAM.DELETE.{probe}")
            break
    return size
