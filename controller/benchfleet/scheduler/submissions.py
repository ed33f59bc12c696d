"""Accepting and cancelling jobs."""

from collections.abc import Sequence

from benchfleet import ranges
from benchfleet.scheduler import attempts, facts, matching, pins
from benchfleet.scheduler.context import Context
from benchfleet.scheduler.jobs import Job
from benchfleet.scheduler.needs import Need, Needs, need_of
from benchfleet.scheduler.state import State
from benchfleet_proto.api import IdRange, Pin
from benchfleet_proto.errors import InputError
from benchfleet_proto.matrix import cells
from benchfleet_proto.record import Reason
from benchfleet_proto.spec import MAX_JOBS_PER_SUBMISSION, JobSpec, Origin, Params
from benchfleet_proto.units import format_duration

MAX_UNFINISHED_JOBS = 2_000_000
MAX_WARNINGS = 5


def draft(
    context: Context, key: str, spec: JobSpec, origin: Origin, params: Params | None = None, pin: Pin | None = None
) -> facts.Submitted:
    """A submission as it would be accepted now. `params` and `pin` are those of a job that is retried."""
    state = context.state
    every = cells(spec.matrix) if spec.matrix else [params or {}]
    targets = [pin] if pin else pins.pins_for(state.fleet, spec.resources, need_of(spec, every[0], None))
    count = len(every) * max(len(targets), 1) * spec.repeat
    if count > MAX_JOBS_PER_SUBMISSION:
        raise InputError(f"this makes {count:,} jobs, and the limit is {MAX_JOBS_PER_SUBMISSION:,}; split the sweep")
    if count + len(state.jobs) > MAX_UNFINISHED_JOBS:
        raise InputError(f"the queue is full ({MAX_UNFINISHED_JOBS:,} jobs); wait, or cancel some")
    return facts.Submitted(
        id=state.next_id,
        count=count,
        key=key,
        spec=spec,
        origin=origin,
        at=context.time,
        pins=targets,
        params=params or {},
    )


def accept(context: Context, submitted: facts.Submitted) -> None:
    context.decide(submitted)
    context.announce("submission.accepted", submission=submitted.id, name=submitted.spec.name, count=submitted.count)
    if submitted.pins:
        by_need: dict[Need, list[Job]] = {}
        for job in context.state.jobs_in([(submitted.id, submitted.id + submitted.count - 1)]):
            by_need.setdefault(job.need, []).append(job)
        for need, jobs in by_need.items():
            if problem := pins.unfit(context.state.fleet, need, submitted.spec.resources.each):
                _end_waiting(context, jobs, facts.Ending("failed", context.time, Reason("does_not_fit", problem)))


def warnings(state: State, submitted: facts.Submitted) -> list[str]:
    """The nearest misses of jobs that no known node could run. They queue all the same, since nodes may join."""
    spec = submitted.spec
    if submitted.pins:
        return []
    needs = Needs(spec)
    every = cells(spec.matrix) if spec.matrix and needs.keys else [submitted.params]
    distinct = dict.fromkeys(needs.of(params, None) for params in every)
    misses = dict.fromkeys(miss for need in distinct if (miss := matching.nearest_miss(state.fleet, need)))
    return list(misses)[:MAX_WARNINGS]


def cancel(context: Context, wanted: Sequence[IdRange], by: str) -> list[IdRange]:
    jobs = list(context.state.jobs_in(wanted))
    for job in jobs:
        if job.attempt and job.cancelled_by is None:
            context.decide(facts.CancelAsked(job.id, by))
            attempts.stop(context, job.attempt)
    ending = facts.Ending("cancelled", context.time, Reason("cancelled", f"cancelled by {by}"))
    _end_waiting(context, [job for job in jobs if not job.attempt], ending)
    return ranges.ranges_of(job.id for job in jobs)


def expire_overdue(context: Context) -> None:
    state = context.state
    by_limit: dict[float, list[Job]] = {}
    for job in state.overdue:
        if job.line:
            by_limit.setdefault(job.spec.queue_timeout or 0, []).append(job)
    state.overdue = []
    for limit, jobs in by_limit.items():
        reason = Reason("queue_timeout", f"it did not start within its queue_timeout of {format_duration(limit)}")
        _end_waiting(context, jobs, facts.Ending("failed", context.time, reason))


def _end_waiting(context: Context, jobs: list[Job], ending: facts.Ending) -> None:
    if jobs:
        context.decide(facts.JobsEnded(ranges.ranges_of(job.id for job in jobs), ending))
