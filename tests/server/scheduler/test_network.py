"""Gangs follow the network: which nodes they take, in which order, and what `near` waits for."""

from itertools import combinations
from random import Random

import pytest
from msgspec.structs import replace

from benchfleet.server.scheduler.setup_planner import SPREAD_AFTER_SECONDS
from benchfleet_proto.messages import Assign
from tests.server.scheduler.test_setups import building, end_setup
from tests.support.bench import Bench


def fleet(shape="single", **places):
    """Each keyword is a run of one-letter node names, with their place and, after a space, their NVLink domain."""
    bench = Bench()
    for names, location in places.items():
        place, _, domain = location.partition(" ")
        for name in names:
            bench.add_node(name, shape, network=place or None, nvlink_domain=domain or None)
    return bench


def ranks(bench, job):
    attempt = bench.state.jobs[job].attempt
    return "".join(share.node for share in attempt.record.nodes) if attempt else None


def occupy(bench, names, **options):
    return {name: bench.submit(on=[name], **options) for name in names}


def finish(bench, job):
    for rank in range(len(bench.state.jobs[job].attempt.record.nodes)):
        bench.end(job, rank=rank)


@pytest.mark.parametrize(
    ("places", "size", "expected"),
    [
        pytest.param({"ace": "s/l1", "bdf": "s/l2"}, 3, "ace", id="one switch"),
        pytest.param({"abcd": "s/l1", "efg": "s/l2", "hi": "s/l3"}, 3, "efg", id="best fit"),
        pytest.param({"ab": "s1/l1", "cd": "s1/l2", "ef": "s2/l3"}, 2, "ef", id="whole spines stay free"),
        pytest.param({"abc": "s1/l1", "de": "s2/l2", "fg": "s2/l3"}, 4, "defg", id="one spine before few leaves"),
        pytest.param({"abcd": "s/l1", "efg": "s/l2", "hi": "s/l3", "j": "s/l4"}, 6, "abcdhi", id="fewest switches"),
        pytest.param({"a": "s1/leaf", "b": "s2/leaf", "c": "s2/other"}, 2, "bc", id="one name under two spines"),
        pytest.param({"a": "s/l1", "b": "s/l10", "cd": "t/l1"}, 2, "cd", id="a name that begins another"),
        pytest.param({"ab": "", "cde": "s/l1"}, 2, "cd", id="no place is not one switch"),
        pytest.param({"ab": "", "c": "s/l1", "d": "s/l2"}, 3, "cab", id="nodes with no place are used"),
        pytest.param({"ab": "dc", "c": "dc/s/l1", "d": "dc/s/l2"}, 2, "cd", id="a vague place is wide"),
        pytest.param({"ab": "dc/l9", "c": "dc/s/l1", "d": "dc/s/l2"}, 2, "ab", id="a shallow leaf is narrow"),
        pytest.param({"ab": "s/l1", "c": "s/l2 rack", "d": "s/l3 rack"}, 2, "cd", id="a domain spans leaves"),
        pytest.param({"ac": "s/l1 one", "bd": "s/l1 two"}, 2, "ac", id="two domains under one leaf"),
        pytest.param({"ad": " one", "be": " two", "c": " three"}, 4, "adbe", id="fewest domains"),
        pytest.param({"a": "l1 x", "b": "l2 y", "c": "l3 x", "d": "l4 y"}, 4, "acbd", id="ranks keep to a domain"),
        pytest.param({"ad": "l10", "be": "l9", "cf": "l2"}, 6, "cfbead", id="ranks by place"),
    ],
)
def test_a_gang_takes_the_narrowest_level_and_then_the_best_fit(places, size, expected):
    bench = fleet(**places)
    assert ranks(bench, bench.submit(nodes=size)) == expected


def test_a_switch_that_is_in_use_is_filled_before_a_whole_one_is_broken():
    bench = fleet(ab="l1", cde="l2")
    occupy(bench, "c")
    assert ranks(bench, bench.submit(nodes=2)) == "de"


def test_jobs_of_one_node_leave_whole_switches_free():
    bench = fleet(ace="l1", bdf="l2", g="")
    assert [ranks(bench, bench.submit()) for _ in range(4)] == ["g", "a", "c", "e"]
    assert ranks(bench, bench.submit(nodes=3, near=True)) == "bdf"


def test_a_gang_that_shares_nodes_goes_where_they_are_in_use_already():
    bench = fleet("pcie-4", ab="l1", cde="l2")
    occupy(bench, "cde")
    assert ranks(bench, bench.submit(nodes=2)) == "cd"


