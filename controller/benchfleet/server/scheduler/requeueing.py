"""Moving jobs to other lines when they are paused, unpaused or changed. `changes` decides that."""

import contextlib
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from benchfleet.server.scheduler import facts
from benchfleet.server.scheduler.jobs import Job, Submission
from benchfleet.server.scheduler.queue import Queue
from benchfleet.text import ranges
from benchfleet_proto.changes import Change


def change_jobs(queue: Queue, jobs: list[Job], fact: facts.JobsChanged, now: float) -> list[list[Job]]:
    """Returns the queued jobs that were unpaused, in groups whose `queue_timeout` can share a timer."""
    change, concerned = fact.change, dict.fromkeys(job.submission for job in jobs)
    spare = [job for one in concerned for job in one.spare_jobs() if ranges.contains(fact.jobs, job.id)]
    for submission in concerned:
        submission.is_changed = True
    specs = {one: replace(one.spec, priority=change.priority) for one in concerned if change.priority is not None}
    jobs = [job for job in jobs + spare if _would_differ(job, change)]
    unpaused: dict[tuple[Submission, int], list[Job]] = {}
    for job in jobs if change.paused is False else ():
        if job.paused_by is not None and job.id in queue.line_of:
            job.unpaused_at = now
            unpaused.setdefault((job.submission, len(job.earlier)), []).append(job)
    with _out_of_their_lines(queue, jobs):
        for job in jobs:
            job.spec = specs.get(job.submission, job.spec)
            if change.paused is not None:
                job.paused_by = fact.by if change.paused else None
    return list(unpaused.values())


def change_limit(queue: Queue, submission: Submission, jobs: list[Job], fact: facts.LimitChanged) -> None:
    with _out_of_their_lines(queue, jobs):
        spec = replace(submission.submitted.spec, max_parallel=fact.max_parallel)
        submission.submitted = replace(submission.submitted, spec=spec, side_by_side=fact.side_by_side)
        submission.spec = replace(submission.spec, max_parallel=fact.max_parallel)


def as_facts(submission: Submission, jobs: Iterable[Job]) -> Iterator[facts.JobsChanged]:
    """For a snapshot: how the submission's jobs differ from what was submitted."""
    alike: dict[tuple[str | None, int], list[int]] = {}
    for job in (*jobs, *submission.spare_jobs()):
        alike.setdefault((job.paused_by, job.spec.priority), []).append(job.id)
    for (by, priority), ids in alike.items():
        yield facts.JobsChanged(ranges.ranges_of(ids), Change(paused=by is not None, priority=priority), by or "")


def _would_differ(job: Job, change: Change) -> bool:
    return change.paused not in (None, job.paused_by is not None) or change.priority not in (None, job.spec.priority)


@contextlib.contextmanager
def _out_of_their_lines(queue: Queue, jobs: list[Job]) -> Iterator[None]:
    waiting = [(job, line.need) for job in jobs if (line := queue.line_of.get(job.id))]
    for job, _ in waiting:
        queue.remove(job)
    yield
    for job, need in waiting:
        queue.add(job, need)
        queue.fresh[queue.line_of[job.id]] = None
