"""The cluster's live state, and the one place where facts change it, both when decided and when replayed."""

import heapq
import math
from collections import ChainMap, Counter, deque
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from itertools import count
from typing import Generic, TypeVar, assert_never

from msgspec.structs import replace

from benchfleet.server.scheduler import facts, requeueing
from benchfleet.server.scheduler.expansion import jobs_of, same_node_group
from benchfleet.server.scheduler.finishes import Finishes
from benchfleet.server.scheduler.fleet import Fleet, Tenant
from benchfleet.server.scheduler.jobs import Attempt, Cell, Family, Job, Submission
from benchfleet.server.scheduler.needs import Need, Needs
from benchfleet.server.scheduler.precision import with_sample
from benchfleet.server.scheduler.queue import Queue
from benchfleet.server.scheduler.retries import FIRST_BACKOFF_SECONDS, need_for_retry
from benchfleet.server.scheduler.turns import Turns
from benchfleet.server.scheduler.workspaces import Workspaces
from benchfleet.text import ranges
from benchfleet_proto.api import Event, IdRange
from benchfleet_proto.messages import Exit
from benchfleet_proto.record import JobRecord

MAX_REMEMBERED_KEYS = 20_000
"""How many idempotency keys are kept: a minute's worth, the time a client repeats itself, at 300 a second."""
MAX_CLAIMED_TOKENS = 100_000
MAX_SWEEP_CHANGES = 10_000
TIMESTAMP_STEP_SECONDS = 0.001

K = TypeVar("K")
T = TypeVar("T")


class Backlog(Generic[T]):
    """Items that are journalled, and have yet to reach their own stream. They are numbered from 1, without gaps."""

    def __init__(self) -> None:
        self.items: deque[T] = deque()
        self.stored = 0

    @property
    def decided(self) -> int:
        return self.stored + len(self.items)

    def drop_through(self, number: int) -> list[T]:
        dropped = [self.items.popleft() for _ in range(min(number - self.stored, len(self.items)))]
        self.stored += len(dropped)
        return dropped


