"""Which nodes a gang takes, by their GPUs and their places in the network, and in which order they are ranked."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter

from benchfleet.server.placement import Choice
from benchfleet.server.scheduler import matching, reservations
from benchfleet.server.scheduler.fleet import Fleet, Node
from benchfleet.server.scheduler.needs import Need
from benchfleet.server.scheduler.network import Fit, Location
from benchfleet.server.scheduler.queue import Line
from benchfleet.text.wording import natural_order
from benchfleet_proto.topology import link_rank

Placement = list[tuple[Node, Choice]]
"""The node and the GPUs of each rank of an attempt."""

MAX_NEIGHBOURS_TRIED_SINGLY = 128
"""With more nodes than this near those that changed, going through the fleet's index is quicker."""
_NAME, _LOCATION = attrgetter("name"), attrgetter("location")


def place(fleet: Fleet, need: Need, offers: Placement, alike: Mapping[Node, list[Node]]) -> Placement | None:
    """The best nodes of one model, or failing that of one vendor. A retry keeps off where it failed, if it can.

    `offers` has the best GPUs first, and each of its nodes stands for those that are `alike`.
    """
    if sum(len(alike[node]) for node, _ in offers) < need.nodes:
        return None
    tried = dict(need.tried)
    untried = [offer for offer in offers if offer[0].name not in tried]
    for by_model in (True, False) if len({choice.model for _, choice in offers}) > 1 else (True,):
        for allowed in (untried, offers) if len(untried) < len(offers) else (offers,):
            found = [best for pool in _pools(allowed, by_model) if (best := _closest(fleet, need, pool, alike))]
            if found:
                return _in_rank_order(min(found, key=lambda best: best[0])[1])
    return None


def _pools(offers: Placement, by_model: bool) -> Iterator[Placement]:
    """The offers that could make up a gang together: those with the best links alone, and then with worse ones too."""
    kinds: dict[object, Placement] = {}
    for node, choice in offers:
        kind = _vendor(node, choice), len(choice.gpus), choice.model if by_model else None
        kinds.setdefault(kind, []).append((node, choice))
    for pool in kinds.values():
        ranks = [_link_rank(choice.worst_link) for _, choice in pool]
        for least in sorted(set(ranks), reverse=True):
            yield [offer for offer, rank in zip(pool, ranks, strict=True) if rank >= least]


def _closest(
    fleet: Fleet, need: Need, pool: Placement, alike: Mapping[Node, list[Node]]
) -> tuple[tuple[int, int, Fit | None], Placement] | None:
    """The pool's closest nodes, after a key: the level that they share, their worst link between GPUs, and the fit."""
    choices: dict[Node, Choice] = {}
    for node, choice in pool:
        choices |= dict.fromkeys(sorted(alike[node], key=_NAME), choice)
    if len(choices) < need.nodes:
        return None
    found = fleet.network.choose(choices, need.nodes, near=need.near, by_nvlink=bool(pool[0][1].gpus))
    if found is None:
        return None
    fit, nodes = found
    placement = [(node, choices[node]) for node in nodes]
    if not fleet.network.is_known:
        return (0, 0, None), placement  # The order of the offers decides.
    links = {choice.worst_link for _, choice in placement}
    return (fit[0], -min(map(_link_rank, links)), fit), placement


def _vendor(node: Node, choice: Choice) -> str | None:
    return node.gpus[choice.gpus[0]].vendor if choice.gpus else None


def _link_rank(link: str | None) -> int:
    return link_rank(link) if link else 0


def _in_rank_order(placement: Placement) -> Placement:
    """Sort by place and name, with each NVLink domain kept together, so that a ring crosses few borders."""
    cells: dict[Location, Placement] = {}
    for offer in sorted(placement, key=lambda offer: natural_order(offer[0].name)):
        cells.setdefault(offer[0].location, []).append(offer)
    runs: dict[object, Placement] = {}
    for location in sorted(cells, key=lambda one: (not one.place, natural_order(one.place), one.domain)):
        runs.setdefault(location.domain or location, []).extend(cells[location])
    return [offer for run in runs.values() for offer in run]


