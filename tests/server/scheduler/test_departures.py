import pytest

from benchfleet.server.scheduler.facts import GpusExpected
from benchfleet.server.scheduler.retries import MAX_FREE_MOVES
from benchfleet_proto.errors import InputError
from benchfleet_proto.messages import Assign, Condition, Held, Refuse
from benchfleet_proto.topology import Gpu, Topology
from tests.support.bench import CLUSTER, NODE_TIMEOUT, Bench

IDLE, ENDING = Condition(leaving="it was idle"), Condition(leaving="its allocation ended")


def remove(bench, name):
    forgotten = bench.core.forget(name, "ann")
    bench.flush()
    return forgotten


def names(bench):
    return sorted(bench.state.fleet.nodes)


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_a_removed_node_stays_gone_until_a_new_agent_is_started(from_snapshot):
    bench = Bench(a="single", b="single")
    assert remove(bench, "a").was_heard
    assert bench.take_orders(Refuse) == [("a", Refuse("a was removed by ann"))]
    bench.restart(from_snapshot)
    bench.beat("a")
    assert names(bench) == ["b"] and bench.take_orders(Refuse)
    assert not remove(bench, "a").was_heard
    bench.beat("a", session="started again")
    assert names(bench) == ["a", "b"]


def test_an_agent_that_was_away_at_its_removal_is_turned_away_when_it_returns():
    bench = Bench(a="single", b="single")
    bench.silent.add("a")
    bench.wait(NODE_TIMEOUT + 1)
    assert not remove(bench, "a").was_heard
    bench.beat("a", has_joined=True)
    assert names(bench) == ["b"] and bench.take_orders(Refuse)


def test_an_unknown_node_cannot_be_removed():
    with pytest.raises(InputError, match="there is no node 'gpu2'; did you mean"):
        remove(Bench(gpu1="single"), "gpu2")


def test_jobs_that_need_a_removed_node_end_and_the_others_move():
    bench = Bench(a="single", b="single")
    first = bench.submit(each="node", repeat=2)
    named, free = bench.submit(on="a"), bench.submit()
    remove(bench, "a")
    ended = {record.id: (record.state, record.reason.code) for record in bench.state.results.items}
    assert ended == dict.fromkeys([first, first + 2, named], ("cancelled", "node_gone"))
    assert bench.record(free).state == "queued"
    assert bench.submit(each="node") + 1 == bench.state.next_id


def test_a_reservation_and_a_same_node_group_move_off_a_removed_node():
    bench = Bench(a="pcie-4")
    grouped = bench.submit(matrix={"n": [1]}, same_node=["n"], repeat=2, gpus=3)
    assert bench.state.fleet.nodes["a"].reservation
    bench.add_node("b", "pcie-4")
    assert remove(bench, "a").moved == [grouped]
    bench.wait(1)
    assert [bench.where(job)[0] for job in bench.running] == ["b"]


def test_a_cooldown_that_ends_after_a_removal_does_not_touch_a_new_node_of_that_name():
    bench = Bench(a="single")
    bench.end(bench.submit(cooldown=5))
    remove(bench, "a")
    bench.beat("a", session="started again")
    bench.wait(6)
    assert bench.state.fleet.spare_gpus == 1 and bench.where(bench.submit())


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_a_gang_that_loses_a_node_for_good_moves_across_a_takeover(from_snapshot):
    bench = Bench(a="single", b="single", c="single")
    job = bench.submit(nodes=2, max_attempts=1)
    remove(bench, bench.where(job)[0])
    bench.restart(from_snapshot)
    for name in names(bench):
        bench.beat(name)
    bench.end(job, "crash", rank=1, stop="peer_failed")
    bench.wait(1)
    assert [attempt.decision and attempt.decision.code for attempt in bench.record(job).attempts] == ["node_left", None]