class State:
    def __init__(self, now: float, unix_time: float) -> None:
        self.now = now
        """Monotonic seconds. Timers start afresh on a replay, since another host's clock means nothing here."""
        self.unix_time = unix_time
        """The wall clock. It dates records, and tells a replay how much of a cooldown is left."""
        self.fleet = Fleet()
        self.queue = Queue(self.fleet.holdings.of)
        self.jobs: dict[int, Job] = {}
        self.retried: dict[int, Job] = {}
        """The unfinished jobs that have had an attempt end."""
        self.submissions: dict[int, Submission] = {}
        self.families: dict[int, Family] = {}
        self.turns = Turns()
        self.attempts: dict[str, Attempt] = {}
        self.workspaces = Workspaces()
        self.attempts_and_setups = ChainMap(self.attempts, self.workspaces.setups)
        self.cooldowns: dict[facts.Cooldown, None] = {}
        self.next_id = 1
        self.keys: dict[str, int] = {}
        self.skipped_ids: list[IdRange] = []
        self.claimed: dict[str, None] = {}
        self.results: Backlog[JobRecord] = Backlog()
        self.specs: Backlog[facts.Submitted] = Backlog()
        self.finishes = Finishes()
        self.notices: dict[Event, None] = {}
        """The events that have yet to be posted to the webhook."""
        self.sweep_changes: dict[int, facts.SweepChanged] = {}
        self.ended_since_snapshot = 0
        self.overdue: list[Job] = []
        """Jobs whose `queue_timeout` has passed, for the core to end."""
        self.to_review: dict[Submission, None] = {}
        """Submissions that hold retries back and have changed, for the core to look at."""
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._timer_order = count()

    @property
    def queued(self) -> int:
        """How many jobs do not run. Those that back off count too."""
        return len(self.jobs) - len(self.attempts)

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (self.now + seconds, next(self._timer_order), action))

    @property
    def next_timer(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def run_timers(self) -> None:
        while self.next_timer <= self.now:
            heapq.heappop(self._timers)[2]()

    def jobs_in(self, wanted: Sequence[IdRange]) -> Iterator[Job]:
        if ranges.count(wanted) <= len(self.jobs):
            return (job for number in ranges.ids_in(wanted) if (job := self.jobs.get(number)))
        return (self.jobs[number] for number in sorted(self.jobs) if ranges.contains(wanted, number))

    def jobs_of(self, submission: Submission) -> Iterator[Job]:
        return self.jobs_in([(submission.submitted.id, submission.submitted.id + submission.submitted.count - 1)])

    def running(self, node: str, token: str) -> tuple[Attempt, int] | None:
        """The attempt and its rank on that node, unless it is over or was never there."""
        attempt = self.attempts.get(token) or self.workspaces.setups.get(token)
        rank = attempt.rank_on(node) if attempt else None
        return (attempt, rank) if attempt and rank is not None else None

    def apply(self, fact: facts.Fact) -> None:
        match fact:
            case facts.AttemptStarted():
                self._start(fact)
            case facts.AttemptEnded():
                self._end_attempt(fact)
            case facts.Submitted():
                self.next_id = max(self.next_id, fact.id + max(fact.count, 1))
                _remember(self.keys, fact.key, fact.id, MAX_REMEMBERED_KEYS)
                self.specs.items.append(fact)
                self._expand(fact, None)
                if fact.reused:
                    self.finishes.note_submitted(fact, self.jobs_in(fact.reused), self.results.decided)
            case facts.JobsChanged():
                for unpaused in requeueing.change_jobs(self.queue, list(self.jobs_in(fact.jobs)), fact, self.now):
                    self._limit_wait(unpaused)
            case facts.LimitChanged():
                submission = self.submissions[fact.submission]
                requeueing.change_limit(self.queue, submission, list(self.jobs_of(submission)), fact)
            case facts.SweepChanged():
                _remember(self.sweep_changes, fact.sweep, fact, MAX_SWEEP_CHANGES)
            case facts.Finished():
                self.finishes.add(fact)
                if fact.key:
                    _remember(self.keys, fact.key, fact.submission, MAX_REMEMBERED_KEYS)
            case facts.FinishesAnnounced():
                self.finishes.note_announced(fact.after_result)
            case facts.NoticeDue():
                self.notices[fact.event] = None
            case facts.NoticeDone():
                self.notices.pop(fact.event, None)
            case facts.RepeatAdded():
                job = self.submissions[fact.submission].cells[fact.cell].spare.popleft()
                self._enter([job])
            case facts.JobsEnded():
                for job in list(self.jobs_in(fact.jobs)):
                    if fact.failed_setup:
                        job.earlier += (replace(fact.failed_setup, number=job.next_attempt),)
                    if fact.ending.state == "failed":
                        job.submission.lessons.note_starved(job.id)
                    self._finish(job, fact.ending)
            case facts.SetupStarted():
                node = self.fleet.nodes[fact.record.nodes[0].node]
                node.setup = self.workspaces.begin(fact, self.now)
                self.fleet.reindex(node)
            case facts.SetupEnded():
                self._end_setup(fact)
            case facts.FailureNoted():
                job = self.jobs[fact.job]
                job.submission.lessons.note(fact, job.params, job.earlier[-1])
                self._review_later(job.submission)
            case facts.RetryCounted():
                job = self.jobs[fact.job]
                job.submission.lessons.count(fact, job.earlier[-1], self._attempt_of(fact.job).record)
                self._review_later(job.submission)
            case facts.RetriesReleased():
                for number in fact.jobs:
                    self._release_retry(self.jobs[number], fact)
            case facts.RetriesDropped():
                for number in fact.jobs:
                    self._drop_retry(self.jobs[number], fact)
            case facts.LessonsLearned():
                self.submissions[fact.submission].lessons.restore(fact)
                self._review_later(self.submissions[fact.submission])
            case facts.CancelAsked():
                self._attempt_of(fact.job).cancelled_by = fact.by
            case facts.RankFailed():
                self._attempt_of(fact.job).first_failure = fact.rank
            case facts.RankLost():
                attempt = self._attempt_of(fact.job)
                attempt.lost.add(fact.rank)
                attempt.exits[fact.rank] = Exit(token=attempt.token, stop="lost", detail=fact.detail)
                self.fleet.vacate(self.fleet.nodes[attempt.record.nodes[fact.rank].node], attempt.token)
            case facts.NodeJoined():
                self.fleet.join(fact.node, fact.incarnation, fact.inventory, fact.digest)
            case facts.NodeLost():
                self.fleet.nodes[fact.node].lost = True
                self.fleet.reassess(self.fleet.nodes[fact.node])
            case facts.NodeGone():
                self.fleet.forget(fact)
            case facts.GpusExpected():
                self.fleet.expects_gpus, self.fleet.reassessed = fact.expected, True
            case facts.HoldChanged():
                self._change_hold(fact)
            case facts.IdsSkipped():
                self.skipped_ids = ranges.merged([*self.skipped_ids, (self.next_id, fact.last)])
                self.next_id = fact.last + 1
            case facts.AttemptClaimed():
                _remember(self.claimed, fact.token, None, MAX_CLAIMED_TOKENS)
            case facts.Counters():
                self.next_id, self.keys, self.skipped_ids = fact.next_id, dict(fact.keys), fact.skipped_ids
                self.claimed = dict.fromkeys(fact.claimed)
                self.results.stored, self.specs.stored = fact.results, fact.submissions
            case facts.LiveSubmission():
                self._expand(fact.submitted, fact)
            case facts.EarlierAttempts():
                job = self.retried[fact.job] = self.jobs[fact.job]
                job.earlier = tuple(fact.records)
                self.queue.remove(job)
                self._requeue(job, len(job.earlier))
            case facts.Cooldown():
                self._cool_down(fact)
            case facts.Unpublished():
                if fact.result:
                    self.results.items.append(fact.result)
                if fact.submitted:
                    self.specs.items.append(fact.submitted)
            case _:
                assert_never(fact)

    def drop(self, job: Job) -> None:
        """Take a job out of the live state."""
        self._release(job)
        self.queue.remove(job)
        del self.jobs[job.id]
        if not self.jobs:
            self.fleet.gpus_are_missed = False
        self.workspaces.unwant(job)
        if job.submission.followers and job.submission.followers.pop(job.id, None) is None:
            job.submission.follows = (
                job.earlier[-1].nodes if job.earlier and not job.earlier[-1].failed_in_setup else []
            )
            self._queue_next_of_trial(job.submission)
        if self.retried.pop(job.id, None):
            job.submission.lessons.forget(job.id)
        self._review_later(job.submission)
        job.submission.unfinished -= 1
        if cell := job.cell:
            cell.unfinished -= 1
        if not job.submission.unfinished:
            del self.submissions[job.submission.submitted.id]
            family = job.submission.family
            family.members.remove(job.submission)
            if not family.members:
                del self.families[family.id]

    def end_turn(self, token: str) -> None:
        """Let jobs start whose artifacts would have collided with this attempt's."""
        for spot in self.turns.release(token):
            self.queue.clear(spot)

    def _attempt_of(self, job: int) -> Attempt:
        attempt = self.jobs[job].attempt
        assert attempt
        return attempt

    def _expand(self, submitted: facts.Submitted, live: facts.LiveSubmission | None) -> None:
        spec = replace(submitted.spec, matrix=None, repeat=1)
        family_id = submitted.family or submitted.id
        family = self.families.get(family_id) or Family(family_id)
        for group, node in (live or submitted).bound.items():
            self.queue.bind(family, group, family.bound.get(group, node))
        submission = Submission(submitted, spec, family, follows=live.follows if live else [])
        if live:
            submission.outcomes, submission.is_counted = Counter(live.outcomes), live.outcomes is not None
        family.digests = (live or submitted).digests | family.digests
        needs = Needs(spec, submitted.allowed_gpus, family_id)
        placed: dict[int, Counter[object]] = {}
        group_needs: dict[str, set[Need]] = {}
        entering = []
        for number, (repeat, params, pin) in jobs_of(submitted):
            if live and not ranges.contains(live.jobs, number) and not ranges.contains(live.spare, number):
                continue
            job = Job(number, submission, spec, params, repeat, needs.of(params, pin), same_node_group(spec, params))
            if submitted.spec.matrix and submitted.spec.repeat > 1:
                job.placed = placed.get(id(params))  # A cell's repeats have the very same parameters.
                if job.placed is None:
                    job.placed = placed[id(params)] = Counter()
            if job.group is not None:
                group_needs.setdefault(job.group, set()).add(job.need)
            if spec.precision:
                if (cell := submission.cells.get(key := job.cell_key)) is None:
                    cell = submission.cells[key] = Cell((live or submitted).samples.get(key, {}))
                    is_spare = False  # A cell that was resumed past its least number of repeats needs one more.
                else:
                    is_spare = repeat > spec.precision.least
                job.cell = cell
                if ranges.contains(live.spare, number) if live else is_spare:
                    cell.spare.append(job)
                    continue
            entering.append(job)
        submission.group_needs = {group: frozenset(own) for group, own in group_needs.items()}
        if entering:
            self._enter(entering)

    def _enter(self, jobs: list[Job]) -> None:
        """Queue new jobs of one submission."""
        submission = jobs[0].submission
        self.submissions[submission.submitted.id] = submission
        self.families[submission.family.id] = submission.family
        submission.family.members.add(submission)
        submission.unfinished += len(jobs)
        for job in jobs:
            self.jobs[job.id] = job
            self.workspaces.want(job)
            if submission.submitted.launches:
                submission.followers[job.id] = job
            else:
                self.queue.add(job, job.need)
            if cell := job.cell:
                cell.unfinished += 1
        if submission.followers:
            self._queue_next_of_trial(submission)
        else:
            self._limit_wait(jobs)

    def _queue_next_of_trial(self, trial: Submission) -> None:
        job = trial.followers.pop(next(iter(trial.followers)))
        partners = tuple(other.need.recipe for other in trial.followers.values() if other.need.recipe)
        follows = tuple((share.node, share.gpus) for share in trial.follows)
        self.queue.add(job, replace(job.need, partners=partners, follows=follows))
        self._limit_wait([job])

    def _limit_wait(self, jobs: list[Job]) -> None:
        """Start the `queue_timeout` of jobs of one submission that have just been queued or unpaused."""
        if not (seconds := jobs[0].spec.queue_timeout):
            return
        ids, attempts, began = ranges.ranges_of(job.id for job in jobs), len(jobs[0].earlier), self.now

        def has_waited(job: Job) -> bool:
            return len(job.earlier) == attempts and job.paused_by is None and job.unpaused_at <= began

        self.after(seconds, lambda: self.overdue.extend(filter(has_waited, self.jobs_in(ids))))

    def _start(self, fact: facts.AttemptStarted) -> None:
        job, token = self.jobs[fact.job], fact.record.token
        self.queue.remove(job)
        if job.submission.lessons.is_held(job.id):  # Its retry was adopted, after the broker had lost its store.
            job.submission.lessons.forget(job.id)
        job.attempt = self.attempts[token] = Attempt(job, token, fact.record, fact.gang, self.now)
        job.submission.running.add(job.attempt)
        job.submission.family.running += 1
        first = fact.record.nodes[0]
        if job.group is not None:
            self.queue.bind(job.submission.family, job.group, first.node)
        if job.placed is not None:
            job.placed[first.node] += 1
            job.placed[first.node, first.gpus] += 1
        if job.spec.artifacts:
            self.turns.take(token, job.spots)
        ends_by = math.inf if job.need.timeout is None else self.now + job.need.timeout
        for share in fact.record.nodes:
            node, owner = self.fleet.nodes[share.node], job.submission.submitted.origin.owner
            kept = len(node.gpus if job.need.exclusive else share.gpus)
            self.fleet.occupy(node, token, Tenant(job.id, share.gpus, job.need.exclusive, ends_by, owner, kept))

    def _end_attempt(self, fact: facts.AttemptEnded) -> None:
        job = self.jobs[fact.job]
        self._release(job)
        job.earlier += (fact.record,)
        record, family = fact.record, job.submission.family
        # A group cannot stay on a node that lacks its programs.
        lacks_setup = record.diagnosis and record.diagnosis.category == "host_setup"
        if lacks_setup and job.group is not None and family.bound.get(job.group) == record.nodes[0].node:
            self.queue.bind(family, job.group, None)
        if (seconds := job.spec.cooldown) and record.ended_at:
            for rank, share in enumerate(record.nodes):
                if rank not in record.lost_ranks:
                    owner = job.submission.submitted.origin.owner
                    self._cool_down(
                        facts.Cooldown(job.id, record.token, share.node, share.gpus, record.ended_at, seconds, owner)
                    )
        if fact.ending:
            self._finish(job, fact.ending)
        else:
            self.retried[job.id], attempts = job, len(job.earlier)
            self.after(fact.backoff, lambda: self._requeue(job, attempts))

    def _end_setup(self, fact: facts.SetupEnded) -> None:
        started = self.workspaces.end(fact.token)
        node = self.fleet.nodes[started.record.nodes[0].node]
        node.setup, node.setup_stands_still, node.setup_has_its_turn = None, False, False
        self.fleet.reopen(node)
        if fact.digest and started.workspace.image and (family := self.families.get(started.family)):
            family.digests.setdefault(started.workspace.image, fact.digest)
            # Lines that are pinned to other nodes have waited for it too.
            self.queue.fresh |= {line: None for line in self.queue.lines.values() if line.need.engine}

    def _cool_down(self, rest: facts.Cooldown) -> None:
        """Keep the GPUs for what is left of their rest. However wrong a clock is, that is never more than all of it."""
        passed = self.unix_time - datetime.fromisoformat(rest.since).timestamp() - TIMESTAMP_STEP_SECONDS
        if (left := rest.seconds - max(passed, 0)) <= 0:
            return
        node, key = self.fleet.nodes[rest.node], f"cooldown {rest.token}"

        def end() -> None:
            self.cooldowns.pop(rest, None)
            self.fleet.vacate(node, key)

        self.cooldowns[rest] = None
        self.fleet.occupy(node, key, Tenant(rest.job, rest.gpus, False, self.now + left, rest.owner, len(rest.gpus)))
        self.after(left, end)

    def _release(self, job: Job) -> None:
        if (attempt := job.attempt) is None:
            return
        job.attempt = None
        del self.attempts[attempt.token]
        job.submission.running.remove(attempt)
        job.submission.family.running -= 1
        self.queue.clear(job.submission.family)
        if job.spec.artifacts:
            self.end_turn(attempt.token)
        for rank, share in enumerate(attempt.record.nodes):
            if rank not in attempt.lost:
                self.fleet.vacate(self.fleet.nodes[share.node], attempt.token)

    def _requeue(self, job: Job, attempts: int) -> None:
        # A replay leaves timers behind for waits that ended long ago.
        backs_off = self.jobs.get(job.id) is job and not job.attempt and job.id not in self.queue.line_of
        if backs_off and len(job.earlier) == attempts and not job.submission.lessons.is_held(job.id):
            self.queue.add(job, need_for_retry(self.fleet, job))
            self._limit_wait([job])

    def _review_later(self, submission: Submission) -> None:
        if submission.lessons.held:
            self.to_review[submission] = None

    def _release_retry(self, job: Job, fact: facts.RetriesReleased) -> None:
        *before, last = job.earlier
        job.submission.lessons.release(job.id, job.params, last, fact.as_sample)
        job.earlier = (*before, replace(last, decision=fact.reason))
        self.after(FIRST_BACKOFF_SECONDS, lambda: self._requeue(job, len(before) + 1))

    def _drop_retry(self, job: Job, fact: facts.RetriesDropped) -> None:
        *before, last = job.earlier
        ending = job.submission.lessons.drop(job.id)
        job.earlier = (*before, replace(last, decision=fact.reason, metrics=[]))
        self._finish(job, replace(ending, at=fact.at, reason=fact.reason, metrics=last.metrics))

    def _finish(self, job: Job, ending: facts.Ending) -> None:
        if cell := job.cell:
            cell.samples = with_sample(cell.samples, ending.metrics)
            if ending.state != "succeeded":
                cell.spare.clear()
        if ending.state == "succeeded" and job.submission.submitted.spec.repeat > 1:
            job.submission.lessons.note_passed(job.cell_key)
        self.drop(job)
        job.submission.outcomes[ending.state] += 1
        self.ended_since_snapshot += 1
        self.results.items.append(job.result(ending))
        self.finishes.note_ended(job, ending.state, self.results.decided)

    def _change_hold(self, fact: facts.HoldChanged) -> None:
        node = self.fleet.nodes[fact.node]
        if fact.reason is None:
            node.holds[fact.kind].pop(fact.gpu, None)
        else:
            node.holds[fact.kind][fact.gpu] = fact.reason
        self.fleet.reassess(node)


def _remember(memory: dict[K, T], key: K, value: T, limit: int) -> None:
    memory[key] = value
    if len(memory) > limit:
        del memory[next(iter(memory))]
