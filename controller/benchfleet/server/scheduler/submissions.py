"""Accepting and cancelling jobs."""

from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from benchfleet.server.scheduler import attempts, cap, facts, matching, pins, visibility
from benchfleet.server.scheduler.context import Context
from benchfleet.server.scheduler.expansion import jobs_of
from benchfleet.server.scheduler.jobs import Job
from benchfleet.server.scheduler.needs import Need, Needs
from benchfleet.server.scheduler.recipes import Recipes
from benchfleet.server.scheduler.state import State
from benchfleet.server.scheduler.turns import Turns, spots_of
from benchfleet.text import ranges
from benchfleet_proto.api import IdRange
from benchfleet_proto.errors import InputError
from benchfleet_proto.matrix import cells
from benchfleet_proto.record import FINAL_STATES, Reason
from benchfleet_proto.spec import MAX_JOBS_PER_SUBMISSION, MAX_WORKSPACES_PER_SUBMISSION, JobSpec, Origin, Params
from benchfleet_proto.units import format_duration
from benchfleet_proto.workspaces import commit_of, has_workspace

MAX_UNFINISHED_JOBS = 2_000_000
MAX_WARNINGS = 5
JOBS_CHECKED_FOR_TURNS = 200


def draft(context: Context, key: str, spec: JobSpec, origin: Origin) -> facts.Submitted:
    """A submission as it would be accepted now."""
    state, every = context.state, cells(spec.matrix)
    allowed = visibility.allowed_gpus(state.fleet, origin, spec.resources.on)
    needs = Needs(spec, allowed)
    if allowed is not None:
        visibility.check_enough(state.fleet, origin, allowed, {needs.of(params, None) for params in every})
    targets = pins.pins_for(state.fleet, spec.resources, needs.of(every[0], None))
    count = len(every) * max(len(targets), 1) * spec.repeat
    if count > MAX_JOBS_PER_SUBMISSION:
        raise InputError(f"this makes {count:,} jobs, and the limit is {MAX_JOBS_PER_SUBMISSION:,}; split the sweep")
    check_room(state, count)
    cap.refuse_too_large(state.fleet, (needs.of(params, targets[0] if targets else None) for params in every))
    _check_workspaces(spec, every)
    submitted = facts.Submitted(
        id=state.next_id,
        count=count,
        key=key,
        spec=spec,
        origin=origin,
        at=context.time,
        pins=targets,
        allowed_gpus=allowed,
    )
    return (
        replace(submitted, side_by_side=side_by_side(submitted, needs.of(every[0], None))) if count > 1 else submitted
    )


def check_room(state: State, count: int) -> None:
    if count + len(state.jobs) > MAX_UNFINISHED_JOBS:
        raise InputError(f"the queue is full ({MAX_UNFINISHED_JOBS:,} jobs); wait, or cancel some")


def _check_workspaces(spec: JobSpec, every: list[Params]) -> None:
    if not has_workspace(spec):
        return
    keys = Recipes(spec, 0).keys
    distinct = {tuple(map(repr, map(params.get, keys))): params for params in every}
    if len(distinct) > MAX_WORKSPACES_PER_SUBMISSION:
        raise InputError(
            f"this needs {len(distinct):,} set-ups, and the limit is {MAX_WORKSPACES_PER_SUBMISSION:,}. Each matrix "
            "key that source, setup, image, env, path or wrapper names multiplies them; move those that only the "
            "measurement needs into a step's command or env"
        )
    if spec.source and not all(commit_of(spec, params) for params in distinct.values()):
        raise InputError("the job's source was not uploaded; submit it with benchfleet's own client")


