"""`pause`, `unpause` and `change`."""

import pytest

from benchfleet.server.scheduler import changes
from benchfleet_proto.changes import Change
from tests.support.bench import Bench


def restart(bench, from_snapshot):
    assert not bench.running
    bench.restart(from_snapshot)
    for name in bench.beats:
        bench.beat(name)


def run_all(bench, **report):
    order = []
    while bench.running:
        order.append(bench.running[0])
        bench.end(order[-1], **report)
    return order


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_a_part_of_a_sweep_stays_paused_through_a_restart(from_snapshot):
    bench = Bench(a="single")
    bench.submit(repeat=6)
    bench.change(3, 4, paused=True)
    assert run_all(bench) == [1, 2, 5, 6]
    restart(bench, from_snapshot)
    assert bench.running == [] and (bench.record(3).state, bench.record(3).reason.code) == ("queued", "paused")
    bench.change(1, 6, paused=False)
    assert run_all(bench) == [3, 4]


def test_a_running_job_goes_on_and_its_retry_waits():
    bench = Bench(a="single")
    job = bench.submit()
    bench.change(job, job, paused=True)
    bench.end(job, "network")
    bench.wait(20)
    assert bench.record(job).reason.code == "paused" and not bench.state.results.items
    bench.change(job, job, paused=False)
    assert bench.running == [job]


def test_a_paused_job_gives_up_its_reservation_and_can_be_cancelled():
    bench = Bench(a="pcie-4")
    first, large, small = bench.submit(), bench.submit(gpus=4), bench.submit()
    bench.change(large, large, paused=True)
    assert bench.running == [first, small]
    bench.core.cancel([(large, large)], "ann")
    assert bench.record(large).state == "cancelled"


def test_queue_timeout_starts_again_with_unpause():
    bench = Bench(a="single")
    bench.submit(repeat=3, queue_timeout="10s")
    bench.wait(4)
    bench.change(2, 3, paused=True)
    bench.wait(4)
    bench.change(2, 2, paused=False)
    bench.wait(9.5)
    assert bench.record(2).state == "queued"
    bench.wait(1)
    assert [bench.record(job).reason.code for job in (2, 3)] == ["queue_timeout", "paused"]


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_repeats_that_precision_adds_later_are_paused_too(from_snapshot):
    bench = Bench(a="single")
    bench.submit(repeat={"min": 2, "max": 5, "precision": "1%"})
    bench.end(1, detail="1")
    bench.change(1, 5, paused=True)
    bench.end(2, detail="9")
    restart(bench, from_snapshot)
    assert bench.record(3).reason.code == "paused"
    bench.change(3, 3, paused=False)
    bench.end(3, detail="5")
    assert bench.record(4).reason.code == "paused"
    bench.change(1, 5, paused=False)
    assert run_all(bench, detail="20") == [4, 5]


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_a_begun_trial_runs_to_its_end_and_later_ones_inherit_the_pause(from_snapshot):
    bench = Bench(a="single")
    begun, waiting = bench.submit_trial(99), bench.submit_trial(99)
    bench.change(begun, waiting, paused=True)
    changes.change_sweep(bench.core.context, 99, Change(paused=True), "ann")
    assert run_all(bench) == [begun, begun + 1]
    restart(bench, from_snapshot)
    later = bench.submit_trial(99)
    assert {bench.record(job).reason.code for job in (waiting, waiting + 1, later, later + 1)} == {"paused"}
    bench.change(later, later, paused=False)
    assert run_all(bench) == [later, later + 1]


def test_a_paused_cell_is_not_chosen_for_a_gpu_that_it_has_not_run_on():
    bench = Bench(a="2")
    bench.submit(matrix={"n": [1, 2, 3]}, repeat=4)
    bench.change(5, 6, paused=True)
    assert not {5, 6} & set(run_all(bench))


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_a_new_priority_and_limit_outlive_a_restart(from_snapshot):
    bench = Bench(a="pcie-4")
    bench.core.drain("a", None, "testing")
    bench.submit(repeat=5)
    bench.change(4, 5, priority=2)
    bench.change(1, 1, max_parallel=1)
    restart(bench, from_snapshot)
    bench.core.resume("a", None)
    bench.flush()
    assert bench.running == [4] and run_all(bench) == [4, 5, 1, 2, 3]


def test_max_parallel_can_be_raised_and_lowered_without_ending_a_job():
    bench = Bench(a="pcie-8")
    bench.submit(repeat=20, max_parallel=1)
    bench.change(1, 20, max_parallel=3)
    assert bench.running == [1, 2, 3] and bench.orders[-1][1].side_by_side == 3
    bench.change(1, 20, max_parallel=2)
    bench.end(1)
    assert bench.running == [2, 3] and bench.record(4).reason.text.endswith("max_parallel of 2")
    bench.end(2)
    assert bench.running == [3, 4]


def test_held_retries_wait_for_a_sample_that_is_paused():
    bench = Bench(a="single")
    bench.submit(matrix={"n": list(range(12))})
    while not bench.state.submissions[1].lessons.held:
        bench.end(bench.running[0], "unknown: it does not fit")
    bench.change(1, 12, paused=True)
    run_all(bench, category="unknown: it does not fit")
    held, results = set(bench.state.submissions[1].lessons.held), len(bench.state.results.items)
    bench.wait(60)
    assert bench.state.submissions[1].lessons.held == held and len(bench.state.results.items) == results
