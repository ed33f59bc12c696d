"""Taking over: rebuilding the state, and fencing the previous controller off."""

import time
from collections import Counter
from dataclasses import dataclass

import structlog
from nats.aio.client import Client

from benchfleet.server.scheduler.facts import Submitted
from benchfleet.server.scheduler.snapshot import snapshot
from benchfleet.server.scheduler.state import State
from benchfleet.server.store.index import Index, pack_submission
from benchfleet.server.store.journal import Journal
from benchfleet.server.store.outcomes import state_of
from benchfleet.server.store.publisher import Publisher
from benchfleet.server.store.record_size import encode_record
from benchfleet_proto import subjects
from benchfleet_proto.record import JobRecord

log = structlog.get_logger()


@dataclass
class Recovered:
    state: State
    journal: Journal
    results: Publisher[JobRecord]
    specs: Publisher[Submitted]


async def recover(nats: Client, index: Index, previous: Recovered | None) -> Recovered:
    """Replay the journal and fence it. `previous`, our state when we last led, mends it if the broker lost some."""
    state, journal = State(time.monotonic(), time.time()), Journal(nats)
    await journal.replay(state.apply)
    holed = journal.has_hole
    mended = previous is not None and _has_lost(journal, previous.journal)
    if previous and mended:
        log.warning("store_lost", mended_from="memory", jobs=len(previous.state.jobs))
        state = State(time.monotonic(), time.time())
        for fact in snapshot(previous.state):
            state.apply(fact)
        journal.cluster, journal.epoch = previous.journal.cluster, previous.journal.epoch
    journal.epoch += 1
    # From here on no other controller can decide anything, so the streams' tails can be trusted.
    await (journal.write_snapshot(snapshot(state)) if mended or journal.wants_snapshot else journal.append([]))
    if holed and not mended:
        log.warning("store_lost", mended_from="the journal up to a hole in it")
    results = Publisher(nats, index, subjects.RESULTS_STREAM, state.results, _result_message)
    specs = Publisher(nats, index, subjects.SPECS_STREAM, state.specs, _spec_message)
    ahead = [await publisher.resume(journal.cluster) for publisher in (results, specs)]
    await index.catch_up(nats)
    if any(ahead):
        log.warning("store_lost", mended_from="results")
    # In a backup, the journal can be older than a deletion.
    deleted = set(state.jobs_in(index.deleted.jobs))
    if any(ahead) or mended or deleted:
        for job in [job for job in state.jobs.values() if job in deleted or index.record(job.id)]:
            state.drop(job)
            job.submission.is_counted = False
        await journal.write_snapshot(snapshot(state))
    _count_outcomes(state, index)
    return Recovered(state, journal, results, specs)


def _count_outcomes(state: State, index: Index) -> None:
    """Count from their results how jobs ended, where the journal does not say."""
    for submission in [one for one in state.submissions.values() if not one.is_counted]:
        own = range(submission.submitted.id, submission.submitted.id + submission.submitted.count)
        ended = {job: state_of(body) for job, body in index.between(own[0], own[-1])}
        ended |= {record.id: record.state for record in state.results.items if record.id in own}
        submission.outcomes, submission.is_counted = Counter(ended.values()), True


def _has_lost(journal: Journal, ours: Journal) -> bool:
    if journal.is_empty:
        return True
    is_short = journal.has_hole or journal.last_seq < ours.last_seq
    return is_short and journal.cluster == ours.cluster and journal.epoch <= ours.epoch


def _result_message(record: JobRecord) -> tuple[str, bytes]:
    return subjects.result(record.name, record.state), encode_record(record)


def _spec_message(submitted: Submitted) -> tuple[str, bytes]:
    return f"{subjects.SPECS}.{submitted.id}", pack_submission(submitted)
