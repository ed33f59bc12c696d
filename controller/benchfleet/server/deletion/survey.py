"""Working out what a deletion removes: jobs, and the stored job files that no other job needs."""

import heapq
from collections.abc import Collection, Sequence
from itertools import islice

import msgspec

from benchfleet.plumbing.tasks import paced
from benchfleet.server.scheduler.facts import Submitted
from benchfleet.server.scheduler.state import State
from benchfleet.server.store.deleted import DeletedError
from benchfleet.server.store.history import History, words_of
from benchfleet.server.store.index import Index, unpack_submission
from benchfleet.text import ranges
from benchfleet.text.wording import counted, first_few
from benchfleet_proto import api
from benchfleet_proto.deletions import DeletionPlan, NamedJobs
from benchfleet_proto.errors import InputError
from benchfleet_proto.logins import Caller
from benchfleet_proto.record import JobRecord

MAX_RANGES = 15_000
"""The most ranges of jobs and submissions in one deletion, which must fit in a message."""
MAX_SHOWN = 10

_decode_record = msgspec.json.Decoder(JobRecord).decode


class Survey:
    """The work on one plan. It changes nothing, and raises `InputError` if the deletion cannot be made."""

    def __init__(self, state: State, index: Index, history: History, caller: Caller, logs_only: bool) -> None:
        self._state, self._index, self._history, self._caller = state, index, history, caller
        self._plan = DeletionPlan(logs_only=logs_only)
        self._groups: dict[tuple[str, str], NamedJobs] = {}
        self._experiments: set[int] = set()
        self._quotes_logs = False

    async def of_selectors(self, selectors: Sequence[str], owner: str) -> DeletionPlan:
        wanted: list[api.IdRange] = []
        named: list[Submitted] = []
        async for word in paced(dict.fromkeys(words_of(selectors))):
            try:
                self._refuse_a_second_time(word, owner)
                wanted += self._history.resolve([word], owner, own_names_only=True)
            except DeletedError as error:
                self._note(str(error))
                continue
            if sweep := self._history.sweep_named(word, owner):
                named.append(sweep)
                if word == sweep.spec.name:
                    self._plan.names[word] = sweep.id
        await self._survey(ranges.merged(wanted), named)
        for name in islice(self._plan.names, MAX_SHOWN):
            if others := self._others_named(name):
                self._note(f"a name stands for its latest submission, so {others}")
        return self._plan

    async def of_confirmed(self, request: api.Delete) -> DeletionPlan:
        """What is left to delete of an earlier plan. It is never more than that plan."""
        confirmed = ranges.merged(request.submissions)
        named = [
            unpack_submission(body) async for rows in self._index.pages(confirmed, "submissions") for _, body in rows
        ]
        await self._survey(ranges.merged(request.ranges), named)
        self._plan.submissions = ranges.common(self._plan.submissions, confirmed)
        return self._plan

    def _refuse_a_second_time(self, name: str, owner: str) -> None:
        """A command that is run again must not go on to the submission before the one that it deleted."""
        gone = self._index.deleted.last_named(name, owner)
        latest = self._history.latest_submission(name, owner) or self._history.latest_submission(name, None)
        if gone > (latest.id if latest else 0):
            others = self._others_named(name)
            raise DeletedError(f"{name} (@{gone}) has been deleted" + (f", and {others}" if others else ""))

    def _others_named(self, name: str) -> str | None:
        numbers = self._index.submission_ids(name, with_retries=False)
        kept = (number for number in numbers if not ranges.contains(self._plan.submissions, number))
        others = [f"@{number}" for number in sorted(kept, reverse=True) if number != self._plan.names.get(name)]
        return f"these of {name} stay unless you give them so: {first_few(others, MAX_SHOWN, ' ')}" if others else None

    async def _survey(self, wanted: list[api.IdRange], named: list[Submitted]) -> None:
        plan, deleted = self._plan, self._index.deleted
        self._refuse_unfinished(wanted)
        await self._history.until_published()
        self._refuse_unfinished(wanted)
        async for rows in self._index.pages(ranges.minus(wanted, deleted.logs if plan.logs_only else deleted.jobs)):
            for _, body in rows:
                self._count(_decode_record(body))
        plan.by_name = list(islice(self._groups.values(), MAX_SHOWN))
        if plan.logs_only:
            if ranges.common(wanted, deleted.logs):
                self._note("some logs have been deleted already" if plan.jobs else "the logs have been deleted already")
            if self._quotes_logs:
                self._note("the records stay, and with them the line of the log that each diagnosis quotes")
            return
        self._refuse_parts_of_experiments()
        await self._choose_submissions({one.id for one in named}, {one.spec.name for one in named})

    def _refuse_unfinished(self, wanted: list[api.IdRange]) -> None:
        if unfinished := ranges.ranges_of(job.id for job in self._state.jobs_in(wanted)):
            ids = ranges.format_ranges(unfinished[:MAX_SHOWN]) + ",..." * (len(unfinished) > MAX_SHOWN)
            jobs = f"job {ids} has" if ranges.count(unfinished) == 1 else f"jobs {ids} have"
            raise InputError(f"{jobs} not ended, so nothing was deleted; wait, or `benchfleet cancel` first")

    def _count(self, record: JobRecord) -> None:
        plan = self._plan
        self._caller.check_owns(f"job {record.id}", record.owner)
        plan.count += 1
        ranges.extend(plan.jobs, record.id)
        self._check_size(len(plan.jobs))
        group = self._groups.setdefault((record.name, record.owner), NamedJobs(record.name, record.owner))
        group.count += 1
        if len(group.jobs) <= MAX_SHOWN:
            ranges.extend(group.jobs, record.id)
        if record.trial is not None:
            self._experiments.add(record.submission)
        for attempt in () if ranges.contains(self._index.deleted.logs, record.id) else record.attempts:
            plan.log_bytes += sum(step.log_bytes for step in attempt.steps)
            plan.artifacts += len(attempt.artifacts)
            plan.artifact_bytes += sum(artifact.size for artifact in attempt.artifacts)
            plan.kept_folders += len(attempt.kept)
            self._quotes_logs |= bool(attempt.diagnosis and attempt.diagnosis.evidence)

    def _refuse_parts_of_experiments(self) -> None:
        for number in self._experiments:
            opening = self._history.submission_of(number)
            if opening and self._has_jobs(self._history.own_ids(opening)):
                raise InputError(
                    f"the answer of experiment @{number} rests on all its launches, so nothing was deleted; "
                    f"delete @{number} whole, or say --logs-only"
                )

    async def _choose_submissions(self, named: Collection[int], names: set[str]) -> None:
        """Find the submissions that no job needs afterwards. A retry or a trial needs the one that it comes from."""
        plan, names = self._plan, names | {name for name, _ in self._groups}
        going: list[api.IdRange] = []
        for name in names:
            needed, released = _References(), _References()
            lowest = min([*named, *(first for first, _ in plan.jobs[:1])])
            async for one in paced(self._history.submissions_named(name, with_retries=True)):
                span = one.id, one.id + max(one.count, 1) - 1
                if span[1] < lowest and not released:
                    break
                jobs, is_needed = ranges.merged([span, *one.reused]), needed.reach(span)
                is_touched = released.reach(span) or one.id in named or bool(ranges.common(jobs, plan.jobs))
                is_foreign = self._caller.role != "admin" and one.origin.owner != self._caller.name
                if is_touched and not (is_needed or is_foreign or self._has_jobs(jobs)):
                    released.add(one)
                    plan.job_files += 1
                    if going and going[-1][0] == span[1] + 1:
                        span = span[0], going.pop()[1]
                    going.append(span)
                    continue
                if one.id in named:
                    self._caller.check_owns(f"@{one.id}", one.origin.owner)
                needed.add(one)
                if is_touched and not one.sweep:
                    self._note(
                        f"the job file of @{one.id} stays, with its command, env, matrix and shipped files, "
                        f"since other jobs need it; deleting @{one.id} removes those too"
                    )
        plan.submissions = ranges.merged(going)
        self._check_size(len(plan.jobs) + len(plan.submissions))

    def _has_jobs(self, ids: list[api.IdRange]) -> bool:
        """Whether any of these jobs would be left."""
        return next(self._history.records(ranges.minus(ids, self._plan.jobs)), None) is not None

    def _check_size(self, count: int) -> None:
        if count > MAX_RANGES:
            raise InputError(
                f"the jobs lie in over {counted(MAX_RANGES, 'separate range')} of ids; delete them in parts"
            )

    def _note(self, text: str) -> None:
        if len(self._plan.notes) < MAX_SHOWN:
            self._plan.notes.append(text)


class _References:
    """The earlier ids that submissions refer to, while submissions are gone through from the newest back."""

    def __init__(self) -> None:
        self._negated: list[int] = []

    def __bool__(self) -> bool:
        return bool(self._negated)

    def add(self, submitted: Submitted) -> None:
        for earlier in filter(None, [submitted.sweep, *(job for _, job in submitted.retries)]):
            heapq.heappush(self._negated, -earlier)

    def reach(self, span: api.IdRange) -> bool:
        """Whether any refers to the span. Those that refer to it or to later ids are then forgotten."""
        found = False
        while self._negated and -self._negated[0] >= span[0]:
            found |= -heapq.heappop(self._negated) <= span[1]
        return found
