import json

import msgspec
import pytest

from benchfleet.analysis import find_stragglers, group_cells
from benchfleet.analysis.results_view import straggler_lines
from benchfleet.analysis.rows import records_of, rows_of
from benchfleet.server.scheduler.pairing import rounds_of_pairs
from benchfleet_proto.record import NodeShare
from benchmarks.blame import rates
from tests.support.records import attempt, job, rate


def cells_of(count, per_leaf, value, make=rate, domains=False):
    """Nodes n0, n1, … under leaf0, leaf1, …. `value(nodes, leaves)` gives a pair's result, or None if it fails."""
    places = {f"n{at}": ("spine", f"leaf{at // per_leaf}") if per_leaf else () for at in range(count)}
    records = []
    for pair in (pair for pairs in rounds_of_pairs(places) for pair in pairs):
        shares = [
            NodeShare(node=name, network="spine", nvlink_domain=places[name][1])
            if domains
            else NodeShare(node=name, network="/".join(places[name]) or None)
            for name in pair
        ]
        result = value(set(pair), {leaf for name in pair for leaf in places[name][1:]})
        ran = msgspec.structs.replace(attempt(cause="network" if result is None else None), nodes=shares)
        records.append(job(*[] if result is None else [make(result)], on=ran, params={"node": ",".join(pair)}))
    return group_cells(records)


def blamed(*fleet, **options):
    return sorted(straggler.place for straggler in find_stragglers(cells_of(*fleet, **options)))


FLEETS = [(3, 0), (3, 1), (4, 0), (4, 2), (5, 0), (6, 2), (6, 3), (7, 0), (8, 4), (9, 3), (33, 4)]


@pytest.mark.parametrize(("count", "per_leaf"), FLEETS)
@pytest.mark.parametrize("slow", [60, 0, None])
def test_a_slow_or_failing_node_is_blamed_and_none_of_its_partners(count, per_leaf, slow):
    for name in (f"n{at}" for at in range(min(count, 9))):
        assert blamed(count, per_leaf, lambda nodes, _, name=name: slow if name in nodes else 100) == [name]


@pytest.mark.parametrize(("count", "per_leaf"), [(5, 0), (6, 0), (8, 0), (8, 4), (12, 3)])
def test_any_two_slow_nodes_are_told_from_the_partners_that_they_share(count, per_leaf):
    for slow in ({"n0", f"n{other}"} for other in range(1, count)):
        assert blamed(count, per_leaf, lambda nodes, _, slow=slow: 60 if slow & nodes else 100) == sorted(slow)


@pytest.mark.parametrize(("count", "per_leaf"), [(4, 2), (6, 2), (6, 3), (8, 4), (8, 5), (9, 3), (40, 8)])
@pytest.mark.parametrize("slow", [60, None])
def test_a_slow_or_failing_switch_is_blamed_and_none_of_its_nodes(count, per_leaf, slow):
    assert blamed(count, per_leaf, lambda _, leaves: slow if "leaf0" in leaves else 100) == ["spine/leaf0"]


@pytest.mark.parametrize(("count", "per_leaf"), [(6, 2), (9, 3), (12, 4), (40, 8)])
def test_a_slow_uplink_is_its_switchs_fault(count, per_leaf):
    assert blamed(count, per_leaf, lambda _, leaves: 60 if {"leaf1"} < leaves else 100) == ["spine/leaf1"]


def test_a_slow_node_and_a_slow_switch_are_both_found():
    found = blamed(24, 4, lambda nodes, leaves: 50 if "n0" in nodes else 70 if "leaf3" in leaves else 100)
    assert found == ["n0", "spine/leaf3"]


def test_oversubscription_is_noted_and_blames_nothing():
    (line,) = straggler_lines(cells_of(8, 4, lambda _, leaves: 50 if len(leaves) > 1 else 100))
    assert line.startswith("pairs across spine are 50% worse in tg than nearer pairs (50 against 100 t/s)")
    assert straggler_lines(cells_of(8, 4, lambda _, leaves: 50 if len(leaves) > 1 else 900, domains=True)) == []


def test_one_slow_pair_or_two_nodes_or_all_failing_blame_nobody():
    assert blamed(8, 0, lambda nodes, _: 50 if nodes == {"n0", "n1"} else 100) == []
    assert blamed(6, 2, lambda nodes, _: 50 if nodes == {"n0", "n1"} else 100) == []
    assert blamed(2, 0, lambda *_: 50) == blamed(6, 3, lambda *_: None) == []


@pytest.mark.parametrize(("count", "across"), [(4, 80), (6, 80), (8, 80), (8, 50)])
def test_one_slow_pair_blames_no_switch_where_the_network_is_oversubscribed(count, across):
    def value(nodes, leaves):
        return 50 if nodes == {"n0", "n1"} else across if len(leaves) > 1 else 100

    assert blamed(count, 2, value) == []


def test_a_node_that_fails_with_all_partners_but_one_and_is_slow_with_that_is_blamed():
    assert blamed(5, 0, lambda nodes, _: 100 if "n0" not in nodes else 60 if "n1" in nodes else None) == ["n0"]


@pytest.mark.parametrize("better", ["lower", None])
def test_a_latency_is_slow_when_it_is_high(better):
    cells = cells_of(6, 0, lambda nodes, _: 15 if "n2" in nodes else 10, lambda ms: rate(ms, unit="us", better=better))
    assert straggler_lines(cells) == [
        "straggler: n2 is 50% above the other 5 in tg (15 against 10 us, with its best partner)"
    ]


def test_the_json_marks_the_culprits_pairs_and_gives_the_same_blame_when_read_back():
    cells = cells_of(12, 4, lambda nodes, leaves: None if "n0" in nodes else 70 if "leaf2" in leaves else 100)
    lines = straggler_lines(cells)
    assert lines[0] == "straggler: n0 is failing with every partner (network)"
    assert lines[1].startswith("straggler: spine/leaf2 is 30% below the other 2 switches in tg (70 against 100 t/s")
    rows = list(rows_of(cells))
    for row in map(json.loads, map(msgspec.json.encode, rows)):
        assert (row["straggler"] or "").startswith("n0 is") == ("n0" in row["params"]["node"].split(","))
    assert straggler_lines(group_cells(records_of(rows))) == lines


@pytest.mark.parametrize("fault", ["none", "node", "two nodes", "switch", "uplink"])
def test_in_a_noisy_fleet_faults_are_found_and_false_alarms_are_rare(fault):
    found, false_alarms = rates((24, 4), fault, trials=100)
    assert found >= 0.97 and false_alarms <= 0.03


@pytest.mark.parametrize("fleet", [(4, 4), (8, 8), (8, 2)])
def test_much_noise_seldom_raises_an_alarm_in_a_small_fleet_and_hides_no_gross_fault(fleet):
    assert rates(fleet, "none", trials=300, noise=0.08).false_alarms <= 0.06
    assert rates(fleet, "node", trials=100, noise=0.08, speed=0.5).found >= 0.95
