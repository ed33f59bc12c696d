"""Filling an empty cluster from a backup.

A mark on the broker keeps controllers away until every stream is whole. A restore that finds it there starts over, so
one that was killed at any moment is completed by running it again.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace
from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.jetstream import JetStreamError
from benchfleet.bus.restore_mark import RestoreMark, read_mark, remove_mark, write_mark
from benchfleet.client.backups.file import Backup, Batch, Consumer, Head, Stream, frames
from benchfleet.client.backups.filling import Filling
from benchfleet.client.backups.saving import durable_consumers, stored_streams
from benchfleet.client.channel import Channel
from benchfleet_proto import api, subjects
from benchfleet_proto.errors import InputError
from benchfleet_proto.spec import MAX_JOBS_PER_SUBMISSION
from benchfleet_proto.units import format_size

SKIPPED_IDS = 2 * MAX_JOBS_PER_SUBMISSION
SKIPPED_IDS_A_SECOND = 1000
"""Nobody knows how many ids were given out since the backup. With these, more are skipped than can well have been."""
STATUS_SECONDS = 1.0
STAND_DOWN_SECONDS = 10.0
INDEX_SECONDS = 300.0
POLL_SECONDS = 0.1
NOTICE_SECONDS = 10.0
_USERS_DATA = (subjects.SPECS_STREAM, subjects.RESULTS_STREAM)


async def restore(channel: Channel, head: Head, backup: Backup, notice: Callable[[str], None]) -> None:
    """Restore a backup that has been checked."""
    nats = await channel.nats()
    earlier, names = await read_mark(nats), await stored_streams(nats)
    had_controller = False
    if earlier is None or earlier.is_filled:
        if earlier and earlier.backup == head.id and not await _has_spec_after(nats, earlier.last_spec or 0):
            notice("the cluster has been restored from this backup already, and is left as it is")
            return
        status = await _status(channel) if names else None
        await _refuse_unless_empty(channel, names, status)
        had_controller = status is not None
    consumers = await durable_consumers(nats) if subjects.RESULTS_STREAM in names else []
    skipped = SKIPPED_IDS + int(SKIPPED_IDS_A_SECOND * max(time.time() - head.saved_at, 0))
    mark = RestoreMark(id=os.urandom(8).hex(), backup=head.id, saved_at=head.saved_at, skipped_ids=skipped)
    await write_mark(nats, mark)
    await _clear(channel, had_controller)
    await _refuse_without_room(nats, mark, backup)
    await _fill(nats, backup, consumers, notice)
    if await read_mark(nats) != mark:
        raise InputError("another restore began meanwhile; let it finish")
    await write_mark(nats, replace(mark, last_spec=await _last_spec(nats)))
    if had_controller:
        await _await_controller(channel, notice)


async def _refuse_unless_empty(channel: Channel, names: list[str], status: api.Status | None) -> None:
    nats = await channel.nats()
    counts = [(await jetstream.stream_info(nats, name)).state.messages for name in _USERS_DATA if name in names]
    if any(counts) or (status and any(status.jobs.values())):
        is_local = channel.cluster and channel.cluster.local
        fix = (
            "set BENCHFLEET_HOME to a new folder"
            if is_local
            else "stop the controller, and give nats-server a new store"
        )
        raise InputError(f"the cluster has jobs, and `restore` fills only an empty one; {fix}")


async def _clear(channel: Channel, had_controller: bool) -> None:
    """Delete the streams, once the active controller has noticed that its lease is gone."""
    nats = await channel.nats()
    await _delete(nats, subjects.LEASE_STREAM)
    deadline = time.monotonic() + STAND_DOWN_SECONDS
    while had_controller and time.monotonic() < deadline and await _status(channel):
        await asyncio.sleep(POLL_SECONDS)
    for name in [subjects.PROBE_STREAM, *await stored_streams(nats)]:
        await _delete(nats, name)


async def _await_controller(channel: Channel, notice: Callable[[str], None]) -> None:
    """Wait while the controller builds its index, so that the next command is answered."""
    deadline = time.monotonic() + INDEX_SECONDS
    while not await _status(channel):
        if time.monotonic() > deadline:
            notice("the streams are restored, but the controller does not answer yet; see its log")
            return
        await asyncio.sleep(POLL_SECONDS)


async def _refuse_without_room(nats: Client, mark: RestoreMark, backup: Backup) -> None:
    """NATS tells whether it has room only by refusing to reserve it."""
    needed = backup.stored_bytes * 9 // 8
    try:
        await write_mark(nats, mark, reserving=needed)
    except JetStreamError as error:
        if not jetstream.lacks_room(error):
            raise
        await remove_mark(nats)
        fix = "free its disk, or raise its max_file_store (`init --store-size`)"
        raise InputError(f"the broker has no room for {format_size(needed)}; {fix}") from error
    await write_mark(nats, mark)


async def _fill(nats: Client, backup: Backup, present: list[Consumer], notice: Callable[[str], None]) -> None:
    """Write the backup's streams. Consumers that were made on the empty cluster are kept, and get every result."""
    replicas = (await jetstream.stream_info(nats, subjects.RESTORE_STREAM)).config["num_replicas"]
    done, noticed = Backup(path=backup.path), time.monotonic()
    filling: Filling | None = None
    fillings = []
    unread = frames(Path(backup.path))
    while frame := await asyncio.to_thread(next, unread, None):
        if isinstance(frame, Stream):
            if frame.name == subjects.RESULTS_STREAM:
                saved = {consumer.config["durable_name"] for consumer in frame.consumers}
                frame.consumers += (
                    Consumer(one.config, 0) for one in present if one.config["durable_name"] not in saved
                )
            fillings.append(filling := Filling(nats, frame, replicas))
            await filling.begin()
        elif isinstance(frame, Batch) and filling:
            await filling.add(frame.messages)
        done.count(frame)
        if time.monotonic() > noticed + NOTICE_SECONDS:
            noticed = time.monotonic()
            notice(f"restored {format_size(done.stored_bytes)} of {format_size(backup.stored_bytes)}")
    for filling in fillings:
        await filling.finish()


async def _last_spec(nats: Client) -> int:
    """The last sequence of the specs stream. Later submissions are stored after it."""
    with contextlib.suppress(JetStreamError):
        return (await jetstream.stream_info(nats, subjects.SPECS_STREAM)).state.last_seq
    return -1


async def _has_spec_after(nats: Client, seq: int) -> bool:
    """Whether anything has been submitted since. The last sequence does not tell, as a deletion may have moved it."""
    with contextlib.suppress(JetStreamError):
        query = {"seq": seq + 1, "next_by_subj": f"{subjects.SPECS}.>"}
        return await jetstream.get_message(nats, subjects.SPECS_STREAM, **query) is not None
    return True


async def _status(channel: Channel) -> api.Status | None:
    """The active controller's status. None if there is none, or if it waits for a restore."""
    with contextlib.suppress(TimeoutError, InputError):
        async with asyncio.timeout(STATUS_SECONDS):
            return await channel.call(api.GetStatus(), api.Status)
    return None


async def _delete(nats: Client, stream: str) -> None:
    try:
        await jetstream.call(nats, f"STREAM.DELETE.{stream}", timeout=jetstream.SLOW_CALL_SECONDS)
    except JetStreamError as error:
        if error.code != jetstream.NO_STREAM:
            raise
