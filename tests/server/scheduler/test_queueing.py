import pytest

from benchfleet.server.scheduler import matching
from benchfleet_proto.messages import Condition
from benchfleet_proto.units import GIB
from tests.support.bench import Bench


def drain_in_order(bench):
    order = []
    while bench.running:
        order.append(bench.running[0])
        bench.end(order[-1])
    return order


def test_a_job_goes_to_the_node_with_the_best_links():
    bench = Bench(slow="pcie-8", fast="nvswitch-8")
    assert bench.where(bench.submit(gpus=2))[0] == "fast"


def test_among_equal_nodes_the_fuller_is_filled_first():
    bench = Bench(a="nvswitch-8", b="nvswitch-8")
    first, second = bench.submit(gpus=4), bench.submit(gpus=4)
    assert bench.where(first)[0] == bench.where(second)[0]
    assert bench.where(bench.submit(gpus=8))


def test_unset_gpus_means_one_only_where_the_fleet_has_any():
    bench = Bench(cpu="cpu")
    job = bench.submit()
    assert bench.where(job) == ("cpu", ())
    bench.end(job)
    bench.add_node("gpu", "single")
    assert bench.where(bench.submit()) == ("gpu", (0,))


def test_simulated_gpus_that_have_left_do_not_make_jobs_wait():
    bench = Bench(cpu="cpu", simulated="single")
    bench.silent.add("simulated")
    bench.wait(40)
    assert bench.where(bench.submit()) == ("cpu", ())


def test_a_host_with_a_failing_driver_runs_only_jobs_that_ask_for_no_gpu():
    bench = Bench()
    bench.add_node("a", "cpu", driver_problem="driver/library version mismatch")
    unset, none = bench.submit(), bench.submit(gpus=0)
    assert bench.running == [none]
    assert "version mismatch" in bench.record(unset).reason.text
    assert bench.node("a").state == "unhealthy"


def test_higher_priority_goes_first():
    bench = Bench(a="single")
    jobs = [bench.submit(priority=priority) for priority in (0, 0, 5, -1, 9)]
    assert drain_in_order(bench) == [jobs[position] for position in (0, 4, 2, 1, 3)]


def test_owners_take_turns():
    bench = Bench(a="single")
    bench.submit(owner="ann", repeat=5)
    bench.submit(owner="bob", repeat=2)
    assert drain_in_order(bench) == [1, 6, 2, 7, 3, 4, 5]


def test_repeats_are_interleaved_across_cells():
    bench = Bench(a="single")
    bench.submit(matrix={"x": [1, 2]}, repeat=2)
    order = [bench.record(job) for job in drain_in_order(bench)]
    assert [(record.params["x"], record.repeat) for record in order] == [(1, 1), (2, 1), (1, 2), (2, 2)]


def test_max_parallel_bounds_a_submission_and_no_other():
    bench = Bench(a="pcie-8")
    bench.submit(repeat=5, max_parallel=2)
    other = bench.submit()
    assert bench.running == [1, 2, other]
    assert bench.record(3).reason.code == "max_parallel"
    bench.end(1)
    assert bench.running == [2, 3, other]


def test_queue_timeout_fails_only_what_has_not_started():
    bench = Bench(a="single")
    bench.submit(repeat=2, queue_timeout="10s")
    bench.wait(9.5)
    assert bench.record(2).state == "queued"
    bench.wait(1)
    assert (bench.record(1).state, bench.record(2).state) == ("running", "failed")
    assert bench.record(2).reason.code == "queue_timeout"


def test_a_stream_of_small_jobs_does_not_starve_a_large_one():
    bench = Bench(a="pcie-4")
    bench.submit(owner="ann", repeat=100)
    large = bench.submit(owner="bob", gpus=4)
    assert "reserved them on a" in bench.record(large).reason.text
    for job in (1, 2, 3):
        bench.end(job)
    assert bench.record(5).reason.code == "reserved"
    bench.end(4)
    assert bench.running == [large]


def test_a_stream_of_large_jobs_does_not_starve_a_small_one_or_a_gang():
    bench = Bench(a="pcie-4", b="pcie-4")
    bench.submit(owner="ann", gpus=4, repeat=50)
    small, gang = bench.submit(owner="bob"), bench.submit(owner="cy", gpus=4, nodes=2)
    order = drain_gangs(bench)
    assert max(order.index(small), order.index(gang)) < 8