def side_by_side(submitted: facts.Submitted, need: Need) -> int:
    spec = submitted.spec
    same_for_all = any("${" not in f"{spec.workdir}{pattern}" for pattern in spec.artifacts)
    if need.exclusive or (same_for_all and spots_of(spec, submitted.origin, 0, {}, None)):
        return 1
    most = submitted.count // max(len({pin.node for pin in submitted.pins}), 1)
    if submitted.allowed_gpus and need.gpus.count:
        most = min(most, max(map(len, submitted.allowed_gpus.values())) // need.gpus.count)
    return max(min(most, spec.max_parallel or most), 1)


def turns_note(state: State, submitted: facts.Submitted) -> str | None:
    """Advice for the user, if the first jobs' artifacts collide with each other's or with a running job's."""
    spec = submitted.spec
    if not spec.artifacts or sum(node.inventory.slots for node in state.fleet.nodes.values()) == 1:
        return None
    first = [(job, params, pin) for job, (_, params, pin) in islice(jobs_of(submitted), JOBS_CHECKED_FOR_TURNS)]
    if spec.repeat > 1 and submitted.count > len(first):
        first.append((0, *first[0][1:]))
    own = Turns()
    for job, params, pin in first:
        spots = spots_of(spec, submitted.origin, job, params, pin)
        if collision := own.collision(spots) or state.turns.collision(spots):
            return (
                f"jobs that bring back {'/'.join(collision.own)} take turns where they share that folder. "
                "To run them side by side, put a matrix key or ${BENCHFLEET_JOB_ID} in the path, "
                'or run them in scratch folders with workdir = "${BENCHFLEET_SCRATCH}"'
            )
        own.take(str(job), [] if spec.max_parallel == 1 else spots)
    return None


def accept(context: Context, submitted: facts.Submitted) -> None:
    context.decide(submitted)
    context.announce("submission.accepted", submission=submitted.id, name=submitted.spec.name, count=submitted.count)
    if submitted.spec.resources.each:
        by_need: dict[Need, list[Job]] = {}
        for job in context.state.jobs_in([(submitted.id, submitted.id + submitted.count - 1)]):
            by_need.setdefault(job.need, []).append(job)
        for need, jobs in by_need.items():
            if problem := pins.unfit(context.state.fleet, need, submitted.spec.resources.each):
                end_waiting(context, jobs, facts.Ending("failed", context.time, Reason("does_not_fit", problem)))


def announce_finished(context: Context) -> None:
    stored = context.state.results.stored
    if due := context.state.finishes.due(stored):
        context.decide(facts.FinishesAnnounced(stored))
    for finish in due:
        context.announce(
            "submission.finished",
            submission=finish.submission,
            name=finish.name,
            owner=finish.owner,
            count=sum(finish.outcomes.values()),
            reused=finish.reused or None,
            sweep=finish.sweep,
            **{outcome: finish.outcomes.get(outcome, 0) for outcome in FINAL_STATES},
        )


def warnings(state: State, submitted: facts.Submitted) -> list[str]:
    """The nearest misses of jobs that no known node could run. They queue all the same, since nodes may join."""
    spec = submitted.spec
    if spec.resources.each:
        return []
    needs = Needs(spec, submitted.allowed_gpus)
    every = (params for _, (_, params, _) in jobs_of(submitted)) if needs.keys else [{}]
    distinct = dict.fromkeys(replace(need, recipe=None) for need in dict.fromkeys(needs.of(one, None) for one in every))
    misses = dict.fromkeys(
        miss
        for need in distinct
        if (miss := matching.nearest_miss(state.fleet, need) or cap.too_large(state.fleet, need))
    )
    return list(misses)[:MAX_WARNINGS]


def cancel(context: Context, wanted: Sequence[IdRange], by: str) -> list[IdRange]:
    jobs = list(context.state.jobs_in(wanted))
    for job in jobs:
        if job.attempt and job.attempt.cancelled_by is None:
            context.decide(facts.CancelAsked(job.id, by))
            attempts.stop(context, job.attempt)
    ending = facts.Ending("cancelled", context.time, Reason("cancelled", f"cancelled by {by}"))
    end_waiting(context, [job for job in jobs if not job.attempt], ending)
    return ranges.ranges_of(job.id for job in jobs)


def expire_overdue(context: Context) -> None:
    state = context.state
    by_limit: dict[float, list[Job]] = {}
    for job in state.overdue:
        if job.id in state.queue.line_of:
            by_limit.setdefault(job.spec.queue_timeout or 0, []).append(job)
    state.overdue = []
    for limit, jobs in by_limit.items():
        reason = Reason("queue_timeout", f"it did not start within its queue_timeout of {format_duration(limit)}")
        end_waiting(context, jobs, facts.Ending("failed", context.time, reason))


def end_waiting(context: Context, jobs: list[Job], ending: facts.Ending) -> None:
    if jobs:
        context.decide(facts.JobsEnded(ranges.ranges_of(job.id for job in jobs), ending))
