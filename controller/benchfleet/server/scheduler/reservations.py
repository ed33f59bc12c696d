"""Saving up GPUs for a job that cannot start, and letting others use them only where that cannot delay it."""

import math
from collections.abc import Iterable
from itertools import islice

from benchfleet.server.scheduler.fleet import Fleet, Node, Reservation
from benchfleet.server.scheduler.matching import eligible_gpus, gpus_needed
from benchfleet.server.scheduler.needs import Need
from benchfleet.server.scheduler.queue import Line, Queue
from benchfleet_proto.messages import KILL_GRACE_SECONDS

OFFERS_COMPARED = 4
"""How many nodes are compared for a reservation, emptiest first. The job may still start on any other."""

Offers = list[tuple[Reservation, Node]]


def unreserved(node: Node, line: Line, free: frozenset[int], now: float) -> frozenset[int] | None:
    """Those of the free GPUs that the line may take. None if it may not start here at all."""
    held = node.reservation
    if held is None or held.line is line or line.outranks(held.line):
        return free
    timeout = line.need.timeout
    if timeout is not None and now + timeout + KILL_GRACE_SECONDS <= held.starts_by < math.inf:
        return free
    if line.need.exclusive or held.line.need.exclusive:
        return None
    staying = sum(held.gpus.isdisjoint(tenant.gpus) for tenant in node.tenants.values())
    leaves_a_slot = staying + 1 < node.inventory.slots
    return free - held.gpus if leaves_a_slot else None


def soonest(fleet: Fleet, line: Line, need: Need, nodes: Iterable[Node], now: float) -> Offers:
    """Where the job could start soonest: as many nodes as it needs, or none. Of equals, the earlier are taken."""
    possible = (
        (offer, node)
        for node in nodes
        if (node.reservation is None or line.outranks(node.reservation.line))
        and (offer := _offer(fleet, line, need, node, now))
    )
    offers = list(islice(possible, OFFERS_COMPARED if need.nodes == 1 else None))
    offers.sort(key=lambda pair: (pair[0].starts_by, len(pair[0].gpus & pair[1].taken), bool(pair[1].reservation)))
    by_vendor: dict[str | None, Offers] = {}
    for offer, node in offers:
        chosen = by_vendor.setdefault(node.gpus[min(offer.gpus)].vendor if offer.gpus else None, [])
        chosen.append((offer, node))
        if len(chosen) == need.nodes:
            return chosen
    return []


def bring_forward(fleet: Fleet, line: Line, now: float) -> None:
    """Move a reservation's start earlier when jobs end before their timeouts, so that backfill stops in time."""
    nodes = (fleet.nodes[name] for name in line.reserved)
    held = [(node, node.reservation) for node in nodes if node.reservation]
    in_the_way = (
        tenant.ends_by
        for node, reservation in held
        for tenant in node.tenants.values()
        if line.need.exclusive or tenant.exclusive or not reservation.gpus.isdisjoint(tenant.gpus)
    )
    starts_by = max(in_the_way, default=now)
    for node, reservation in held:
        if starts_by < reservation.starts_by:
            node.reservation = Reservation(line, reservation.gpus, starts_by)
            # Nothing could backfill while the wait had no end.
            if reservation.starts_by == math.inf:
                fleet.changed[node.name] = node


def release(fleet: Fleet, line: Line) -> None:
    for name in line.reserved:
        node = fleet.nodes[name]
        node.reservation = None
        fleet.reopen(node)
    line.reserved = ()
    line.holding.reserving.pop(line, None)


def hold(fleet: Fleet, queue: Queue, line: Line, chosen: Offers) -> None:
    if not chosen:
        return
    starts_by = max(offer.starts_by for offer, _ in chosen)
    for offer, node in chosen:
        if node.reservation:
            queue.fresh[node.reservation.line] = None
            release(fleet, node.reservation.line)
        node.reservation = Reservation(line, offer.gpus, starts_by)
        fleet.reindex(node)
    line.reserved = tuple(node.name for _, node in chosen)
    line.holding.reserving[line] = None


def _offer(fleet: Fleet, line: Line, need: Need, node: Node, now: float) -> Reservation | None:
    """The GPUs that come free first, if the tenants run to their timeouts."""
    gpus, eligible = gpus_needed(fleet, need), eligible_gpus(need, node)
    if node.chooser.choose(gpus, eligible) is None:
        return None
    tenants = sorted(node.tenants.values(), key=lambda tenant: tenant.ends_by)
    for leaving in range(len(tenants) + 1):
        staying = tenants[leaving:]
        if staying and (need.exclusive or len(staying) >= node.inventory.slots or staying[-1].exclusive):
            continue
        if choice := node.chooser.choose(gpus, eligible.difference(*(tenant.gpus for tenant in staying))):
            return Reservation(line, frozenset(choice.gpus), tenants[leaving - 1].ends_by if leaving else now)
    return None
