"""What the log stream or the artifact stream holds of ended attempts, and the order in which that is given up."""

import heapq
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.plumbing.tasks import in_batches, paced
from benchfleet.server.scheduler.jobs import Attempt
from benchfleet.server.scheduler.state import State
from benchfleet.server.store.index import Index
from benchfleet_proto import subjects
from benchfleet_proto.chunks import decode_chunk
from benchfleet_proto.messages import MALFORMED
from benchfleet_proto.record import AttemptRecord, JobRecord
from benchfleet_proto.transfer import CHUNK_BYTES
from benchfleet_proto.units import KIB

SMALL_BYTES = 16 * KIB
"""The size below which logs are purged by age alone."""
CHUNK_OVERHEAD_BYTES = 128


class Outcome(IntEnum):
    """How an attempt ended, in the order in which attempts' output is purged."""

    CUT = 0
    """Whatever became of it, the start of its log was purged while it ran, and the rest cannot be printed."""
    SUCCEEDED = 1
    """The attempt succeeded, or was cancelled."""
    UNKNOWN = 2
    """No record names it: an import is under way or was given up, or the broker has lost part of its store."""
    FAILED = 3


class Holding(NamedTuple):
    """One rank's log, or its artifacts. Holdings sort in the order in which they are purged."""

    outcome: Outcome
    smallness: int
    """A size class, one higher for each fall by a factor of four. Within a class, the older is purged first."""
    job: int
    subject: str
    """The subject that matches all of its chunks."""
    size: int
    """The size as its user sees it. A log may be stored packed, in less."""

    @classmethod
    def of(cls, outcome: Outcome, job: int, subject: str, size: int) -> "Holding":
        return cls(outcome, -(max(size, SMALL_BYTES).bit_length() // 2), job, subject, size)


class _Ended(NamedTuple):
    """A job, as far as it tells of its ended attempts."""

    id: int
    attempts: Sequence[AttemptRecord]
    failed: bool = False


class Holdings:
    """What a stream holds, in the order of purging. It is surveyed only when room has run out."""

    def __init__(self, nats: Client, stream: str, state: State, index: Index) -> None:
        self._nats, self._stream, self._state, self._index = nats, stream, state, index
        self._are_logs = stream == subjects.LOGS_STREAM
        self._chunks: Counter[str] = Counter()
        self._known: dict[str, Holding] = {}
        """The holdings found so far. They are kept, so that only the first survey reads the whole history."""
        self._surveyed_through = 0
        self._running: dict[str, Attempt] = {}
        """By subject, the attempts that ran during the survey."""
        self._cut: set[str] = set()
        self._line: list[Holding] = []
        """A heap of the holdings, with the next to be purged on top."""

    async def survey(self) -> None:
        await self._count_chunks()
        ended = self._chunks.keys() - self._running.keys()
        self._known = {subject: held for subject, held in self._known.items() if subject in ended}
        unseen, highest = ended - self._known.keys(), self._state.next_id - 1
        wanted = unseen | {subject for subject, held in self._known.items() if held.outcome is Outcome.UNKNOWN}
        found = self._find(wanted, self._not_yet_in_the_index())
        async for records in self._index.newest_first():
            found |= self._find(wanted, map(_ended, records))
            if len(found) == len(wanted) or (records[-1].id <= self._surveyed_through and unseen <= found.keys()):
                break
        await self._keep(unseen | found.keys(), found)
        self._surveyed_through = highest
        self._line = list(self._known.values())
        heapq.heapify(self._line)

    async def catch_up(self) -> None:
        """Take in the attempts that have ended since the survey. One of them may be what filled the stream."""
        running = self._state.attempts_and_setups
        ended = {subject: ran for subject, ran in self._running.items() if ran.token not in running}
        if not ended:
            return
        records = filter(None, (self._index.record(attempt.job.id) for attempt in ended.values()))
        await self._keep(ended, self._find(ended, [*self._not_yet_in_the_index(), *map(_ended, records)]))
        for subject in ended:
            del self._running[subject]
            heapq.heappush(self._line, self._known[subject])

    def note_cut(self, subject: str) -> None:
        self._cut.add(subject)

    def take(self, is_wanted: Callable[[Holding], bool], size: float, most: int) -> list[Holding]:
        """Remove the first in line, while they are wanted and until they come to that size."""
        taken: list[Holding] = []
        while self._line and size > 0 and len(taken) < most and is_wanted(self._line[0]):
            taken.append(held := heapq.heappop(self._line))
            del self._known[held.subject]
            self._cut.discard(held.subject)
            size -= held.size
        return taken

    async def _count_chunks(self) -> None:
        self._chunks, self._running = Counter(), {}
        async for page in jetstream.subject_counts(self._nats, self._stream):
            async for batch in in_batches(page.items()):
                for subject, count in batch:
                    tokens = subject.split(".")
                    whole = subject if self._are_logs or len(tokens) < 5 else ".".join([*tokens[:4], ">"])
                    self._chunks[whole] += count
                    if len(tokens) > 3 and (attempt := self._state.attempts_and_setups.get(tokens[3])):
                        self._running[whole] = attempt

    def _not_yet_in_the_index(self) -> list[_Ended]:
        retried = (_Ended(job.id, job.earlier) for job in self._state.retried.values())
        return [*retried, *map(_ended, self._state.results.items)]

    def _find(self, wanted: Container[str], jobs: Iterable[_Ended]) -> dict[str, Holding]:
        found = {}
        for job in jobs:
            for attempt in job.attempts:
                outcome = Outcome.FAILED if job.failed or attempt.diagnosis else Outcome.SUCCEEDED
                for rank, share in enumerate(attempt.nodes):
                    if (subject := self._subject(share.node, attempt.token)) in wanted:
                        found[subject] = Holding.of(outcome, job.id, subject, self._size(attempt, rank))
                for setup in attempt.setups if self._are_logs else ():
                    if (subject := self._subject(setup.node, setup.token)) in wanted:
                        kind = Outcome.FAILED if attempt.failed_in_setup else Outcome.SUCCEEDED
                        size = sum(step.log_bytes for step in setup.steps)
                        found[subject] = Holding.of(kind, job.id, subject, size)
        return found

    async def _keep(self, wanted: Iterable[str], found: dict[str, Holding]) -> None:
        async for subject in paced(wanted):
            held, chunks = found.get(subject) or Holding.of(Outcome.UNKNOWN, 0, subject, 0), self._chunks[subject]
            size = (held.size or await self._guess_size(subject, chunks)) + chunks * CHUNK_OVERHEAD_BYTES
            outcome = Outcome.CUT if subject in self._cut else held.outcome
            self._known[subject] = Holding.of(outcome, held.job, subject, size)

    def _subject(self, node: str, token: str) -> str:
        if self._are_logs:
            return subjects.log(node, token)
        return subjects.artifacts(node, token)

    def _size(self, attempt: AttemptRecord, rank: int) -> int:
        if self._are_logs:
            return sum(step.log_bytes for step in attempt.steps if step.rank == rank)
        return sum(artifact.size for artifact in attempt.artifacts if artifact.rank == rank)

    async def _guess_size(self, subject: str, chunks: int) -> int:
        """Estimate a size that no record gives, such as that of the log of a node that was lost."""
        if not self._are_logs:
            return chunks * CHUNK_BYTES
        last = await jetstream.get_message(self._nats, self._stream, last_by_subj=subject)
        try:
            chunk = decode_chunk(last.data if last else b"")
        except MALFORMED:
            return chunks * CHUNK_BYTES
        return chunk.offset + len(chunk.data)


def _ended(record: JobRecord) -> _Ended:
    return _Ended(record.id, record.attempts, record.state == "failed")
