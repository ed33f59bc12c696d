"""Counting how a sweep's jobs have ended, in a byte for each."""

from bisect import bisect_right
from itertools import accumulate, islice

import msgspec

from benchfleet.server.store.index import Index
from benchfleet.server.store.outcomes import state_of
from benchfleet.text import ranges
from benchfleet_proto.api import IdRange
from benchfleet_proto.record import FINAL_STATES, JobState

MAX_FAILURES_NAMED = 5

_CODES = {state: code for code, state in enumerate(FINAL_STATES, 1)}


class Tally:
    """A result that is both heard and read from the index counts once. A job's latest retry stands in for it."""

    def __init__(self, retries: dict[int, int]) -> None:
        self.retries = retries
        """For each retry, the original job that it stands for."""
        self._latest = {job: retry for retry, job in retries.items()}
        self._jobs: list[IdRange] = []
        self._offsets = [0]
        """Where each range of `_jobs` starts in `_outcomes`."""
        self._outcomes = bytearray()
        self._unread = ranges.ranges_of(self._latest.values())
        """The ids that have yet to be looked up in the index."""

    def __len__(self) -> int:
        return len(self._outcomes)

    def cover(self, jobs: list[IdRange]) -> None:
        """Set the sweep's own jobs. They may only grow at the end, as an experiment's do."""
        known = self._jobs[-1][1] if self._jobs else 0
        if new := ranges.merged((max(first, known + 1), last) for first, last in jobs):
            self._jobs += new
            self._offsets = [0, *accumulate(last - first + 1 for first, last in self._jobs)]
            self._outcomes += bytes(ranges.count(new))
            self._unread = ranges.merged([*self._unread, *new])

    def note(self, job: int, state: JobState) -> None:
        original = self.retries.get(job, job)
        if self._latest.get(original, job) == job and ranges.contains(self._jobs, original):
            at = bisect_right(self._jobs, original, key=lambda bounds: bounds[0]) - 1
            self._outcomes[self._offsets[at] + original - self._jobs[at][0]] = _CODES.get(state, 0)

    def catch_up(self, index: Index, allowance: int) -> int:
        """Count more of the stored results, and return how many records were read."""
        if not (self._unread and allowance):
            return 0
        rows = list(islice((row for first, last in self._unread for row in index.between(first, last)), allowance))
        for job, body in rows:
            try:
                self.note(job, state_of(body))
            except msgspec.MsgspecError:
                continue
        rest = self._unread if len(rows) == allowance else []
        self._unread = ranges.merged((max(first, rows[-1][0] + 1), last) for first, last in rest)
        return len(rows)

    def outcomes(self) -> dict[JobState, int]:
        return {state: self._outcomes.count(code) for state, code in _CODES.items()}

    def first_failures(self) -> list[int]:
        found: list[int] = []
        position = -1
        while (
            len(found) < MAX_FAILURES_NAMED and (position := self._outcomes.find(_CODES["failed"], position + 1)) >= 0
        ):
            at = bisect_right(self._offsets, position) - 1
            job = self._jobs[at][0] + position - self._offsets[at]
            found.append(self._latest.get(job, job))
        return found