def least_missed(fleet: Fleet, need: Need, equals: Placement) -> tuple[Node, Choice]:
    """For a job of one node: of idle nodes that are equally good, the one that leaves whole switches free.

    Each of `equals` stands for the other nodes of its bucket too.
    """
    if need.pin or need.allowed is not None or need.tried or need.shunned_gpus:
        return equals[0]
    idle = Counter[Location]()
    choices = {}
    for node, choice in equals:
        bucket = fleet.bucket_of(node)
        if node.place not in choices:
            choices[node.place] = choice
            idle.update(map(_LOCATION, bucket.values()))
    in_order = (node for node in fleet.network.least_missed_first(idle) if node.place in choices)
    node = next(matching.admitting(fleet, need, in_order))
    return node, choices[node.place]


def nearby(fleet: Fleet, need: Need, changed: Mapping[str, Node] | None, spare: int = -1) -> list[Node] | None:
    """The only nodes worth a look for a `near` gang, after these have changed. None if all are.

    Only a switch or a domain with enough nodes that have `spare` GPUs counts.
    """
    if changed is None or not need.near:
        return None
    found: dict[Node, None] = {}
    for there in fleet.network.neighbourhoods(changed.values()):
        if len(roomy := [node for node in there if node.spare >= spare]) >= need.nodes:
            found |= dict.fromkeys(roomy)
    return list(found) if len(found) <= MAX_NEIGHBOURS_TRIED_SINGLY else None


def close_to_reserve(fleet: Fleet, line: Line, need: Need, alike: Mapping[Node, list[Node]]) -> list[Node]:
    """Nodes under the one switch, or in the one domain, where enough should come free first.

    If none holds the gang and it need not be `near`, they are the closest that there are.
    """
    gpus = matching.gpus_needed(fleet, need)
    by_vendor: dict[str | None, list[Node]] = {}
    for node in alike:
        may_reserve = node.reservation is None or line.outranks(node.reservation.line)
        if may_reserve and (choice := node.chooser.choose(gpus, matching.eligible_gpus(need, node))):
            by_vendor.setdefault(_vendor(node, choice), []).extend(alike[node])

    def wait(node: Node) -> float:
        if node.spare >= gpus.count and not (need.exclusive and node.tenants):
            return -math.inf
        return max([tenant.ends_by for tenant in node.tenants.values()], default=math.inf)

    ranked = []
    for nodes in by_vendor.values():
        for zone, there in matching.near_zones(fleet, need, nodes).items():
            if len(there) >= need.nodes:
                waits = sorted(map(wait, there))[: need.nodes]
                ranked.append(((waits[-1], -waits.count(-math.inf), zone.level, len(there), zone.order), there))
    if ranked:
        there = min(ranked, key=lambda pair: pair[0])[1]
        return sorted(there, key=wait)[: need.nodes * reservations.OFFERS_COMPARED]
    return [] if need.near else closest_of(fleet, need, max(by_vendor.values(), key=len, default=[]))[1]


def closest_of(fleet: Fleet, need: Need, nodes: Sequence[Node]) -> tuple[float, list[Node]]:
    """The closest gang among the nodes, after the level that it has in common. That is infinite if there is none."""
    found = fleet.network.choose(
        nodes, need.nodes, near=need.near, by_nvlink=bool(matching.gpus_needed(fleet, need).count)
    )
    return (found[0][0], found[1]) if found else (math.inf, [])


def to_build_on(fleet: Fleet, need: Need, have: Sequence[Node], cold: Sequence[Node]) -> list[Node]:
    """The cold nodes that make up the closest gang with those that `have` its workspace.

    A gang can start only where its workspace is, so this is where its place is decided.
    """
    warm = set(have)
    return [node for node in closest_of(fleet, need, [*have, *cold])[1] if node not in warm]
