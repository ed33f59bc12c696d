"""Pausing jobs, and changing their priority or their sweep's `max_parallel`: what that does to the state."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from benchfleet.server.scheduler import facts
from benchfleet.server.scheduler.jobs import Job, Submission
from benchfleet.server.scheduler.needs import Need
from benchfleet.text import ranges
from benchfleet_proto.changes import Change

if TYPE_CHECKING:
    from benchfleet.server.scheduler.state import State

MAX_SWEEPS_REMEMBERED = 10_000


def apply(state: "State", fact: facts.JobsChanged | facts.LimitChanged | facts.SweepChanged) -> None:
    if isinstance(fact, facts.JobsChanged):
        _change_jobs(state, fact)
    elif isinstance(fact, facts.LimitChanged):
        _change_limit(state, fact)
    else:
        state.sweep_changes.pop(fact.sweep, None)
        state.sweep_changes[fact.sweep] = fact
        if len(state.sweep_changes) > MAX_SWEEPS_REMEMBERED:
            del state.sweep_changes[next(iter(state.sweep_changes))]


def as_facts(state: "State", submission: Submission) -> Iterator[facts.JobsChanged]:
    """For a snapshot: how the submission's jobs differ from what was submitted."""
    alike: dict[tuple[str | None, int], list[int]] = {}
    for job in (*_jobs_of(state, submission), *submission.spare_jobs()) if submission.is_changed else ():
        alike.setdefault((job.paused_by, job.spec.priority), []).append(job.id)
    for (by, priority), ids in alike.items():
        yield facts.JobsChanged(ranges.ranges_of(ids), Change(paused=by is not None, priority=priority), by or "")


def _change_jobs(state: "State", fact: facts.JobsChanged) -> None:
    jobs, change = list(state.jobs_in(fact.jobs)), fact.change
    concerned = dict.fromkeys(job.submission for job in jobs)
    jobs += [job for one in concerned for job in one.spare_jobs() if ranges.contains(fact.jobs, job.id)]
    for submission in concerned:
        submission.is_changed = True
    specs = {one: replace(one.spec, priority=change.priority) for one in concerned if change.priority is not None}
    jobs = [job for job in jobs if _would_differ(job, change)]
    waiting = _take_out(state, jobs)
    unpaused: dict[tuple[Submission, int], list[Job]] = {}
    for job in jobs:
        job.spec = specs.get(job.submission, job.spec)
        if change.paused:
            job.paused_by = fact.by
        elif change.paused is False and job.paused_by is not None:
            job.paused_by, job.unpaused_at = None, state.now
            if job.id in waiting:
                unpaused.setdefault((job.submission, len(job.earlier)), []).append(job)
    _put_back(state, waiting)
    for alike in unpaused.values():
        state.limit_wait(alike)


def _would_differ(job: Job, change: Change) -> bool:
    return change.paused not in (None, job.paused_by is not None) or change.priority not in (None, job.spec.priority)


def _change_limit(state: "State", fact: facts.LimitChanged) -> None:
    submission = state.submissions[fact.submission]
    waiting = _take_out(state, list(_jobs_of(state, submission)))
    submitted = submission.submitted
    spec = replace(submitted.spec, max_parallel=fact.max_parallel)
    submission.submitted = replace(submitted, spec=spec, side_by_side=fact.side_by_side)
    submission.spec = replace(submission.spec, max_parallel=fact.max_parallel)
    _put_back(state, waiting)


def _jobs_of(state: "State", submission: Submission) -> Iterator[Job]:
    return state.jobs_in([(submission.submitted.id, submission.submitted.id + submission.submitted.count - 1)])


def _take_out(state: "State", jobs: list[Job]) -> dict[int, Need]:
    """Take those of the jobs that stand in lines out of them, and return what each waited for."""
    waiting = {job.id: line.need for job in jobs if (line := state.queue.line_of.get(job.id))}
    for job in jobs:
        state.queue.remove(job)
    return waiting


def _put_back(state: "State", waiting: dict[int, Need]) -> None:
    queue = state.queue
    for number, need in waiting.items():
        queue.add(state.jobs[number], need)
        queue.fresh[queue.line_of[number]] = None