def test_an_idle_agent_may_leave_only_once_no_job_is_on_its_way():
    bench = Bench(a="single")
    job = bench.submit()
    ((_, order),) = bench.take_orders(Assign)
    bench.beat("a", condition=IDLE)
    assert names(bench) == ["a"] and not bench.take_orders(Refuse)
    bench.beat("a", condition=Condition(), attempts=[Held(token=order.token, job=job, attempt=1, cluster=CLUSTER)])
    bench.end(job)
    bench.beat("a", condition=IDLE, attempts=[])
    assert names(bench) == [] and bench.take_orders(Refuse) == [("a", Refuse("a left: it was idle"))]
    assert len(bench.record(job).attempts) == 1
    assert "node.lost" not in [event.event for event in bench.events]


def test_a_job_is_cut_off_more_often_than_it_has_free_moves_and_keeps_them():
    bench = Bench()
    job = bench.submit(max_attempts=1)
    for number in range(MAX_FREE_MOVES + 2):
        bench.add_node(f"n{number}", "single")
        bench.beat(f"n{number}", condition=ENDING, is_last=True)
    bench.add_node("last", "single")
    bench.end(job, "driver")
    decisions = [attempt.decision.code for attempt in bench.record(job).attempts]
    assert decisions == ["node_left"] * (MAX_FREE_MOVES + 2) + ["free_move"]


def test_a_temporary_node_that_falls_silent_is_gone_but_may_return():
    bench = Bench()
    bench.add_node("a", "single", is_temporary=True)
    job = bench.submit()
    bench.silent.add("a")
    bench.wait(NODE_TIMEOUT + 1)
    assert names(bench) == [] and bench.record(job).attempts[0].decision.code == "node_left"
    bench.beat("a", has_joined=True)
    assert bench.where(job)[0] == "a"


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_jobs_do_not_fall_back_to_a_cpu_when_the_last_gpu_node_leaves(from_snapshot):
    bench = Bench(laptop="cpu")
    bench.add_node("gpu", "single", topology=Topology(gpus=(Gpu(index=0),), links=(("X",),)))
    job = bench.submit()
    bench.beat("gpu", condition=ENDING, is_last=True)
    bench.restart(from_snapshot)
    bench.beat("laptop")
    bench.wait(1)
    assert bench.where(job) is None
    bench.core.cancel([(job, job)], "ann")
    assert bench.where(bench.submit()) == ("laptop", ())


def test_a_node_takes_no_job_whose_timeout_outlasts_it():
    bench = Bench(a="pcie-4")
    bench.beat("a", seconds_left=600)
    long, short, unlimited = bench.submit(timeout="1h"), bench.submit(timeout="9m"), bench.submit()
    assert bench.running == [short, unlimited]
    assert bench.record(long).reason.text == (
        "wants 1h for its timeout, and no node that fits stays that long; a leaves in 10m"
    )
    bench.wait(60)
    assert bench.where(bench.submit(timeout="9m")) is None
    bench.beat("a", seconds_left=7200)
    assert bench.where(long)


def test_why_names_the_free_node_that_leaves_too_soon():
    bench = Bench(a="single", b="single")
    bench.beat("a", seconds_left=60)
    bench.submit(timeout="1h")
    assert "its timeout of 1h outlasts a" in bench.record(bench.submit(timeout="1h")).reason.text


def test_a_reservation_is_given_up_once_its_job_no_longer_fits_in_time():
    bench = Bench(a="pcie-4")
    bench.beat("a", seconds_left=100)
    bench.submit()
    bench.submit(gpus=4, timeout=60)
    small = bench.submit()
    assert bench.where(small) is None
    bench.wait(50)
    bench.beat("a", seconds_left=50)
    assert bench.where(small)


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_jobs_wait_for_the_gpus_that_slurm_is_to_give(from_snapshot):
    bench = Bench(login="cpu")
    bench.core.context.decide(GpusExpected(True))
    job = bench.submit()
    bench.restart(from_snapshot)
    bench.beat("login")
    assert "the nodes with GPUs have left or have yet to start" in bench.record(job).reason.text
    bench.core.context.decide(GpusExpected(False))
    bench.flush()
    assert bench.where(job) == ("login", ())