def test_one_model_comes_before_the_network_unless_the_gang_must_be_near():
    bench = fleet(a="l1", b="l2")
    topology = bench.beats["a"].inventory.topology
    bench.add_node(
        "c", "single", network="l1", topology=replace(topology, gpus=(replace(topology.gpus[0], model="B"),))
    )
    first = bench.submit(nodes=2)
    assert ranks(bench, first) == "ab"
    finish(bench, first)
    assert ranks(bench, bench.submit(nodes=2, near=True)) == "ac"


def test_a_domain_is_nothing_to_a_gang_without_gpus():
    bench = fleet(a="l1 rack", b="l2 rack", cde="l3")
    assert ranks(bench, bench.submit(nodes=2, gpus=0)) == "cd"


def test_the_record_and_the_ranks_are_told_where_the_gang_is():
    bench = fleet(b="dc/l1", a="dc/l2 rack")
    attempt = bench.record(bench.submit(nodes=2)).attempts[0]
    assert [(one.network, one.nvlink_domain) for one in attempt.nodes] == [("dc/l1", None), ("dc/l2", "rack")]
    assert attempt.placement.text.startswith("its 2 nodes are under 2 switches of dc (1 at l1, 1 at l2), as close as")
    assert [order.gang.nodes for _, order in bench.take_orders(Assign)] == [["b", "a"]] * 2


def test_a_retry_leaves_the_node_that_failed_though_it_fits_best():
    bench = fleet(ab="l1", cde="l2")
    gang = bench.submit(nodes=2, near=True)
    bench.end(gang, "crash")
    bench.end(gang, "crash", rank=1, stop="peer_failed")
    bench.wait(5)
    assert ranks(bench, gang) == "cd"


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_near_waits_and_reserves_under_the_switch_that_comes_free_first(from_snapshot):
    bench = fleet(ab="s/l1", cd="s/l2")
    late, soon = bench.submit(on=["a"], timeout=900), bench.submit(on=["c"], timeout=100)
    gang = bench.submit(nodes=2, near=True)
    assert bench.record(gang).reason.text == (
        "it waits for 1 GPU on each of 2 nodes, under one switch or in one NVLink domain (`near`); "
        "it has reserved them on c, d, under s/l2"
    )
    assert [ranks(bench, bench.submit(timeout=seconds)) for seconds in (500, 500, 10)] == ["b", None, "d"]
    bench.end(soon)
    bench.end(gang + 3)
    assert ranks(bench, gang) == "cd" and ranks(bench, late) == "a"
    bench.restart(from_snapshot)
    assert bench.node("c").network == bench.record(gang).attempts[0].nodes[0].network == "s/l2"


def test_near_is_not_starved_by_a_stream_of_small_jobs():
    bench = fleet(abc="l1", xyz="l2")
    bench.submit(repeat=6)
    gang = bench.submit(nodes=3, near=True, owner="cy")
    bench.submit(repeat=100, owner="bob")
    for _ in range(7):
        if not ranks(bench, gang):
            bench.end(bench.running[0])
    assert ranks(bench, gang)


def test_near_moves_its_reservation_when_a_node_is_drained():
    bench = fleet(ab="l1", cd="l2")
    jobs = occupy(bench, "acd")
    gang = bench.submit(nodes=2, near=True)
    bench.core.drain("b", None, "repair")
    bench.flush()
    assert sorted(bench.state.queue.line_of[gang].reserved) == ["c", "d"]
    bench.core.drain("c", None, "repair")
    bench.end(jobs["d"])
    assert bench.record(gang).reason.code == "unavailable"


@pytest.mark.parametrize(
    ("places", "miss"),
    [
        ({"abc": ""}, "no node that fits has a place in the network: start the agents with --network"),
        ({"ab": "s/l1", "cd": "s/l2"}, "the most is 2, under s/l1"),
        ({"ab": "s/l1", "c": ""}, "the most is 2, under s/l1 (1 node had no --network)"),
        ({"a": "l1 rack", "b": "l2 rack", "c": "l3"}, "the most is 2, in the NVLink domain rack"),
    ],
)
def test_near_says_when_no_switch_could_ever_hold_it_and_reserves_nothing(places, miss):
    bench = fleet(**places)
    gang = bench.submit(nodes=3, near=True)
    reason = bench.record(gang).reason
    assert reason.code == "unsatisfiable" and reason.text.endswith(f"(`near`); {miss}")
    assert bench.warnings == [reason.text]
    assert ranks(bench, bench.submit(nodes=3))