def drain_gangs(bench):
    order = []
    while bench.running:
        attempt = next(iter(bench.state.attempts.values()))
        order.append(attempt.job.id)
        for rank in range(len(attempt.record.nodes)):
            bench.end(attempt.job.id, rank=rank)
    return order


def test_only_a_job_that_cannot_delay_a_reservation_backfills():
    bench = Bench(a="pcie-4")
    holder = bench.submit(timeout="1h")
    bench.submit(gpus=4)
    bench.submit()
    bench.submit(timeout="2h")
    short = bench.submit(timeout="10m")
    assert bench.running == [holder, short]


def test_nothing_backfills_behind_a_job_with_no_timeout():
    bench = Bench(a="pcie-4")
    holder = bench.submit()
    bench.submit(gpus=4)
    bench.submit(timeout="1s")
    assert bench.running == [holder]


def test_a_reservation_leaves_the_other_gpus_in_use():
    bench = Bench(a="pcie-8")
    bench.submit(gpus=7)
    bench.submit(gpus=2)
    bench.submit(repeat=20)
    bench.end(1)
    assert len(bench.running) == 7 and 2 in bench.running


def test_a_job_that_usable_gpus_cannot_satisfy_reserves_nothing():
    bench = Bench(a="pcie-4")
    bench.core.drain("a", 3, "testing")
    large, small = bench.submit(gpus=4), bench.submit()
    assert bench.running == [small]
    assert bench.record(large).reason.text.endswith("a has drained GPUs")


def test_cancelling_the_holder_frees_its_reservation():
    bench = Bench(a="pcie-4")
    first, large, small = bench.submit(), bench.submit(gpus=4), bench.submit()
    bench.core.cancel([(large, large)], "ann")
    bench.flush()
    assert bench.running == [first, small]


def test_higher_priority_ignores_a_reservation():
    bench = Bench(a="pcie-4")
    first, _, urgent = bench.submit(), bench.submit(gpus=4), bench.submit(priority=1)
    assert bench.running == [first, urgent]


def test_an_exclusive_job_waits_for_an_empty_node_and_keeps_it():
    bench = Bench(a="pcie-4")
    first, alone, later = bench.submit(), bench.submit(exclusive=True), bench.submit()
    assert bench.running == [first]
    bench.end(first)
    assert bench.running == [alone]
    bench.end(alone)
    assert bench.running == [later]


def test_a_job_that_nothing_fits_names_the_nearest_miss_and_runs_once_a_node_joins():
    bench = Bench(tiny="single")
    bench.add_node("gpu-a", "2", memory=80 * GIB)
    job = bench.submit(gpus=4, vram="80GiB")
    assert bench.warnings == ["wants 4 GPUs of 80 GiB; the most is 2, on gpu-a"]
    bench.add_node("gpu-b", "4", memory=80 * GIB)
    assert bench.where(job)[0] == "gpu-b"


def test_on_labels_and_disk_narrow_the_nodes():
    bench = Bench(a1="pcie-4", a2="pcie-4")
    bench.add_node("b1", "pcie-4", labels={"rack": "x"})
    for name, free in (("a1", GIB), ("a2", 9 * GIB), ("b1", GIB)):
        bench.beat(name, disk_free=free)
    assert bench.where(bench.submit(on=["b*"]))[0] == "b1"
    assert bench.where(bench.submit(labels={"rack": "x"}))[0] == "b1"
    assert bench.where(bench.submit(disk="5GiB"))[0] == "a2"
    waiting = bench.submit(disk="20GiB")
    assert bench.warnings == ["wants 20 GiB of disk; the most free is 9 GiB, on a2"]
    bench.beat("a1", disk_free=30 * GIB)
    assert bench.where(waiting)[0] == "a1"


def test_a_foreign_gpu_is_not_given_out_until_it_is_left():
    bench = Bench(a="single")
    bench.beat("a", condition=Condition(foreign=(0,)))
    job = bench.submit()
    assert (bench.running, bench.node("a").gpus[0].state) == ([], "foreign")
    bench.beat("a", condition=Condition())
    assert bench.running == [job]


