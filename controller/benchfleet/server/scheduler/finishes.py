"""Submissions whose end has yet to be announced. A resumed sweep ends with the last of its own and its reused jobs."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile

from msgspec.structs import replace

from benchfleet.server.scheduler import facts
from benchfleet.server.scheduler.jobs import Job
from benchfleet.text import ranges
from benchfleet_proto.record import JobState


@dataclass(slots=True)
class _Resumed:
    finish: facts.Finished
    outcomes: Counter[JobState]
    awaited: set[int]
    """Its reused jobs that have not ended, and its own id for as long as any of its own have not."""


class Finishes:
    def __init__(self) -> None:
        self._due: deque[facts.Finished] = deque()
        self._resumed: dict[int, _Resumed] = {}
        self.are_journalled = False
        """False in the journal of a release that did not note which ends it had announced."""

    def note_submitted(self, submitted: facts.Submitted, live_reused: Iterable[Job], results: int) -> None:
        """`results` is how many results have been decided so far."""
        if submitted.reused_outcomes is not None:
            awaited = {job.id for job in live_reused} | ({submitted.id} if submitted.count else set())
            reused = sum(submitted.reused_outcomes.values()) + len(awaited - {submitted.id})
            finish = replace(_finish_of(submitted, submitted.reused_outcomes, results), reused=reused)
            self.add(replace(finish, awaited=ranges.ranges_of(awaited)))

    def add(self, finish: facts.Finished) -> None:
        if finish.awaited:
            awaited = set(ranges.ids_in(finish.awaited))
            self._resumed[finish.submission] = _Resumed(finish, Counter(finish.outcomes), awaited)
        else:
            self._due.append(finish)

    def note_ended(self, job: Job, state: JobState, results: int) -> None:
        own = job.submission
        number = own.submitted.id
        if not own.unfinished and number in self._resumed:
            self._settle(self._resumed[number], number, own.outcomes, results)
        elif not (own.unfinished or own.submitted.launches):
            self._due.append(_finish_of(own.submitted, own.outcomes, results))
        for later in [one for one in self._resumed.values() if job.id in one.awaited] if self._resumed else ():
            if later.finish.submission != number:
                self._settle(later, job.id, {state: 1}, results)

    def due(self, stored_results: int) -> list[facts.Finished]:
        """Those whose results are all in the results stream."""
        return list(takewhile(lambda finish: finish.after_result <= stored_results, self._due))

    def note_announced(self, stored_results: int) -> None:
        self.are_journalled = True
        for _ in self.due(stored_results):
            self._due.popleft()

    def as_facts(self) -> Iterator[facts.Fact]:
        if self.are_journalled:
            yield facts.FinishesAnnounced(0)
        yield from self._due
        for one in self._resumed.values():
            yield replace(one.finish, outcomes=dict(one.outcomes), awaited=ranges.ranges_of(one.awaited))

    def _settle(self, resumed: _Resumed, awaited: int, outcomes: dict[JobState, int], results: int) -> None:
        resumed.awaited.discard(awaited)
        resumed.outcomes.update(outcomes)
        if not resumed.awaited:
            del self._resumed[resumed.finish.submission]
            self._due.append(replace(resumed.finish, outcomes=resumed.outcomes, awaited=[], after_result=results))


def experiment_key(experiment: int, launches: int) -> str:
    """The idempotency key of an experiment's end. One that is resumed and runs more launches ends again."""
    return f"@{experiment}:ended:{launches}"


def _finish_of(submitted: facts.Submitted, outcomes: dict[JobState, int], results: int) -> facts.Finished:
    return facts.Finished(
        submission=submitted.id,
        name=submitted.spec.name,
        owner=submitted.origin.owner,
        outcomes=outcomes,
        after_result=results,
        sweep=submitted.sweep,
    )
