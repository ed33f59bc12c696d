"""Which waiting job starts next, and where."""

import heapq
from collections.abc import Callable, Iterable
from itertools import count

from msgspec.structs import replace

from benchfleet.placement import Choice
from benchfleet.scheduler import matching, reservations
from benchfleet.scheduler.fleet import Fleet, Node
from benchfleet.scheduler.jobs import Job
from benchfleet.scheduler.needs import Need
from benchfleet.scheduler.queue import Line, Queue
from benchfleet_proto.api import Pin

Placement = list[tuple[Node, Choice]]
"""By rank."""


class Planner:
    def __init__(self, fleet: Fleet, queue: Queue, start: Callable[[Job, Placement], None]) -> None:
        self._fleet = fleet
        self._queue = queue
        self._start = start
        self._counter = count(1)
        self._last_turn: dict[str, int] = {}

    def plan(self, now: float) -> None:
        fleet, queue = self._fleet, self._queue
        while queue.emptied:
            reservations.release(fleet, queue.emptied.pop())
        if fleet.reshaped:
            fleet.reshaped = False
            queue.refresh_unpinned()
            for node in list(fleet.changed.values()):
                if node.reservation:
                    queue.fresh[node.reservation.line] = None
                    reservations.release(fleet, node.reservation.line)
        while fleet.changed or queue.fresh:
            changed, fresh = fleet.changed, queue.fresh
            fleet.changed, queue.fresh = {}, {}
            self._round(fresh | queue.concerned_by(changed) if changed else fresh, fresh, changed, now)

    def _round(self, lines: Iterable[Line], fresh: dict[Line, None], changed: dict[str, Node], now: float) -> None:
        """Higher priority first. At one priority owners take turns, each with their oldest job."""
        by_owner: dict[tuple[int, str], list[tuple[int, Line]]] = {}
        for line in lines:
            if line.jobs:
                heapq.heappush(by_owner.setdefault((line.priority, line.owner), []), (line.head.id, line))
        turns = [
            (-priority, self._last_turn.get(owner, 0), own[0][0], owner) for (priority, owner), own in by_owner.items()
        ]
        heapq.heapify(turns)
        while turns:
            negated_priority, _, _, owner = heapq.heappop(turns)
            own = by_owner[-negated_priority, owner]
            _, line = heapq.heappop(own)
            # A reservation that was released in this round is offered in this order too.
            if self._try(line, None if line in fresh else changed | self._fleet.changed, now):
                self._last_turn[owner] = next(self._counter)
                if line.jobs:
                    fresh[line] = None
                    heapq.heappush(own, (line.head.id, line))
            if own:
                heapq.heappush(turns, (negated_priority, self._last_turn.get(owner, 0), own[0][0], owner))

    def _try(self, line: Line, changed: dict[str, Node] | None, now: float) -> bool:
        fleet = self._fleet
        if at_parallel_limit(line):
            reservations.release(fleet, line)
            return False
        need = effective_need(fleet, line)
        if changed is None or need.nodes > 1:
            nodes = list(matching.candidates(fleet, need))
        else:
            nodes = list(matching.admitting(fleet, need, changed.values()))
        if line.submission and line.group is not None and not need.pin:
            others = line.submission.group_needs[line.group]
            if len(others) > 1 and (fitting := _fitting_all(fleet, need, others)):
                nodes = fitting
        if placement := self._best(line, need, nodes, now):
            line.ticket = None
            reservations.release(fleet, line)
            self._start(line.head, placement)
            return True
        if line.ticket is None:
            line.ticket = next(self._counter)
        if any(need.pin and name != need.pin.node for name in line.reserved):
            reservations.release(fleet, line)
        if not need.is_small and not line.reserved:
            reservations.reserve(fleet, self._queue, line, need, nodes, now)
        return False

    def _best(self, line: Line, need: Need, nodes: list[Node], now: float) -> Placement | None:
        gpus, tried = matching.gpus_needed(self._fleet, need), dict(need.tried)
        options = []
        for node in nodes:
            if not node.has_room or (need.exclusive and node.tenants):
                continue
            free = reservations.unreserved(node, line, matching.eligible_gpus(need, node) - node.taken, now)
            if free is None:
                continue
            if choice := node.shape.choose(gpus, free, avoid=frozenset(tried.get(node.name, ()))):
                best_fit = len(node.usable - node.taken)
                options.append(((choice.key, node.name in tried, best_fit, node.name), node, choice))
        options.sort(key=lambda option: option[0])
        ranked = [(node, choice) for _, node, choice in options]
        return ranked[:1] if need.nodes == 1 else _gang(ranked, need.nodes)


def at_parallel_limit(line: Line) -> bool:
    limit = line.submission.spec.max_parallel if line.submission else None
    return line.submission is not None and limit is not None and len(line.submission.running) >= limit


def effective_need(fleet: Fleet, line: Line) -> Need:
    """The line's need as it stands now: on its group's node, and with only those wishes that can be granted."""
    need = line.need
    if line.submission and line.group is not None and not need.pin:
        node = fleet.nodes.get(line.submission.bound.get(line.group, ""))
        if node and not (node.lost or node.quarantined):
            need = replace(need, pin=Pin(node.name))
    return matching.attainable(fleet, need)


def _fitting_all(fleet: Fleet, need: Need, others: set[Need]) -> list[Node]:
    """The first job of a `same_node` group chooses for them all, so the largest must fit too."""
    nodes = matching.candidates(fleet, need)
    return [node for node in nodes if all(matching.fits_when_idle(fleet, other, node) for other in others)]


def _gang(ranked: Placement, size: int) -> Placement | None:
    """The best nodes of one model, or failing that of one vendor."""
    for by_model in (True, False):
        groups: dict[object, Placement] = {}
        for node, choice in ranked:
            vendor = node.gpus[choice.gpus[0]].vendor if choice.gpus else None
            group = groups.setdefault((vendor, len(choice.gpus), choice.model if by_model else None), [])
            group.append((node, choice))
            if len(group) == size:
                return group
    return None
