"""Adding up GPU time over every attempt, in slices between which the controller does its other work."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice

import msgspec

from benchfleet.server.gate import PAUSE_ROUNDS
from benchfleet.server.scheduler.state import State
from benchfleet.server.store.index import Index
from benchfleet_proto import api
from benchfleet_proto.record import AttemptRecord, JobRecord, timestamp
from benchfleet_proto.usage import Grouping, Usage

RECORDS_PER_SLICE = 300
MAX_LINES = 3000
"""So many lines fit in one reply. Those that used least are added up in the last."""
OTHERS = "(others)"
SECONDS_PER_HOUR = 3600


class _Share(msgspec.Struct, gc=False):
    node: str
    gpus: tuple[int, ...] = ()


class _Diagnosis(msgspec.Struct, gc=False):
    pass


class _Attempt(msgspec.Struct, gc=False):
    nodes: list[_Share]
    started_at: str
    ended_at: str | None = None
    diagnosis: _Diagnosis | None = None


class _Job(msgspec.Struct, gc=False):
    """The part of a record that counts here. It is several times quicker to read than the whole."""

    name: str
    owner: str
    state: str
    attempts: list[_Attempt] = []
    imported_from: str | None = None


_decode = msgspec.json.Decoder(_Job).decode


@dataclass(slots=True)
class _Sum:
    seconds: float = 0.0
    lost_seconds: float = 0.0
    jobs: int = 0
    attempts: int = 0
    failed_attempts: int = 0


class _Ledger:
    """Sums over the time from `since` to `until`."""

    def __init__(self, by: Grouping, since: float, until: float) -> None:
        self._by, self._since, self._until = by, since, until
        self._sums: dict[str, _Sum] = {}

    def add(self, owner: str, name: str, attempts: Sequence[_Attempt | AttemptRecord], last_failed: bool) -> None:
        """Count a job. Each attempt but its last gave no result, or there would not have been another."""
        seen: set[str] = set()
        for position, attempt in enumerate(attempts, 1):
            start = datetime.fromisoformat(attempt.started_at).timestamp()
            end = datetime.fromisoformat(attempt.ended_at).timestamp() if attempt.ended_at else self._until
            if end < self._since or start > self._until:
                continue
            seconds = max(min(end, self._until) - max(start, self._since), 0)
            has_failed = last_failed or position < len(attempts)
            if self._by == "node":
                gpus = {share.node: len(share.gpus) for share in attempt.nodes}
            else:
                gpus = {owner if self._by == "owner" else name: sum([len(share.gpus) for share in attempt.nodes])}
            for key, count in gpus.items():
                total = self._sums.get(key) or self._sums.setdefault(key, _Sum())
                total.seconds += seconds * count
                total.lost_seconds += seconds * count * has_failed
                total.jobs += key not in seen
                total.attempts += 1
                total.failed_attempts += has_failed
            seen.update(gpus)

    def lines(self) -> list[Usage]:
        ranked = sorted(self._sums.items(), key=lambda item: (-item[1].seconds, item[0]))
        lines = [self._line(key, [total]) for key, total in ranked[:MAX_LINES]]
        rest = [total for _, total in ranked[MAX_LINES:]]
        return [*lines, self._line(OTHERS, rest)] if rest else lines

    def _line(self, key: str, sums: list[_Sum]) -> Usage:
        return Usage(
            owner=key if self._by == "owner" else None,
            name=key if self._by == "name" else None,
            node=key if self._by == "node" else None,
            gpu_hours=sum(one.seconds for one in sums) / SECONDS_PER_HOUR,
            lost_gpu_hours=sum(one.lost_seconds for one in sums) / SECONDS_PER_HOUR,
            jobs=sum(one.jobs for one in sums),
            attempts=sum(one.attempts for one in sums),
            failed_attempts=sum(one.failed_attempts for one in sums),
        )


async def usage(state: State, index: Index, request: api.GetUsage) -> list[Usage]:
    """The usage up to the moment of the call. Jobs that end while the index is read count as they stood then."""
    ledger, last = _Ledger(request.by, request.since, state.unix_time), state.next_id - 1
    counted = _add_unindexed(ledger, state)
    first = index.first_ended_since(timestamp(request.since)) if request.since else 1
    while first and (rows := list(islice(index.between(first, last), RECORDS_PER_SLICE))):
        for number, body in rows:
            with contextlib.suppress(msgspec.MsgspecError):
                if (job := _decode(body)).attempts and not job.imported_from and number not in counted:
                    ledger.add(job.owner, job.name, job.attempts, _last_failed(job))
        first = rows[-1][0] + 1
        for _ in range(PAUSE_ROUNDS):
            await asyncio.sleep(0)
    return ledger.lines()


def _add_unindexed(ledger: _Ledger, state: State) -> set[int]:
    """Count the jobs that have had an attempt and may not be in the index yet, and return their ids."""
    live = state.retried | {attempt.job.id: attempt.job for attempt in state.attempts.values()}
    for job in live.values():
        attempts = [*job.earlier, job.attempt.record] if job.attempt else job.earlier
        ledger.add(job.submission.submitted.origin.owner, job.spec.name, attempts, job.attempt is None)
    ended = [record for record in state.results.items if record.attempts and not record.imported_from]
    for record in ended:
        ledger.add(record.owner, record.name, record.attempts, _last_failed(record))
    return {*live, *(record.id for record in ended)}


def _last_failed(job: _Job | JobRecord) -> bool:
    """A job may have been cancelled while it waited for a retry."""
    return job.state == "failed" or (job.state == "cancelled" and job.attempts[-1].diagnosis is not None)
