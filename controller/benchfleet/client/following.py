"""One job as it happens: the start, the log and the end of each attempt."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from benchfleet.client import waiting
from benchfleet.client.channel import Channel
from benchfleet.client.stored_log import StoredLog, Tail
from benchfleet.plumbing.tasks import stop_tasks
from benchfleet_proto import subjects
from benchfleet_proto.errors import BenchfleetError, InputError
from benchfleet_proto.masking import Masker
from benchfleet_proto.record import FINAL_STATES, AttemptRecord, JobRecord, NodeShare, SetupRecord
from benchfleet_proto.units import format_size
from benchfleet_proto.workspaces import HOST_STEPS, SETUP_STEP


class Started(NamedTuple):
    attempt: AttemptRecord


class Ended(NamedTuple):
    attempt: AttemptRecord
    job: JobRecord


class SettingUp(NamedTuple):
    setup: SetupRecord


class SetupOutput(NamedTuple):
    data: bytes


Happening = SettingUp | SetupOutput | Started | bytes | Ended | JobRecord
"""The set-ups that the job waits for; for each attempt its start, its output and its end; last, the final record."""


class Follower:
    def __init__(
        self, channel: Channel, record: JobRecord, rank: int, step: str | None, notice: Callable[[str], None]
    ) -> None:
        self._only_setup = step in (*HOST_STEPS, SETUP_STEP) and step not in record.step_names
        if self._only_setup:
            step = None
        if step is not None and step not in record.step_names:
            raise InputError(f"job {record.id} has no step {step!r}; it has {', '.join(record.step_names)}")
        self._channel = channel
        self._record = record
        self._rank = rank
        self._step = None if step is None else record.step_names.index(step)
        self._notice = notice
        self._changed = asyncio.Event()
        self._setups_seen: set[str] = set()

    async def stored(self, number: int | None, tail: int | None) -> AsyncIterator[bytes]:
        """What an attempt has printed so far, step by step."""
        setup = self._setup(number) if self._only_setup else None
        if number is None and not (self._record.attempts or setup):
            self._notice(f"job {self._record.id} has no output: it is {self._record.state}, and has not run here")
            return
        last_lines = None if tail is None else Tail(tail)
        async for data in self._whole_setup(setup) if setup else self._by_step(self._attempt(number), patient=False):
            if last_lines:
                last_lines.add(data)
            else:
                yield data
        if last_lines:
            yield last_lines.value()

    async def follow(self, number: int | None, only: bool, tail: int | None) -> AsyncIterator[Happening]:
        """From attempt `number`, or the present one, to the job's end. With `only`, to that attempt's end."""
        attempts = self._record.attempts
        number = number or (attempts[-1].number if attempts else 1)
        events = f"{subjects.EVENTS}.*.*.{self._record.id}"
        async with self._channel.listening(events, lambda _: self._changed.set()):
            # Something may have happened before we listened.
            self._changed.set()
            while True:
                attempt = next((found for found in self._record.attempts if found.number >= number), None)
                if self._only_setup and attempt and not self._setups_seen:
                    await self._until_ended(attempt.number)
                    async for data in self.stored(attempt.number, tail):
                        yield data
                if self._only_setup and attempt:
                    return
                if attempt:
                    yield Started(attempt)
                    if not (attempt.failed_in_setup and attempt.token in self._setups_seen):
                        async for data in self._follow_attempt(self._attempt(attempt.number), tail):
                            yield data
                    if only:
                        return
                    number, tail = attempt.number + 1, None
                    yield Ended(self._attempt(attempt.number), self._record)
                elif self._record.state in FINAL_STATES:
                    if only:
                        self._attempt(number)
                    yield self._record
                    return
                elif self._record.setups and (setup := self._record.setups[0]).token not in self._setups_seen:
                    self._setups_seen.add(setup.token)
                    yield SettingUp(setup)
                    async for data in self._follow_setup(setup):
                        yield data if self._only_setup else SetupOutput(data)
                else:
                    await self._refresh()

    def _attempt(self, number: int | None) -> AttemptRecord:
        job, attempts = self._record.id, self._record.attempts
        attempt = (
            attempts[-1] if number is None else next((found for found in attempts if found.number == number), None)
        )
        if attempt is None:
            raise InputError(f"job {job} has no attempt {number}; it has had {len(attempts)}")
        if self._rank >= len(attempt.nodes):
            raise InputError(f"job {job} has no rank {self._rank}; its last is {len(attempt.nodes) - 1}")
        return attempt

    def _setup(self, number: int | None) -> SetupRecord:
        record = self._record
        if number is None and record.setups:
            return record.setups[0]
        attempts = record.attempts if number is None else [self._attempt(number)]
        for attempt in reversed(attempts):
            node = attempt.nodes[min(self._rank, len(attempt.nodes) - 1)].node
            if found := next((setup for setup in attempt.setups if setup.node == node), None):
                return found
        if record.state not in FINAL_STATES:
            raise InputError(f"job {record.id} waits for no set-up now; its set-up is on record once an attempt ends")
        raise InputError(f"job {record.id} has no set-up on record: it needs none, or was stopped before one ended")

    async def _whole_setup(self, setup: SetupRecord) -> AsyncIterator[bytes]:
        async with StoredLog(self._channel, _as_attempt(setup), 0, None, patient=False) as log:
            async for data in log.rest(_as_attempt(setup)):
                yield data
            if lacking := log.lacks(_as_attempt(setup)):
                raise BenchfleetError(self._incomplete(lacking))

    async def _follow_setup(self, setup: SetupRecord) -> AsyncIterator[bytes]:
        async def until_over() -> AttemptRecord:
            while any(running.token == setup.token for running in self._record.setups):
                await self._refresh()
            return _as_attempt(setup)

        async with StoredLog(self._channel, _as_attempt(setup), 0, None, patient=True) as log:
            async for data in self._read_until(log, until_over()):
                yield data

    async def _by_step(self, attempt: AttemptRecord, patient: bool) -> AsyncIterator[bytes]:
        if attempt.failed_in_setup:
            if not self._step:
                async for data in self._whole_setup(attempt.setups[0]):
                    yield data
            return
        lacking = 0
        for step in range(len(self._record.step_names)) if self._step is None else [self._step]:
            async with StoredLog(self._channel, attempt, self._rank, step, patient) as log:
                async for data in _masked(log.rest(attempt)) if _predates_masking(attempt) else log.rest(attempt):
                    yield data
                lacking += log.lacks(attempt)
        if lacking and not patient:
            raise BenchfleetError(self._incomplete(lacking))
        if lacking:
            self._notice(self._incomplete(lacking))

    async def _follow_attempt(self, attempt: AttemptRecord, tail: int | None) -> AsyncIterator[bytes]:
        if attempt.ended_at and tail is None:
            async for data in self._by_step(attempt, patient=True):
                yield data
            return
        async with StoredLog(self._channel, attempt, self._rank, self._step, patient=True) as log:
            if tail is not None:
                last_lines = Tail(tail)
                async for data in _masked(log.backlog()) if _predates_masking(attempt) else log.backlog():
                    last_lines.add(data)
                yield last_lines.value()
            async for data in self._read_until(log, self._until_ended(attempt.number)):
                yield data

    async def _read_until(self, log: StoredLog, end: Awaitable[AttemptRecord]) -> AsyncIterator[bytes]:
        ended = asyncio.ensure_future(end)
        reading: asyncio.Future[bytes] | None = None
        try:
            while not ended.done():
                reading = asyncio.ensure_future(log.read())
                await asyncio.wait([reading, ended], return_when=asyncio.FIRST_COMPLETED)
                if reading.done() and (data := reading.result()):
                    yield data
            attempt = ended.result()
        finally:
            await stop_tasks(ended, *([reading] if reading else []))
        async for data in log.rest(attempt):
            yield data
        if lacking := log.lacks(attempt):
            self._notice(self._incomplete(lacking))

    async def _until_ended(self, number: int) -> AttemptRecord:
        while True:
            attempt = next((found for found in self._record.attempts if found.number == number), None)
            if attempt and attempt.ended_at:
                return attempt
            await self._refresh()

    async def _refresh(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(waiting.POLL_SECONDS):
                await self._changed.wait()
        self._changed.clear()
        job, started = self._record.id, time.monotonic()
        while not (found := [record async for record in waiting.records(self._channel, [(job, job)], math.inf)]):
            if time.monotonic() - started > waiting.MISSING_SECONDS:
                raise waiting.lost_with_the_store(job)
            await asyncio.sleep(waiting.POLL_SECONDS)
        self._record = found[0]

    def _incomplete(self, lacking: int) -> str:
        size = format_size(lacking)
        return f"{size} of job {self._record.id}'s log are not stored: deleted, or purged when their room ran out"


def _as_attempt(setup: SetupRecord) -> AttemptRecord:
    """A set-up in the form by which logs are read."""
    nodes = [NodeShare(node=setup.node)]
    return AttemptRecord(number=0, token=setup.token, nodes=nodes, started_at=setup.started_at, steps=setup.steps)


def _predates_masking(attempt: AttemptRecord) -> bool:
    """Releases up to 0.2 masked only declared secrets in a log. Their attempts are the ones without `inputs`."""
    return attempt.ended_at is not None and attempt.inputs is None


async def _masked(log: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    masker = Masker(learns=True)
    async for piece in log:
        yield masker.feed(piece)
    yield masker.finish()
