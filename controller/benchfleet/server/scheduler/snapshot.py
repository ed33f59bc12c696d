"""The live state as the facts that rebuild it."""

from bisect import bisect_left
from collections.abc import Iterator

from msgspec.structs import replace

from benchfleet.server.scheduler import facts, requeueing
from benchfleet.server.scheduler.state import State
from benchfleet.text import ranges

MIN_JOBS_BETWEEN_SNAPSHOTS = 10_000
MAX_UNPUBLISHED = 1000


def replay_is_slow(state: State) -> bool:
    """Whether so many jobs have ended that a snapshot is due. One small fact can cancel a whole sweep."""
    many = state.ended_since_snapshot > max(MIN_JOBS_BETWEEN_SNAPSHOTS, len(state.jobs) // 2)
    return many and len(state.results.items) <= MAX_UNPUBLISHED


def snapshot(state: State) -> Iterator[facts.Fact]:
    yield facts.Counters(
        next_id=state.next_id,
        results=state.results.stored,
        submissions=state.specs.stored,
        keys=state.keys,
        skipped_ids=state.skipped_ids,
        claimed=list(state.claimed),
    )
    yield from (replace(gone, gpus_are_missed=state.fleet.gpus_are_missed) for gone in state.fleet.gone.values())
    if state.fleet.expects_gpus:
        yield facts.GpusExpected(True)
    for node in state.fleet.nodes.values():
        yield facts.NodeJoined(node.name, node.incarnation, node.inventory, node.digest)
        if node.lost:
            yield facts.NodeLost(node.name)
        for kind, holds in node.holds.items():
            yield from (facts.HoldChanged(node.name, gpu, kind, reason) for gpu, reason in holds.items())
    ids = sorted(state.jobs)
    for number, submission in state.submissions.items():
        first = bisect_left(ids, number)
        yield facts.LiveSubmission(
            submission.submitted,
            jobs=ranges.ranges_of(ids[first : first + submission.unfinished]),
            bound=submission.family.bound,
            spare=ranges.ranges_of(job.id for job in submission.spare_jobs()),
            follows=submission.follows,
            outcomes=dict(submission.outcomes) if submission.is_counted else None,
            digests=submission.family.digests,
            samples={key: cell.samples for key, cell in submission.cells.items()},
        )
        if submission.is_changed:
            yield from requeueing.as_facts(submission, state.jobs_of(submission))
        yield from submission.lessons.as_facts(number)
    yield from (facts.EarlierAttempts(job.id, list(job.earlier)) for job in state.retried.values())
    for attempt in state.attempts.values():
        job = attempt.job
        yield facts.AttemptStarted(job.id, attempt.record, attempt.gang)
        for rank in sorted(attempt.lost):
            yield facts.RankLost(job.id, rank, attempt.exits[rank].detail)
        if attempt.first_failure is not None:
            yield facts.RankFailed(job.id, attempt.first_failure)
        if attempt.cancelled_by is not None:
            yield facts.CancelAsked(job.id, attempt.cancelled_by)
    yield from (setup.setup for setup in state.workspaces.setups.values() if setup.setup)
    yield from state.cooldowns
    yield from state.sweep_changes.values()
    yield from state.finishes.as_facts()
    yield from map(facts.NoticeDue, state.notices)
    yield from (facts.Unpublished(submitted=submitted) for submitted in state.specs.items)
    yield from (facts.Unpublished(result=result) for result in state.results.items)