def test_only_on_drained_reaches_a_node_that_started_drained():
    bench = Bench()
    bench.add_node("new", "pcie-4", start_drained=True)
    ordinary, acceptance = bench.submit(), bench.submit(on_drained=True)
    assert bench.running == [acceptance]
    bench.core.resume("new", None)
    bench.flush()
    assert bench.running == [ordinary, acceptance]


def test_cells_that_share_a_key_stay_on_one_node_that_fits_them_all():
    bench = Bench(small="2", a="pcie-4", b="pcie-4")
    bench.submit(matrix={"model": ["x", "y"], "tp": [1, 4]}, gpus="${tp}", same_node=["model"], repeat=2)
    records = [bench.record(job) for job in drain_in_order(bench)]
    used = {(record.params["model"], record.attempts[0].nodes[0].node) for record in records}
    assert len(records) == 8 and len(used) == 2 and "small" not in dict(used).values()


def test_cooldown_rests_the_gpus_between_jobs():
    bench = Bench(a="single")
    bench.submit(repeat=2, cooldown="5s")
    bench.end(1)
    bench.wait(4.5)
    assert bench.running == []
    bench.wait(1)
    assert bench.running == [2]


@pytest.mark.parametrize("from_snapshot", [False, True])
@pytest.mark.parametrize(("clock_step", "left"), [(0, 6), (3600, 0), (-3600, 10)])
def test_a_takeover_keeps_what_is_left_of_a_cooldown(from_snapshot, clock_step, left):
    bench = Bench(a="single")
    bench.now = 10_000.0
    bench.wait(0.5)
    bench.end(bench.submit(cooldown="10s"))
    job = bench.submit()
    bench.wait(4)
    bench.now += clock_step
    bench.restart(from_snapshot)
    bench.beat("a")
    bench.wait(max(left - 0.5, 0))
    assert bench.running == ([] if left else [job])
    bench.wait(1)
    assert bench.running == [job] and not bench.state.cooldowns


@pytest.mark.parametrize("nodes", [1, 2])
def test_backfill_stops_when_the_job_that_it_hid_behind_ends_early(nodes):
    bench = Bench(**dict.fromkeys("ab"[:nodes], "pcie-4"))
    holder = bench.submit(timeout="24h")
    large = bench.submit(gpus=4, nodes=nodes)
    bench.submit(timeout="1m", repeat=50)
    backfilled = [job for job in bench.running if job != holder]
    assert len(backfilled) == 4 * nodes - 1
    for job in (holder, *backfilled):
        bench.end(job)
    assert bench.running == [large]


def test_a_reservation_is_given_up_when_the_disk_no_longer_suffices():
    bench = Bench(a="pcie-4")
    bench.beat("a", disk_free=9 * GIB)
    filler = bench.submit()
    bench.submit(gpus=4, disk="5GiB")
    small = bench.submit()
    bench.beat("a", disk_free=GIB)
    assert bench.running == [filler, small]


def test_a_reservation_is_given_up_when_its_submission_reaches_max_parallel():
    bench = Bench(a="pcie-4", b="single")
    bench.core.drain("b", None, "testing")
    bench.submit(gpus=2)
    bench.submit(gpus=0, on=["a"])
    sweep = bench.submit(matrix={"tp": [4, 1]}, gpus="${tp}", max_parallel=1)
    other = bench.submit(owner="bob", gpus=2)
    bench.core.resume("b", None)
    bench.flush()
    assert bench.where(sweep + 1) and bench.where(other)


def test_a_bug_in_placing_one_job_costs_no_other(monkeypatch):
    bench, eligible = Bench(a="pcie-4"), matching.eligible_gpus
    first, doomed, waiting = bench.submit(gpus=4), bench.submit(gpus=3, repeat=2), bench.submit(gpus=2)

    def with_a_bug(need, node):
        assert need.gpus.count != 3
        return eligible(need, node)

    monkeypatch.setattr(matching, "eligible_gpus", with_a_bug)
    bench.end(first)
    assert [bench.record(job).reason.code for job in (doomed, doomed + 1)] == ["bug", "bug"]
    assert bench.running == [waiting]
