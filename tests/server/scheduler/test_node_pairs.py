from collections import Counter
from random import Random

import pytest

from benchfleet import InputError
from benchfleet.server.scheduler.pairing import rounds_of_pairs
from tests.support.bench import Bench


def tree(nodes, per_leaf, leaves_per_spine=4):
    leaves = {f"n{at:04}": at // per_leaf for at in range(nodes)}
    return {name: (f"spine{leaf // leaves_per_spine}", f"leaf{leaf}") for name, leaf in leaves.items()}


def partners_in(places):
    partners = {name: [] for name in places}
    for pairs in rounds_of_pairs(places):
        assert max(Counter(node for pair in pairs for node in pair).values()) == 1
        for one, other in pairs:
            partners[one].append(other)
            partners[other].append(one)
    return partners


def nodes_of(bench, job):
    return tuple(bench.record(job).params["node"].split(","))


def run_all(bench):
    """End the running jobs wave by wave, and return where each wave ran."""
    waves = []
    while running := bench.running:
        waves.append([[share.node for share in bench.state.jobs[job].attempt.record.nodes] for job in running])
        for job in running:
            bench.end(job, rank=0)
            bench.end(job, rank=1)
    return waves


@pytest.mark.parametrize("nodes", [*range(2, 26), 101, 1000])
def test_every_node_gets_two_to_four_different_partners(nodes):
    chance = Random(nodes)
    ragged = {f"n{at}": tuple(chance.choices("abc", k=chance.randint(0, 3))) for at in range(nodes)}
    for places in (tree(nodes, nodes), tree(nodes, 1), tree(nodes, 2), tree(nodes, 3), tree(nodes, 16), ragged):
        for name, partners in partners_in(places).items():
            assert min(nodes - 1, 2) <= len(set(partners) - {name}) == len(partners) <= 4
        assert min(nodes * (nodes - 1) // 2, 2 * nodes - 1) <= sum(map(len, rounds_of_pairs(places))) <= 2 * nodes
        assert len(rounds_of_pairs(places)) <= 7


def test_partners_are_under_the_same_switch_under_the_next_and_far_away():
    places = tree(1000, 10)
    kinds = Counter(
        tuple(sorted(sum(a == b for a, b in zip(places[name], places[other], strict=True)) for other in partners))
        for name, partners in partners_in(places).items()
    )
    assert kinds[0, 1, 2, 2] >= 900 and all(kind[2:] == (2, 2) for kind in kinds)


@pytest.mark.parametrize(("nodes", "jobs"), [(2, 1), (3, 3), (4, 6), (7, 14), (8, 15)])
def test_pairs_run_side_by_side_and_never_share_a_node(nodes, jobs):
    bench = Bench(**{f"n{at}": "pcie-4" for at in range(nodes)})
    bench.submit(each="node_pair")
    wanted = {job: nodes_of(bench, job) for job in bench.state.jobs}
    bench.restart(from_snapshot=nodes % 2)
    for name in bench.beats:
        bench.beat(name)
    waves = run_all(bench)
    assert len(wanted) == jobs and not bench.state.jobs
    assert sorted(tuple(sorted(pair)) for wave in waves for pair in wave) == sorted(wanted.values())
    assert all(len({node for pair in wave for node in pair}) == 2 * len(wave) for wave in waves)
    assert len(waves[0]) == nodes // 2


def test_one_node_is_refused():
    with pytest.raises(InputError, match="needs two nodes"):
        Bench(a="single").submit(each="node_pair")


def test_nodes_are_paired_within_their_vendor():
    bench = Bench(a="single", b="xgmi-8", c="single", d="xgmi-8", e="cpu")
    bench.submit(each="node_pair")
    assert sorted(nodes_of(bench, job) for job in bench.state.jobs) == [("a", "c"), ("b", "d")]


def test_a_named_node_that_cannot_run_fails_alone():
    bench = Bench(a="8", b="8", short="7", red="xgmi-8")
    first = bench.submit(each="node_pair", gpus=8, on=["a", "b", "short", "red", "absent"])
    records = {record.params["node"]: record for record in map(bench.record, range(first, first + 4))}
    assert records.pop("a,b").state == "running"
    assert {name: record.reason.text for name, record in records.items()} == {
        "short": "wants 8 GPUs; the most is 7, on short",
        "red": "red has no partner: no other node that fits has GPUs of its vendor",
        "absent": "wants to run on absent; no such node has joined",
    }


def test_a_pair_waits_for_its_busy_node_and_is_retried_on_both():
    bench = Bench(a="single", b="single", c="single")
    blocker = bench.submit(on=["b"])
    pair = bench.submit(each="node_pair", on=["a", "b"])
    assert "on a and b" in bench.record(pair).reason.text
    bench.end(blocker)
    bench.end(pair, "network", rank=1)
    bench.end(pair, "crash", stop="peer_failed")
    bench.wait(2)
    assert [{share.node for share in one.nodes} for one in bench.record(pair).attempts] == [{"a", "b"}] * 2


def test_expect_counts_nodes_and_another_gang_size_is_refused():
    bench = Bench(a="single", b="single", c="single", d="single")
    with pytest.raises(InputError, match="expect = 5, but 4 nodes match"):
        bench.submit(each="node_pair", expect=5)
    with pytest.raises(InputError, match="gives every job 2"):
        bench.submit(each="node_pair", nodes=3)
