"""`submission.finished`, and the submission's size in its records."""

import contextlib

import msgspec
import pytest
from msgspec.structs import replace

from benchfleet.server.scheduler import facts
from benchfleet.server.scheduler.snapshot import snapshot
from benchfleet.server.store import recovery
from benchfleet.server.store.index import Index
from benchfleet_proto import subjects
from tests.support.bench import Bench


def finishes(bench):
    """Store the results as the publisher would, and return every such event so far."""
    bench.state.results.drop_through(bench.state.results.decided)
    bench.flush()
    events = (event for event in bench.events if event.event == "submission.finished")
    return [(event.submission, event.succeeded, event.failed, event.cancelled) for event in events]


def take_over(bench, from_snapshot):
    """A new controller learns from the results stream how far the last one got, before it decides anything."""
    stored = bench.state.results.stored
    bench.restart(from_snapshot)
    bench.state.results.drop_through(stored)
    bench.core.skip_old_finishes()


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_it_comes_once_after_the_last_result_whenever_the_controller_changes(from_snapshot):
    bench = Bench(a="2")
    bench.submit(repeat=3)
    bench.end(1)
    bench.end(2, "user_error")
    assert finishes(bench) == []
    take_over(bench, from_snapshot)
    bench.core.cancel([(3, 3)], "ann")
    bench.end(3, "crash", stop="cancelled")
    assert "submission.finished" not in [event.event for event in bench.events]
    take_over(bench, from_snapshot)
    assert finishes(bench) == [(1, 1, 1, 1)]
    take_over(bench, from_snapshot)
    assert finishes(bench) == [(1, 1, 1, 1)]


@pytest.mark.parametrize("from_snapshot", [False, True])
@pytest.mark.parametrize("is_upgrade", [False, True])
def test_it_outlives_a_controller_that_fails_right_after_the_last_result_is_stored(from_snapshot, is_upgrade):
    bench = Bench(a="single")
    if not is_upgrade:
        bench.core.skip_old_finishes()
    bench.end(bench.submit())
    bench.state.results.drop_through(1)
    take_over(bench, from_snapshot)
    assert finishes(bench) == ([] if is_upgrade else [(1, 1, 0, 0)])


def test_precision_counts_only_the_repeats_that_ran():
    bench = Bench(a="single")
    bench.submit(repeat={"min": 2, "max": 9, "precision": "10%"})
    for job, speed in enumerate(["100", "103", "101"], 1):
        bench.end(job, detail=speed)
    assert [record.submission_size for record in bench.state.results.items] == [2, 3, 3]
    assert finishes(bench) == [(1, 3, 0, 0)]


def test_a_trial_is_not_announced():
    bench = Bench(a="single")
    trial = bench.submit_trial(99)
    bench.end(trial)
    bench.end(trial + 1)
    assert bench.record(trial).submission_size is None and finishes(bench) == []


@pytest.mark.parametrize("from_snapshot", [False, True])
@pytest.mark.parametrize("own", [0, 1])
def test_a_resumed_sweep_waits_for_the_jobs_that_it_reuses_and_counts_them(own, from_snapshot):
    bench = Bench(a="pcie-4")
    bench.submit(repeat=2)
    bench.end(1)
    first = next(fact for fact in bench.journal if isinstance(fact, facts.Submitted))
    bench.core.submit(replace(first, id=3, count=own, key="again", reused=[(1, 2)], reused_outcomes={"succeeded": 1}))
    bench.flush()
    for job in [3] * own:
        bench.end(job)
    assert finishes(bench) == []
    take_over(bench, from_snapshot)
    bench.end(2, "user_error")
    assert finishes(bench) == [(1, 1, 1, 0), (3, 1 + own, 1, 0)]


def test_jobs_that_ended_under_an_earlier_release_are_counted_from_their_results(tmp_path):
    bench = Bench(a="pcie-4")
    bench.submit(repeat=3)
    bench.end(1, "user_error")
    stored = list(map(msgspec.json.encode, bench.state.results.drop_through(1)))
    bench.end(2)
    bench.journal = [
        replace(fact, outcomes=None) if isinstance(fact, facts.LiveSubmission) else fact
        for fact in snapshot(bench.state)
    ]
    bench.restart()
    with contextlib.closing(Index(tmp_path)) as index:
        index.add(subjects.RESULTS_STREAM, stored, 1)
        recovery._count_outcomes(bench.state, index)
    bench.end(3)
    assert finishes(bench) == [(1, 2, 1, 0)]
