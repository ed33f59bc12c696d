"""Asking the cluster once, however many tabs want the answer, and only while one does."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass

import msgspec

from benchfleet.plumbing.tasks import stop_tasks
from benchfleet_proto.errors import BenchfleetError, InputError

FRESH_SECONDS = 1.0
REST_FACTOR = 8
"""After an answer that took long, wait this many times as long, so that a large cluster is asked less often."""
MAX_REST_SECONDS = 10.0
WAIT_SECONDS = 0.1
"""How long a tab waits for a new answer before it gets the last one."""
FIRST_WAIT_SECONDS = 2.0
"""How long a tab waits when there is no recent answer to fall back on."""
MAX_READINGS = 200


class Answer(msgspec.Struct):
    value: msgspec.Raw
    """The last good answer as JSON, or null."""
    age: float | None
    problem: str | None
    waited: float
    """For how long the present question has gone unanswered."""


@dataclass
class _Reading:
    value: bytes = b"null"
    read_at: float | None = None
    problem: str | None = None
    asked_at: float = 0.0
    due: float = 0.0
    task: asyncio.Task[None] | None = None


class Readings:
    def __init__(self) -> None:
        self._readings: OrderedDict[Hashable, _Reading] = OrderedDict()

    async def read(
        self, key: Hashable, fetch: Callable[[], Awaitable[object]], fresh_seconds: float = FRESH_SECONDS
    ) -> Answer:
        reading = self._readings.setdefault(key, _Reading())
        self._readings.move_to_end(key)
        if (reading.task is None or reading.task.done()) and time.monotonic() >= reading.due:
            reading.asked_at = time.monotonic()
            reading.task = asyncio.create_task(_refresh(reading, fetch, fresh_seconds))
        if len(self._readings) > MAX_READINGS and (oldest := self._readings.popitem(last=False)[1].task):
            await stop_tasks(oldest)
        assert reading.task
        is_recent = reading.read_at is not None and reading.asked_at - reading.read_at < 2 * MAX_REST_SECONDS
        deadline = reading.asked_at + (WAIT_SECONDS if is_recent else FIRST_WAIT_SECONDS)
        await asyncio.wait([reading.task], timeout=max(deadline - time.monotonic(), 0))
        if reading.task.done() and not reading.task.cancelled():
            reading.task.result()
        now = time.monotonic()
        return Answer(
            value=msgspec.Raw(reading.value),
            age=None if reading.read_at is None else now - reading.read_at,
            problem=reading.problem,
            waited=0 if reading.task.done() else now - reading.asked_at,
        )

    async def close(self) -> None:
        await stop_tasks(*(reading.task for reading in self._readings.values() if reading.task))


async def _refresh(reading: _Reading, fetch: Callable[[], Awaitable[object]], fresh_seconds: float) -> None:
    try:
        reading.value = msgspec.json.encode(await fetch())
    except BenchfleetError as error:
        reading.problem, reading.due = str(error), time.monotonic() + FRESH_SECONDS
        if isinstance(error, InputError):  # What was read has gone, as a deleted job has.
            reading.value = b"null"
        return
    reading.read_at, reading.problem = time.monotonic(), None
    rest = min(REST_FACTOR * (reading.read_at - reading.asked_at), MAX_REST_SECONDS)
    reading.due = max(reading.asked_at + fresh_seconds, reading.read_at + rest)
