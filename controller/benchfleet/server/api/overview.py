"""The queue and the sweeps at a glance. The work for an answer does not grow with the number of jobs."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import islice

from benchfleet.server.api.tally import Tally
from benchfleet.server.scheduler.facts import Submitted
from benchfleet.server.scheduler.jobs import Submission
from benchfleet.server.scheduler.lineup import turn_of
from benchfleet.server.scheduler.state import State
from benchfleet.server.scheduler.views import JobViews
from benchfleet.server.store.history import History
from benchfleet.server.store.index import Index
from benchfleet.text import ranges
from benchfleet_proto import api
from benchfleet_proto.record import JobRecord

MAX_LINES = 25
MAX_OLDEST_SWEEPS = 25
MAX_LATEST_SWEEPS = 15
MAX_SWEEPS_LISTED = 50
MAX_TALLIES = 2000
MAX_RECORDS_READ = 3000
"""The most records read for one answer. A sweep's earlier results are counted over several answers."""


class Overviews:
    def __init__(self, state: State, index: Index, history: History) -> None:
        self._state = state
        self._history = history
        self._index = index
        self._tallies: OrderedDict[int, tuple[Tally, int]] = OrderedDict()
        """The tallies of the sweeps shown lately, each with the `next_id` at which its jobs were last looked up."""
        self._shown: dict[int, Submitted] = {}
        self._latest: dict[int, Submitted] = {}
        self._newest_seen = 0
        self._deleted = index.deleted

    def note_results(self, records: list[JobRecord]) -> None:
        for record in records:
            if kept := self._tallies.get(record.submission):
                kept[0].note(record.id, record.state)

    def overview(self) -> api.Overview:
        self._forget_deleted()
        state = self._state
        unfinished = {live.submitted.sweep or number: live.submitted for number, live in state.submissions.items()}
        oldest = map(self._sweep_of, islice(unfinished.values(), MAX_OLDEST_SWEEPS))
        self._shown = {sweep.id: sweep for sweep in (*oldest, *self._latest_sweeps())}
        return api.Overview(
            queued=state.queued,
            running=len(state.attempts),
            lines=self._first_lines(),
            line_count=len(state.queue.lines),
            sweeps=self._progress_of(self._shown[number] for number in sorted(self._shown, reverse=True)),
            unfinished_sweeps=len(unfinished),
            deletion_changes=self._index.deleted.changes,
        )

    def sweeps_before(self, before: int | None) -> list[api.SweepProgress]:
        sweeps: list[Submitted] = []
        before = self._state.next_id if before is None else before
        while len(sweeps) < MAX_SWEEPS_LISTED and (found := self._index.sweep_before(before)):
            sweeps.append(found)
            before = found.id
        return self._progress_of(sweeps)

    def find(self, selector: str, owner: str) -> list[api.SweepProgress]:
        sweep = self._history.sweep_named(selector, owner)
        return self._progress_of([sweep] if sweep else [])

    def submissions_named(self, name: str, limit: int) -> list[list[api.IdRange]]:
        latest = heapq.nlargest(limit, self._index.submission_ids(name, with_retries=False))
        found = (self._index.submission_at_or_before(number) for number in latest)
        own = [(one.id, one.id + one.count - 1) for one in found if one and one.count]
        return [[ids, *ranges.ranges_of(self._history.retries_of([ids]))] for ids in own]

    def _forget_deleted(self) -> None:
        if self._deleted is not self._index.deleted:
            self._tallies.clear()
            self._shown, self._latest, self._newest_seen, self._deleted = {}, {}, 0, self._index.deleted

    def _sweep_of(self, submitted: Submitted) -> Submitted:
        return self._shown.get(submitted.sweep or submitted.id) or self._history.sweep_of(submitted)

    def _latest_sweeps(self) -> Iterable[Submitted]:
        """The sweeps that were last submitted, retried or given a trial."""
        newer: dict[int, Submitted] = {}
        seen, before = self._newest_seen, self._state.next_id
        for _ in range(MAX_SWEEPS_LISTED):
            if len(newer) == MAX_LATEST_SWEEPS or not (found := self._index.latest_between(seen, before)):
                break
            sweep, before = self._sweep_of(found), found.id
            if ranges.contains(self._deleted.submissions, sweep.id):
                continue  # Its row is about to go.
            newer[sweep.id] = sweep
            self._newest_seen = max(self._newest_seen, found.id)
        self._latest = dict(islice((newer | self._latest).items(), MAX_LATEST_SWEEPS))
        return self._latest.values()

    def _tally(self, sweep: Submitted) -> Tally:
        """The tally of a sweep's outcomes. It starts over when the sweep has new retries."""
        self._forget_deleted()
        tally, checked_at = self._tallies.pop(sweep.id, (None, 0))
        if tally is None or checked_at != self._state.next_id:
            own = self._history.own_ids(sweep)
            retries = self._history.retries_of(own)
            if tally is None or tally.retries != retries:
                tally = Tally(retries)
            tally.cover(ranges.merged([*ranges.minus(own, self._deleted.jobs), *ranges.ranges_of(retries.values())]))
        self._tallies[sweep.id] = tally, self._state.next_id
        if len(self._tallies) > MAX_TALLIES:
            self._tallies.popitem(last=False)
        return tally

    def _first_lines(self) -> list[api.QueueLine]:
        views = JobViews(self._state)
        first = heapq.nsmallest(
            MAX_LINES,
            self._state.queue.lines.values(),
            key=lambda line: (bool(line.paused), turn_of(self._state.fleet, line), line.head.id),
        )
        return [
            api.QueueLine(
                job=line.head.id,
                name=line.head.spec.name,
                owner=line.party.owner,
                priority=line.party.priority,
                count=len(line.jobs),
                reason=views.record(line.head).reason,
            )
            for line in first
        ]

    def _progress_of(self, sweeps: Iterable[Submitted]) -> list[api.SweepProgress]:
        allowance, found = MAX_RECORDS_READ, []
        paused: Counter[Submission | None] = Counter()
        for line in self._state.queue.lines.values():
            paused[line.paused] += len(line.jobs)
        for sweep in sweeps:
            tally = self._tally(sweep)
            allowance -= tally.catch_up(self._index, allowance)
            found.append(self._progress(sweep, tally, paused))
        return found

    def _progress(self, sweep: Submitted, tally: Tally, paused: Counter[Submission | None]) -> api.SweepProgress:
        family = self._state.families.get(sweep.family or sweep.id)
        members = family.members if family else ()
        live = [member for member in members if (member.submitted.sweep or member.submitted.id) == sweep.id]
        unfinished, running = sum(member.unfinished for member in live), sum(len(member.running) for member in live)
        busy, outcomes = [member.submitted for member in live if member.running], tally.outcomes()
        return api.SweepProgress(
            submission=sweep.id,
            kind=sweep.experiment.kind if sweep.experiment else None,
            running_among=ranges.merged((one.id, one.id + one.count - 1) for one in busy),
            name=sweep.spec.name,
            owner=sweep.origin.owner,
            submitted_at=sweep.at,
            queued=unfinished - running,
            running=running,
            paused=sum(paused[member] for member in live),
            # `precision` sets ids aside for repeats that may never be needed.
            ended=sum(outcomes.values()) if sweep.spec.precision else len(tally) - unfinished,
            outcomes=outcomes,
            first_failures=tally.first_failures(),
        )
