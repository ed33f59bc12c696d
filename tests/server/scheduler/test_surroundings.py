"""What a job's shell and its node's set-up mean for where it runs."""

import pytest

from benchfleet import InputError
from benchfleet_proto.messages import Assign
from tests.support.bench import Bench


def shell(value):
    return {"visibility_env": {"CUDA_VISIBLE_DEVICES": value}}


def test_a_job_keeps_to_the_gpus_that_its_shell_sees():
    bench = Bench(a="pcie-4")
    bench.submit(origin=shell("3,1"), repeat=3)
    assert sorted(map(bench.where, bench.running)) == [("a", (1,)), ("a", (3,))]
    assert bench.where(bench.submit(origin=shell(""))) == ("a", ())
    each = bench.submit(origin=shell("2"), each="gpu")
    assert (bench.where(each), bench.state.next_id) == (("a", (2,)), each + 1)


@pytest.mark.parametrize("added", [{"is_remote": True}, {"allocation": "7"}])
def test_a_shells_gpu_numbers_limit_its_own_host_and_no_added_one(added):
    bench = Bench(own="pcie-4")
    bench.add_node("far", "pcie-4", **added)
    assert bench.where(bench.submit(origin=shell(""), on="own")) == ("own", ())
    bench.submit(origin=shell("3"), repeat=9)
    places = {("own", ()), ("own", (3,)), *(("far", (gpu,)) for gpu in range(4))}
    assert set(map(bench.where, bench.running)) == places
    with pytest.raises(InputError, match="names no GPU"):
        bench.submit(origin=shell("7"))
    with pytest.raises(InputError, match="only GPU 1"):
        bench.submit(origin=shell("1"), gpus=2, on="own")
    bench.submit(origin=shell("7"), on="far")


@pytest.mark.parametrize(
    ("value", "gpus", "message"),
    [("1", 2, "leaves it only GPU 1"), ("", 1, "leaves it no GPU"), ("7", None, "names no GPU")],
)
def test_a_job_that_its_shell_leaves_too_few_gpus_is_refused(value, gpus, message):
    with pytest.raises(InputError, match=message):
        Bench(a="pcie-4").submit(origin=shell(value), gpus=gpus)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 1),
        ({"repeat": 6}, 6),
        ({"repeat": 6, "max_parallel": 1}, 1),
        ({"repeat": 6, "exclusive": True}, 1),
        ({"each": "node"}, 1),
        ({"each": "gpu"}, 4),
        ({"repeat": 6, "origin": shell("2")}, 1),
        ({"repeat": 6, "artifacts": ["a"], "origin": {"folder": "/b"}}, 1),
    ],
)
def test_a_node_is_told_how_many_of_a_sweeps_jobs_may_share_it(options, expected):
    bench = Bench(a="pcie-4", b="pcie-4")
    bench.submit(**options)
    assert {order.side_by_side for _, order in bench.take_orders(Assign)} == {expected}


@pytest.mark.parametrize("options", [{}, {"matrix": {"m": [1]}, "same_node": ["m"]}])
def test_jobs_move_off_nodes_that_lack_their_path_and_none_is_quarantined(options):
    bench = Bench(**dict.fromkeys("abcdefz", "single"))
    bench.submit(repeat=6, max_attempts=1, max_parallel=1, **options)
    for _ in range(200):
        for job in bench.running:
            bench.end(job, None if bench.where(job)[0] == "z" else "host_setup")
        bench.wait(1)
    assert [job.state for job in bench.state.results.items] == ["succeeded"] * 6
    assert not any(node.holds["quarantined"] for node in bench.state.fleet.nodes.values())


def test_a_path_that_no_node_has_is_tried_once_on_each():
    bench = Bench(a="single", b="single")
    job = bench.submit()
    while bench.running:
        bench.end(job, "host_setup")
        bench.wait(2)
    assert (len(bench.record(job).attempts), bench.record(job).reason.code) == (2, "no_node_set_up")


def test_a_wrong_answer_is_never_retried():
    bench = Bench(a="pcie-4")
    bench.end(bench.submit(), "wrong_result")
    assert bench.record(1).reason.code == "permanent"