def test_near_starts_once_a_node_has_moved_under_the_switch():
    bench = fleet(a="l1", b="l2")
    gang = bench.submit(nodes=2, near=True)
    bench.beat("b", inventory=replace(bench.beats["b"].inventory, network="l1"), inventory_digest="moved")
    assert ranks(bench, gang) == "ab"


def test_near_means_nothing_for_one_node():
    bench = fleet(a="")
    assert ranks(bench, bench.submit(near=True)) == "a"


@pytest.mark.parametrize("near", [False, True])
def test_a_gang_builds_its_workspace_under_one_switch(near):
    bench = fleet(ac="l1", bd="l2", e="l3")
    gang = bench.submit(nodes=2, near=near, setup="make", repeat=2)
    assert sorted(building(bench)) == ["a", "c"]
    bench.wait(SPREAD_AFTER_SECONDS)
    assert sorted(building(bench)) == ["a", "b", "c", "d"]
    for name in "acbd":
        end_setup(bench, name)
    assert [ranks(bench, job) for job in (gang, gang + 1)] == ["ac", "bd"]


def test_near_builds_more_when_the_nodes_that_have_its_workspace_are_apart():
    bench = fleet(ac="l1", b="l2")
    gang = bench.submit(nodes=2, on=["a", "b"], setup="make")
    for name in "ab":
        end_setup(bench, name)
    finish(bench, gang)
    gang = bench.submit(nodes=2, near=True, setup="make")
    end_setup(bench, "c")
    assert ranks(bench, gang) == "ac"


def scattered_once():
    """`a` and `b` have the workspace and are apart. `c` lies beside `a`."""
    bench = fleet(ac="l1", b="l2")
    gang = bench.submit(nodes=2, on=["a", "b"], setup="make")
    for name in "ab":
        end_setup(bench, name)
    finish(bench, gang)
    return bench


def test_a_gang_builds_on_a_closer_node_that_is_free_rather_than_stay_scattered():
    bench = scattered_once()
    gang = bench.submit(nodes=2, setup="make")
    assert bench.record(gang).reason.text == "it waits for its set-up on c"
    end_setup(bench, "c")
    assert ranks(bench, gang) == "ac"


def test_a_gang_starts_where_its_workspace_is_if_the_closer_node_is_busy_or_cannot_build():
    bench = scattered_once()
    busy = occupy(bench, "c")["c"]
    gang = bench.submit(nodes=2, setup="make")
    assert ranks(bench, gang) == "ab" and not building(bench)
    finish(bench, gang)
    bench.end(busy)
    gang = bench.submit(nodes=2, setup="make")
    end_setup(bench, "c", "disk_full")
    assert ranks(bench, gang) == "ab"


def test_a_gang_that_must_wait_reserves_close_nodes_unless_others_are_free_sooner():
    def reserved(size, places, busy, **timeouts):
        bench = fleet(**places)
        for name in busy:
            occupy(bench, name, timeout=timeouts.get(name))
        return "".join(sorted(bench.state.queue.line_of[bench.submit(nodes=size)].reserved))

    assert reserved(3, {"ace": "l1", "bdf": "l2"}, "abcdef") == "ace"
    assert reserved(3, {"ace": "l1", "bdf": "l2"}, "abcde") == "bdf"
    assert reserved(4, {"ae": "s/l1", "bf": "t/l2", "cg": "s/l3", "d": "t/l4"}, "abcdefg") == "aceg"
    assert reserved(2, {"ac": "l1", "bd": "l2"}, "abcd", a=60, b=60) == "ab"


@pytest.mark.parametrize("seed", range(40))
def test_no_set_of_free_nodes_has_a_narrower_level_in_common(seed):
    chance = Random(seed)
    places = {name: [chance.choice("xy"), chance.choice("xy"), chance.choice("xyz")] for name in "abcdefghijk"}
    bench = fleet(**{name: "/".join(place) for name, place in places.items()})
    free = sorted(places.keys() - occupy(bench, chance.sample(sorted(places), 3)).keys())
    size = chance.randint(2, 6)

    def shared(names):
        return max(depth for depth in range(4) if len({tuple(places[name][:depth]) for name in names}) == 1)

    taken = ranks(bench, bench.submit(nodes=size))
    assert len(set(taken)) == size and shared(taken) == max(map(shared, combinations(free, size)))
    assert [places[name] for name in taken] == sorted(places[name] for name in taken)
