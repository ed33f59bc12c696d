"""Looking jobs and submissions up, wherever they are: live, journalled but not yet published, or in the index."""

import asyncio
import heapq
import re
from collections.abc import Iterator, Sequence

from benchfleet.server.scheduler.facts import Submitted
from benchfleet.server.scheduler.state import State
from benchfleet.server.scheduler.views import JobViews
from benchfleet.server.store.deleted import DeletedError
from benchfleet.server.store.index import Index
from benchfleet.server.store.record_size import encode_record
from benchfleet.text import ranges
from benchfleet_proto.api import IdRange
from benchfleet_proto.errors import InputError
from benchfleet_proto.record import JobRecord

MAX_IDS_FOR_A_PAGE = 4000
"""How many ids a search returns: more than a page can hold records, so that a page never ends early."""
PUBLISH_WAIT_SECONDS = 0.02


class History:
    def __init__(self, state: State, index: Index) -> None:
        self._state = state
        self._index = index

    def resolve(
        self, selectors: Sequence[str], owner: str, *, own_names_only: bool = False, latest_only: bool = False
    ) -> list[IdRange]:
        found: list[IdRange] = []
        for word in words_of(selectors):
            named = self._resolve(word, owner, own_names_only)
            found += self.ids_of(named, latest_only=latest_only) if isinstance(named, Submitted) else named
        return ranges.merged(found)

    def sweep_named(self, selector: str, owner: str) -> Submitted | None:
        """The sweep that a selector stands for. There is none for ids, or for several selectors."""
        word, *others = words_of([selector])
        named = None if others else self._resolve(word, owner, own_names_only=False)
        return named if isinstance(named, Submitted) else None

    def ids_of(self, sweep: Submitted, *, latest_only: bool = False) -> list[IdRange]:
        """A sweep's jobs, those that it reuses, and their retries. With `latest_only`, a retry replaces its job."""
        ids = ranges.merged([*self.own_ids(sweep), *sweep.reused])
        # A resumed sweep has already chosen among the retries that came before it.
        retries = {retry: job for retry, job in self.retries_of(ids).items() if retry > sweep.id}
        ids = ranges.merged([*ids, *ranges.ranges_of([*retries, *(() if latest_only else self._failed_before(sweep))])])
        if retries and latest_only:
            latest = {job: retry for retry, job in retries.items()}
            ids = ranges.without(ids, {*latest, *retries}.difference(latest.values()))
        return ranges.minus(ids, self._index.deleted.jobs)

    def own_ids(self, sweep: Submitted) -> list[IdRange]:
        """A sweep's jobs or an experiment's launches, without retries and reused jobs."""
        return self._launches_of(sweep.id) if sweep.experiment else [(sweep.id, sweep.id + sweep.count - 1)]

    def _launches_of(self, experiment: int) -> list[IdRange]:
        unpublished = (one for one in self._state.specs.items if one.launches and one.sweep == experiment)
        return ranges.merged(
            [*self._index.trials_of(experiment), *((one.id, one.id + one.count - 1) for one in unpublished)]
        )

    def submissions_named(self, name: str, *, with_retries: bool = False) -> Iterator[Submitted]:
        """The sweeps and experiments of that name, the newest first. `with_retries` adds retries and trials."""
        named = (one for one in self._state.specs.items if one.spec.name == name)
        unpublished = {one.id: one for one in named if with_retries or not one.sweep}
        published = self._index.submission_ids(name, with_retries=with_retries)
        for number in sorted({*unpublished, *published}, reverse=True):
            if found := unpublished.get(number) or self._index.submission_at_or_before(number):
                yield found

    def _failed_before(self, sweep: Submitted) -> Iterator[int]:
        """The failures that a resumed sweep's reused retries stand in for. Without them it would look flawless."""
        if not sweep.reused:
            return
        unpublished = [pair for submitted in self._state.specs.items for pair in submitted.retries]
        retried = dict(self._index.retries_of(1, sweep.id) + unpublished)
        for job in [retry for retry in retried if ranges.contains(sweep.reused, retry)]:
            while (job := retried.get(job, 0)) and (record := self.result(job)) and record.state != "succeeded":
                yield job

    def retries_of(self, jobs: Sequence[IdRange]) -> dict[int, int]:
        """Each retry of these jobs or of their retries, oldest first, with the job that it goes back to."""
        unpublished = [pair for submitted in self._state.specs.items for pair in submitted.retries]
        repeated: dict[int, int] = {}
        while jobs:
            pairs = self._index.retries_of(jobs[0][0], jobs[-1][1]) + unpublished
            new = {retry: job for retry, job in pairs if retry not in repeated and ranges.contains(jobs, job)}
            repeated |= new
            jobs = ranges.ranges_of(new)
        origins: dict[int, int] = {}
        for retry, job in sorted(repeated.items()):
            origins[retry] = origins.get(job, job)
        return {retry: job for retry, job in origins.items() if not self.is_deleted(retry)}

    def is_deleted(self, job: int) -> bool:
        return ranges.contains(self._index.deleted.jobs, job)

    async def until_published(self) -> None:
        """Wait until the index has every result and submission that has been decided so far."""
        for backlog in (self._state.results, self._state.specs):
            decided = backlog.decided
            while backlog.stored < decided:
                await asyncio.sleep(PUBLISH_WAIT_SECONDS)

    def sweep_of(self, submitted: Submitted) -> Submitted:
        """The submission that its jobs belong to, which is another if they are retries."""
        while (earlier := submitted.sweep or submitted.retry_of) and (found := self.submission_of(earlier)):
            submitted = found
        return submitted

    def is_live(self, job: int) -> bool:
        return job in self._state.jobs

    def result(self, job: int) -> JobRecord | None:
        unpublished = (record for record in self._state.results.items if record.id == job)
        return self._index.record(job) or next(unpublished, None)

    def records(self, wanted: Sequence[IdRange]) -> Iterator[tuple[int, bytes]]:
        """Each job's id and record as JSON, in order. They are made lazily, since a page takes only the first few."""
        views = JobViews(self._state)
        live = ((job.id, encode_record(views.record(job))) for job in self._state.jobs_in(wanted))
        recent = sorted(
            (record.id, record) for record in self._state.results.items if ranges.contains(wanted, record.id)
        )
        unpublished = ((number, encode_record(record)) for number, record in recent)
        stored = (row for first, last in wanted for row in self._index.between(first, last))
        previous = None
        for number, body in heapq.merge(live, unpublished, stored, key=lambda row: row[0]):
            if number != previous:
                yield number, body
            previous = number

    def latest(self, limit: int) -> list[IdRange]:
        state = self._state
        ids = {*heapq.nlargest(limit, state.jobs), *(record.id for record in state.results.items)}
        return ranges.ranges_of(heapq.nlargest(limit, ids.union(self._index.latest_ids(limit))))

    def search(self, name: str | None, since: str | None, after: int) -> list[IdRange]:
        """Enough ids for the next page of a name's history, or of what ended lately."""
        unpublished, first = self._state.results.items, after + 1
        if since and not after:
            starts = [self._index.first_ended_since(since), *(record.id for record in unpublished)]
            first = min(filter(None, starts), default=self._state.next_id)
        if name is None:
            return [(first, self._state.next_id - 1)]
        recent = (record.id for record in unpublished if record.name == name)
        return ranges.ranges_of([*self._index.ids_named(name, first, MAX_IDS_FOR_A_PAGE), *recent])

    def submission_of(self, job: int) -> Submitted | None:
        if live := self._state.jobs.get(job):
            return live.submission.submitted
        known = [*self._state.specs.items, self._index.submission_at_or_before(job)]
        return next((found for found in known if found and found.id <= job < found.id + max(found.count, 1)), None)

    def jobs_of_others(self, wanted: Sequence[IdRange], owner: str) -> Iterator[tuple[int, str]]:
        """Some of the jobs in these ranges that `owner` does not own, with their owners: one at least, if any is."""
        known_until = 0
        for first, last in wanted:
            if first >= known_until and (start := self.submission_of(first)):
                known_until = start.id + start.count
                if start.origin.owner != owner:
                    yield first, start.origin.owner
            if last >= known_until and (other := self._index.submission_of_another(owner, first, last)):
                yield other.id, other.origin.owner
        for unpublished in self._state.specs.items:
            if unpublished.origin.owner != owner and ranges.contains(wanted, unpublished.id):
                yield unpublished.id, unpublished.origin.owner

    def latest_submission(self, name: str, owner: str | None) -> Submitted | None:
        for submitted in reversed(self._state.specs.items):
            if (
                submitted.spec.name == name
                and owner in (None, submitted.origin.owner)
                and not submitted.sweep
                and not submitted.retry_of
            ):
                return submitted
        return self._index.latest_submission(name, owner)

    def _resolve(self, word: str, owner: str, own_names_only: bool) -> list[IdRange] | Submitted:
        if numbers := re.fullmatch(r"([0-9]{1,15})(?:-([0-9]{1,15}))?", word):
            first, last = int(numbers[1]), int(numbers[2] or numbers[1])
            found = ranges.merged([(max(first, 1), min(last, self._state.next_id - 1))])
            if next(self.records(found), None):
                return found
            if not self.latest_submission(word, None):
                if gone := ranges.common(found, self._index.deleted.jobs):
                    jobs = "job {} has" if ranges.count(gone) == 1 else "jobs {} have"
                    raise DeletedError(f"{jobs.format(ranges.format_ranges(gone[:10]))} been deleted")
                raise InputError(f"there is no job {word}; `benchfleet jobs` lists them")
        if number := re.fullmatch(r"@([0-9]{1,15})", word):
            if submitted := self.submission_of(int(number[1])):
                return self.sweep_of(submitted)
            if ranges.contains(self._index.deleted.submissions, int(number[1])):
                raise DeletedError(f"submission {word} has been deleted")
            raise InputError(f"there is no submission {word}; `benchfleet jobs` lists them")
        if submitted := self.latest_submission(word, owner):
            return submitted
        if (submitted := self.latest_submission(word, None)) is None:
            raise InputError(
                f"there is no job named {word!r}; give an id (17), a range (17-40), a submission (@17) or a name"
            )
        if own_names_only:
            raise InputError(
                f"{word!r} belongs to {submitted.origin.owner}; with an admin's login, say @{submitted.id} to reach it"
            )
        return submitted


def words_of(selectors: Sequence[str]) -> list[str]:
    if words := [word for selector in selectors for word in re.split(r"[,\s]+", selector.strip()) if word]:
        return words
    raise InputError("no job is named; give an id (17), a range (17-40), a submission (@17) or a name")
