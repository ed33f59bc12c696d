"""Pausing jobs, and changing their priority or their sweep's `max_parallel`."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from benchfleet.server.scheduler import facts, submissions
from benchfleet.server.scheduler.context import Context
from benchfleet.server.scheduler.jobs import Job, Submission
from benchfleet.text import ranges
from benchfleet_proto.api import IdRange
from benchfleet_proto.changes import Change
from benchfleet_proto.spec import MAX_JOBS_PER_SUBMISSION


def change_jobs(context: Context, wanted: Sequence[IdRange], change: Change, by: str) -> list[Job]:
    """Change the unfinished jobs among the ids, and return those that it concerns.

    A running job goes on. The change holds for its further attempts, and for repeats that `precision` has yet to add.
    """
    jobs = list(context.state.jobs_in(wanted))
    if change.paused:
        jobs = [job for job in jobs if not _is_in_begun_trial(job)]
    concerned = dict.fromkeys(job.submission for job in jobs)
    if change.paused is not None or change.priority is not None:
        trials = [one.submitted for one in concerned if one.submitted.launches]
        whole_trials = [(trial.id, trial.id + trial.count - 1) for trial in trials]
        spare = (job for one in concerned for job in one.spare_jobs() if ranges.contains(wanted, job.id))
        if ids := ranges.merged([*ranges.ranges_of(job.id for job in (*jobs, *spare)), *whole_trials]):
            context.decide(facts.JobsChanged(ids, replace(change, max_parallel=None), by))
    if change.max_parallel is not None:
        samples = {job.submission.family: job for job in jobs}
        for submission in _sharing_a_limit(concerned):
            context.decide(_new_limit(submission, samples[submission.family], change.max_parallel))
    return jobs


def change_sweep(context: Context, sweep: int, change: Change, by: str) -> None:
    """Keep a change to a whole sweep or experiment for the retries and trials that it has yet to get."""
    earlier = context.state.sweep_changes.get(sweep, facts.SweepChanged(sweep, Change(), by))
    context.decide(facts.SweepChanged(sweep, earlier.change.then(change), by if change.paused else earlier.by))


def inherit(context: Context, submitted: facts.Submitted) -> None:
    """Give new retries or a new trial what was changed in their sweep. One who asks for a retry wants it run."""
    if standing := context.state.sweep_changes.get(submitted.sweep or 0):
        change = standing.change if submitted.launches else replace(standing.change, paused=None)
        change_jobs(context, [(submitted.id, submitted.id + submitted.count - 1)], change, standing.by)


def _is_in_begun_trial(job: Job) -> bool:
    """Such a trial runs to its end. With a pause between them, its launches could not be compared."""
    trial = job.submission
    return bool(trial.submitted.launches and (trial.running or trial.unfinished < trial.submitted.count))


def _sharing_a_limit(chosen: Iterable[Submission]) -> list[Submission]:
    """With the same owner's retries and resumptions of the same sweeps, which count against one `max_parallel`."""
    families = {(one.family, one.submitted.origin.owner) for one in chosen}
    members = (one for family, owner in families for one in family.members if one.submitted.origin.owner == owner)
    return sorted(members, key=lambda one: one.submitted.id)


def _new_limit(submission: Submission, job: Job, max_parallel: int) -> facts.LimitChanged:
    """If more jobs may now run side by side, each gets fewer cores. If fewer, each keeps its share of them."""
    submitted = submission.submitted
    count = MAX_JOBS_PER_SUBMISSION if submitted.launches else submitted.count
    widened = replace(submitted, spec=replace(submitted.spec, max_parallel=max_parallel), count=count)
    side_by_side = submissions.side_by_side(widened, job.need)
    return facts.LimitChanged(submitted.id, max_parallel, max(side_by_side, submitted.side_by_side))
