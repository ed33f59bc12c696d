"""Copying a running cluster's streams as they were at one moment. The controller takes no part, so it is not held up.

JetStream's own snapshots are not used: each stream's is of another moment, and nats-server 2.10 cannot read 2.15's.
"""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path

from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.reader import StreamReader
from benchfleet.bus.restore_mark import read_mark
from benchfleet.client.backups.file import Backup, Batch, Consumer, Frame, Head, Message, Stream, writing
from benchfleet_proto import subjects
from benchfleet_proto.errors import InputError, UnreachableError
from benchfleet_proto.units import MIB

BATCH_MESSAGES = 128
BATCH_BYTES = 4 * MIB
"""A restore stores a batch at a time, with a wait for the disk for each message, and within one call's timeout."""
TRIES = 20
_FED_BY_JOURNAL = (subjects.RESULTS_STREAM, subjects.SPECS_STREAM)
_NOT_SAVED = (subjects.RESTORE_STREAM, subjects.PROBE_STREAM)


async def stored_streams(nats: Client) -> list[str]:
    """The names of the streams that hold the cluster's data."""
    names: list[str] = []
    while page := (await jetstream.call(nats, "STREAM.NAMES", {"offset": len(names)}))["streams"]:
        names += page
    return sorted(name for name in names if name.startswith("BENCHFLEET_") and name not in _NOT_SAVED)


async def durable_consumers(nats: Client, stream: str = subjects.RESULTS_STREAM) -> list[Consumer]:
    found: list[Consumer] = []
    method, offset = f"CONSUMER.LIST.{stream}", 0
    while page := (await jetstream.call(nats, method, {"offset": offset}))["consumers"]:
        offset += len(page)
        durable = (info for info in page if info["config"].get("durable_name"))
        found += (Consumer(info["config"], info["ack_floor"]["stream_seq"]) for info in durable)
    return found


async def save(nats: Client, path: Path) -> Backup:
    if (mark := await read_mark(nats)) and not mark.is_filled:
        raise InputError(mark.UNFINISHED)
    if subjects.JOURNAL_STREAM not in (names := await stored_streams(nats)):
        raise InputError("the broker holds no benchfleet cluster, so there is nothing to save; check --server")
    backup = Backup(path=str(path))
    with writing(path) as add:
        async for frame in _frames(nats, names):
            backup.count(frame)
            await asyncio.to_thread(add, frame)
    backup.file_bytes = path.stat().st_size
    return backup


async def _frames(nats: Client, names: list[str]) -> AsyncIterator[Frame]:
    yield Head(os.urandom(8).hex(), time.time())
    consumers = {name: await durable_consumers(nats, name) for name in subjects.SUBSCRIBED_STREAMS if name in names}
    done_through = await _last_seq(nats, subjects.DELETIONS_STREAM) if subjects.DELETIONS_STREAM in names else 0
    journal, ends = await _choose_moment(nats)
    # Later logs would do no harm, but a flood must not keep the backup from ending.
    ends[subjects.LOGS_STREAM] = await _last_seq(nats, subjects.LOGS_STREAM)
    # A deletion erases what a record or a job file lists before that itself, so those are copied first. The deletions
    # come last, and those that end meanwhile are saved as unfinished, so that the restored cluster finishes them.
    for name in sorted(names, key=lambda name: (name not in _FED_BY_JOURNAL, name == subjects.DELETIONS_STREAM)):
        config = (await jetstream.stream_info(nats, name)).config
        yield Stream(name, config, consumers.get(name, []))
        if name == subjects.JOURNAL_STREAM:
            for batch in journal:
                yield batch
        else:
            async for batch in _batches(nats, name, config["subjects"][0], ends.get(name, math.inf)):
                if name == subjects.DELETIONS_STREAM:
                    kept = (
                        one
                        for one in batch.messages
                        if one.seq <= done_through or one.subject != subjects.DELETION_DONE
                    )
                    batch.messages[:] = kept
                if batch.messages:
                    yield batch


async def _choose_moment(nats: Client) -> tuple[list[Batch], dict[str, float]]:
    """Copy the journal, and find the sequences up to which results and submissions agree with that copy.

    Those streams follow the journal, so ends that are read before it hold nothing that it lacks. It holds all that they
    lack, unless a snapshot was written in between.
    """
    name = subjects.JOURNAL_STREAM
    for _ in range(TRIES):
        before = await _last_seq(nats, name)
        ends: dict[str, float] = {stream: await _last_seq(nats, stream) for stream in _FED_BY_JOURNAL}
        state = (await jetstream.stream_info(nats, name)).state
        snapshot = await jetstream.get_message(nats, name, last_by_subj=subjects.JOURNAL_SNAPSHOT)
        if snapshot and snapshot.seq > before:
            continue
        journal = [batch async for batch in _batches(nats, name, f"{subjects.JOURNAL}.>", state.last_seq)]
        if sum(len(batch.messages) for batch in journal) == state.messages:  # Nothing was trimmed meanwhile.
            return journal, ends
    raise UnreachableError("the journal changes faster than it can be copied; run `backup` nearer to the broker")


async def _last_seq(nats: Client, stream: str) -> int:
    return (await jetstream.stream_info(nats, stream)).state.last_seq


async def _batches(nats: Client, stream: str, subject: str, end: float) -> AsyncIterator[Batch]:
    messages: list[Message] = []
    size = 0
    async with StreamReader(nats, stream, subject) as reader:
        async for arrived in reader.backlog_batches():
            for stored in (stored for stored in arrived if stored.seq <= end):
                # The broker's own headers are conditions on a write, which would not hold a second time.
                headers = {key: value for key, value in (stored.headers or {}).items() if not key.startswith("Nats-")}
                messages.append(Message(stored.seq, stored.subject, headers, stored.data))
                size += len(stored.data)
                if len(messages) == BATCH_MESSAGES or size >= BATCH_BYTES:
                    yield Batch(messages)
                    messages, size = [], 0
            if reader.next_seq > end:
                break
    if messages:
        yield Batch(messages)
