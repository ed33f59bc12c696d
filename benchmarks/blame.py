"""How often `results` blames the right node or switch after `each = "node_pair"`, in a seeded simulation.

Beside it stands the plain rule: blame both nodes of every pair that is 10% below the median.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from benchfleet.analysis.pair_blame import Measured, find_blame
from benchfleet.analysis.stragglers import MIN_GAP
from benchfleet.server.scheduler.pairing import rounds_of_pairs
from benchfleet.text.terminal import format_table
from benchfleet_proto.record import NodeShare

LEAVES_PER_SPINE = 4
OVERSUBSCRIBED = 0.8
"""The speed of a healthy pair that leaves its switch."""
OUTLIERS = 0.02
"""The share of pairs that are 30% slower once, for no lasting reason."""
FAULTS = ("none", "node", "two nodes", "switch", "uplink")
FLEETS = ((3, 3), (4, 4), (8, 8), (8, 2), (12, 4), (64, 8), (1000, 16))
"""How many nodes, and how many under each switch."""


class Rates(NamedTuple):
    found: float
    """The share of trials in which everything faulty was blamed."""
    false_alarms: float
    """The share of trials in which something healthy was."""


def by_best_partner(measured: list[Measured]) -> set[str]:
    return {blame.place for blame in find_blame(measured, "higher", MIN_GAP) if blame.kind != "level"}


def by_slow_pairs(measured: list[Measured]) -> set[str]:
    median = statistics.median(pair.value for pair in measured)
    return {end.node for pair in measured if pair.value < 0.9 * median for end in pair.ends}


def rates(
    fleet: tuple[int, int],
    fault: str,
    trials: int,
    noise: float = 0.02,
    speed: float = 0.7,
    rule: Callable[[list[Measured]], set[str]] = by_best_partner,
) -> Rates:
    """`noise` is that of a pair's value. Healthy nodes differ by half of it, and `speed` is that of what is faulty."""
    chance, (count, per_leaf) = Random(f"{fleet} {fault}"), fleet
    places = {f"n{at}": (f"spine{at // per_leaf // LEAVES_PER_SPINE}", f"leaf{at // per_leaf}") for at in range(count)}
    nodes = {name: NodeShare(node=name, network="/".join(place)) for name, place in places.items()}
    pairs = [(nodes[one], nodes[other]) for pairs in rounds_of_pairs(places) for one, other in pairs]
    found = false_alarms = 0
    for _ in range(trials):
        faulty = set(chance.sample(list(nodes), {"node": 1, "two nodes": 2}.get(fault, 0)))
        if fault in ("switch", "uplink"):
            faulty = {"/".join(chance.choice(list(places.values())))}
        own = {name: math.exp(chance.gauss(0, noise / 2)) for name in nodes}
        measured = []
        for ends in pairs:
            crosses = ends[0].network != ends[1].network
            is_hit = any(faulty & {end.node, end.network} for end in ends) and (crosses or fault != "uplink")
            value = min(own[end.node] for end in ends) * math.exp(chance.gauss(0, noise))
            value *= (speed if is_hit else 1) * (OVERSUBSCRIBED if crosses else 1)
            measured.append(Measured(ends, value * (0.7 if chance.random() < OUTLIERS else 1)))
        blamed = rule(measured)
        found += faulty <= blamed
        false_alarms += bool(blamed - faulty)
    return Rates(found / trials, false_alarms / trials)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000, help="for each figure; a tenth as many on 1,000 nodes")
    parser.add_argument("--noise", type=float, default=0.02)
    parser.add_argument("--speed", type=float, default=0.7, help="of what is faulty")
    args = parser.parse_args()
    rows = []
    for fleet in FLEETS:
        count, per_leaf = fleet
        trials = max(args.trials // 10, 1) if count > 100 else args.trials
        for fault in FAULTS[: 5 if count > per_leaf else 3 if count > 3 else 2]:
            began = time.process_time()
            ours = rates(fleet, fault, trials, args.noise, args.speed)
            milliseconds = (time.process_time() - began) / trials * 1000
            plain = rates(fleet, fault, trials, args.noise, args.speed, by_slow_pairs)
            found = ["" if fault == "none" else f"{one.found:.1%}" for one in (ours, plain)]
            alarms = [f"{one.false_alarms:.1%}" for one in (ours, plain)]
            rows.append([count, per_leaf, fault, found[0], alarms[0], found[1], alarms[1], f"{milliseconds:.1f}"])
    header = ["NODES", "A SWITCH", "FAULT", "FOUND", "FALSE ALARM", "PLAIN: FOUND", "PLAIN: FALSE ALARM", "MS A TRIAL"]
    print(format_table(header, rows))


if __name__ == "__main__":
    main()
