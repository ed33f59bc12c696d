"""Waiting for jobs. Published results make it quick; asking the controller now and then makes it sure."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence

import msgspec
from nats.aio.msg import Msg

from benchfleet.client.channel import Channel, list_jobs
from benchfleet.text import ranges
from benchfleet_proto import api, subjects
from benchfleet_proto.errors import UnreachableError
from benchfleet_proto.record import FINAL_STATES, JobRecord

POLL_SECONDS = 1.0
JOBS_PER_POLL_SECOND = 20_000
"""A poll costs the controller time for each unfinished job, so large sweeps are polled less often."""
MAX_RANGES_IN_REQUEST = 10_000
MISSING_SECONDS = 15.0
"""How long a job may be unknown before it is given up: after a loss of the store, agents bring theirs back."""


class _Id(msgspec.Struct):
    id: int


_decode_id = msgspec.json.Decoder(_Id).decode
_decode_record = msgspec.json.Decoder(JobRecord).decode


async def as_finished(
    channel: Channel, wanted: Sequence[api.IdRange], on_progress: Callable[[api.Progress], None] | None
) -> AsyncIterator[JobRecord]:
    """Each job's final record, once, as it ends. Ids that never were jobs are passed over."""
    waiting = set(ranges.ids_in(wanted))
    seen_unfinished: set[int] = set()
    missing_since: float | None = None
    published: asyncio.Queue[JobRecord] = asyncio.Queue()

    def receive(message: Msg) -> None:
        with contextlib.suppress(msgspec.MsgspecError):
            if _decode_id(message.data).id in waiting:
                published.put_nowait(_decode_record(message.data))

    async with channel.listening(f"{subjects.RESULTS}.>", receive):
        while waiting:
            progress = await channel.call(api.Unfinished(ranges=list(wanted)), api.Progress, math.inf)
            unfinished = set(ranges.ids_in(progress.unfinished))
            seen_unfinished |= unfinished
            while not published.empty():
                if (record := published.get_nowait()).id in waiting:
                    waiting.remove(record.id)
                    yield record
            async for record in records(channel, ranges.ranges_of(waiting - unfinished), math.inf):
                if record.state in FINAL_STATES:
                    waiting.remove(record.id)
                    yield record
                else:
                    unfinished.add(record.id)
            # Until the last job has ended, an unused id may yet become a repeat that `precision` calls for.
            if not unfinished:
                waiting &= seen_unfinished
            missing_since = (missing_since or time.monotonic()) if waiting and waiting.isdisjoint(unfinished) else None
            if missing_since and time.monotonic() - missing_since > MISSING_SECONDS:
                raise lost_with_the_store(ranges.format_ranges(ranges.ranges_of(waiting)[:10]))
            if on_progress:
                on_progress(progress)
            deadline = asyncio.get_running_loop().time() + max(POLL_SECONDS, len(waiting) / JOBS_PER_POLL_SECOND)
            while waiting and (unfinished or missing_since) and (found := await _next(published, deadline)):
                if found.id in waiting:
                    waiting.remove(found.id)
                    unfinished.discard(found.id)
                    yield found


async def records(channel: Channel, wanted: Sequence[api.IdRange], patience: float) -> AsyncIterator[JobRecord]:
    for start in range(0, len(wanted), MAX_RANGES_IN_REQUEST):
        request = api.ListJobs(ranges=list(wanted[start : start + MAX_RANGES_IN_REQUEST]))
        async for record in list_jobs(channel, request, patience):
            yield record


def lost_with_the_store(jobs: object) -> UnreachableError:
    return UnreachableError(f"the cluster no longer knows job {jobs}; it was deleted, or the broker has lost its store")


async def _next(queue: asyncio.Queue[JobRecord], deadline: float) -> JobRecord | None:
    if not queue.empty() and asyncio.get_running_loop().time() < deadline:
        return queue.get_nowait()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            return await queue.get()
    return None
