"""Which waiting job starts next, and where."""

from collections.abc import Callable, Container, Iterable
from itertools import count
from operator import attrgetter, itemgetter

from msgspec.structs import replace

from benchfleet.server.placement import GpuNeed
from benchfleet.server.scheduler import gangs, matching, reservations
from benchfleet.server.scheduler.cap import Cap
from benchfleet.server.scheduler.context import Context
from benchfleet.server.scheduler.fair_share import FairShare
from benchfleet.server.scheduler.fleet import Fleet, Node
from benchfleet.server.scheduler.gangs import Placement
from benchfleet.server.scheduler.jobs import Family, Job
from benchfleet.server.scheduler.lineup import Lineup
from benchfleet.server.scheduler.needs import Need
from benchfleet.server.scheduler.queue import Line, Obstacle
from benchfleet.server.scheduler.setup_planner import SetupPlanner, has_a_chance
from benchfleet_proto.api import Pin

MAX_NODES_TRIED_SINGLY = 32
"""With more changed nodes than this, going through the fleet's index is quicker."""
OPTIONS_UNDER_BACKLOG = 2
CELLS_COMPARED = 16
"""How far into its round a sweep looks for a cell that has not run on the GPUs that are free."""
_NONE: frozenset[int] = frozenset()
_RANK = itemgetter(0)


class Planner:
    def __init__(self, context: Context, start: Callable[[Job, Placement], None]) -> None:
        self._context = context
        self._fleet = context.state.fleet
        self._queue = context.state.queue
        self._turns = context.state.turns
        self._start = start
        self._counter = count(1)
        self._fair_share = FairShare(context.state)
        self._cap = Cap(context.state, most) if (most := self._fleet.holdings.cap) else None
        self.job_in_hand: Job | None = None
        """The job that is being placed, to which a bug in placing is put down."""

    def plan(self, now: float) -> None:
        fleet, queue = self._fleet, self._queue
        while queue.emptied:
            reservations.release(fleet, queue.emptied.pop())
        if fleet.reassessed:
            fleet.reassessed = False
            queue.fresh |= queue.concerned_by(())
            for node in list(fleet.changed.values()):
                if node.reservation:
                    queue.fresh[node.reservation.line] = None
                    reservations.release(fleet, node.reservation.line)
        for line in dict.fromkeys(node.reservation.line for node in fleet.changed.values() if node.reservation):
            reservations.bring_forward(fleet, line, now)
        self._review_holdings()
        while fleet.changed or queue.fresh or queue.cleared:
            self._round(now)
            # A round empties a line when its jobs move to another, to wait for an artifact's path.
            while queue.emptied:
                reservations.release(fleet, queue.emptied.pop())
            self._review_holdings()

    def _review_holdings(self) -> None:
        if self._cap:
            self._cap.review()
        if moved := self._fleet.holdings.moved:
            self._fair_share.review()
            moved.clear()

    def _round(self, now: float) -> None:
        """Try each line that may have a new chance, in the order of `Lineup`."""
        fleet, queue = self._fleet, self._queue
        changed, fresh, cleared = fleet.changed, queue.fresh, queue.cleared
        fleet.changed, queue.fresh, queue.cleared = {}, {}, {}
        lineup = Lineup(fleet)
        lines = fresh | queue.concerned_by(changed) if changed else fresh
        for line in self._after_setups(lines, fresh, changed) if self._context.state.workspaces.are_wanted else lines:
            lineup.add(line)
        for gone in cleared:
            for line in queue.wake(gone):
                lineup.add(line, gone)
        for line, woken_by in lineup:
            self.job_in_hand = line.head if line.jobs else None
            if obstacle := self._obstacle(line):
                reservations.release(fleet, line)
                self._fair_share.retire(line)
                queue.park(line, obstacle)
            elif line.jobs:
                need = ready_need(fleet, line)
                if queue.watch(line, need.pinned_nodes):
                    fresh[line] = None
                if self._try(line, need, None if line in fresh else changed, now):
                    line.holding.last_turn = next(self._counter)
                    lineup.add(line)
                    # The start may have bound a `same_node` group, whose other jobs keep their place in this round.
                    for moved in [moved for moved in queue.fresh if moved.party == line.party] if line.home else ():
                        fresh[moved] = queue.fresh.pop(moved)
                        lineup.add(moved)
                elif need.workspaces:
                    setups = SetupPlanner(self._context, line, need, None if line in fresh else changed.values())
                    setups.start_needed()
                    setups.spread()
            # Parked lines are woken one at a time, until one finds that the obstacle is back.
            for following in queue.wake(woken_by, line.party) if woken_by and woken_by != obstacle else ():
                lineup.add(following, woken_by)
        self.job_in_hand = None

    def _after_setups(self, lines: Iterable[Line], fresh: Container[Line], changed: dict[str, Node]) -> list[Line]:
        """Start the set-ups that the lines need, and return those of them that are worth trying.

        It comes before any job starts, so that a sweep's first revision is not measured while the others are not built.
        """
        state, building, kept = self._context.state, Lineup(self._fleet), []

        def is_worth_trying(line: Line) -> bool:
            return line in fresh or has_a_chance(state, line, changed.values())

        for line in lines:
            if not (line.need.recipe and line.jobs):
                kept.append(line)
            elif is_worth_trying(line):
                building.add(line)
        for line, _ in building:
            if is_worth_trying(line):
                kept.append(line)
                self.job_in_hand = line.head
                worth_a_look = None if line in fresh else changed.values()
                SetupPlanner(self._context, line, ready_need(self._fleet, line), worth_a_look).start_needed()
        return kept

    def _obstacle(self, line: Line) -> Obstacle | None:
        """What stops the line on every node."""
        obstacle = self._obstacle_of_sweep(line)
        if self._cap and obstacle:
            self._cap.drop_claim(line)
        elif self._cap and line.jobs:
            return self._cap.obstacle(line, effective_need(self._fleet, line))
        return obstacle

    def _obstacle_of_sweep(self, line: Line) -> Obstacle | None:
        """Jobs whose artifacts collide with a running job's first move to a line for that path, so others get past."""
        if line.jobs and line.limited and line.limited.is_at_parallel_limit:
            return line.limited.family
        while self._turns.held and line.jobs and (collision := self._turns.collision((job := line.head).spots)):
            if collision.shared == line.need.turn:
                return collision.held
            self._queue.remove(job)
            self._queue.add(job, replace(line.need, turn=collision.shared))
        return None

    def _try(self, line: Line, need: Need, changed: dict[str, Node] | None, now: float) -> bool:
        """Start the line's next job, or else reserve for it. `changed`, if given, has the only nodes worth a look."""
        fleet = self._fleet
        gpus = matching.gpus_needed(fleet, need)
        if self._cap and gpus.count:
            if (narrowed := self._cap.narrowed(line, need, gpus)) is None:
                reservations.release(fleet, line)
                return False
            gpus = narrowed
        spare = gpus.count
        if changed is not None and fleet.changed:
            # A reservation that was released in this round is offered in this order too.
            changed |= fleet.changed
        nodes: Iterable[Node]
        alike: dict[Node, list[Node]] = {}
        if need.nodes > 1:
            nodes = alike = matching.alike(fleet, need, spare, gangs.nearby(fleet, need, changed, spare))
        elif changed is None or len(changed) > MAX_NODES_TRIED_SINGLY:
            nodes = matching.candidates(fleet, need, spare)
        elif nodes := [node for node in changed.values() if node.spare >= spare]:
            nodes = matching.admitting(fleet, need, sorted(nodes, key=attrgetter("spare")))
        if nodes and (placement := self._best(line, need, gpus, _fit_for_group(fleet, line, need, nodes), alike, now)):
            if (
                need.workspaces
                and need.nodes > 1
                and SetupPlanner(self._context, line, need, None).builds_closer(placement)
            ):
                return False
            line.ticket = None
            self._fair_share.retire(line)
            if self._cap:
                self._cap.drop_claim(line)
            reservations.release(fleet, line)
            self._start(self._least_placed(line, placement), placement)
            if line.limited and line.limited.is_at_parallel_limit:
                self._give_up_reservations(line.limited.family)
            return True
        newly_blocked = line.ticket is None
        if newly_blocked:
            line.ticket = next(self._counter)
        if need.pin and not set(line.reserved) <= set(need.pinned_nodes):
            reservations.release(fleet, line)
        if not need.is_small:
            self._fair_share.note_blocked(line, need)
        if not (line.reserved or need.is_small):
            reservations.hold(
                fleet, self._queue, line, self._to_reserve(line, need, None if newly_blocked else changed, now)
            )
        return False

    def _to_reserve(self, line: Line, need: Need, changed: dict[str, Node] | None, now: float) -> reservations.Offers:
        fleet = self._fleet

        def close(among: list[Node] | None = None) -> list[Node]:
            alike = matching.alike(fleet, need, among=among)
            suitable = {node: alike[node] for node in _fit_for_group(fleet, line, need, alike)}
            return gangs.close_to_reserve(fleet, line, need, suitable)

        if need.near:
            return reservations.soonest(fleet, line, need, close(gangs.nearby(fleet, need, changed)), now)
        anywhere = changed is None or need.nodes > 1
        offered = (
            matching.candidates(fleet, need) if anywhere else matching.admitting(fleet, need, (changed or {}).values())
        )
        offers = reservations.soonest(fleet, line, need, _fit_for_group(fleet, line, need, offered), now)
        if offers and need.nodes > 1 and fleet.network.is_known and not need.pin:
            # Close nodes take the place of those that would be free no sooner.
            nodes = dict.fromkeys([*close(), *(node for _, node in offers)])
            return reservations.soonest(fleet, line, need, nodes, now)
        return offers

    def _give_up_reservations(self, family: Family) -> None:
        """Have the sweep's lines that hold reservations looked at again, since at its limit they cannot use them."""
        for node in self._fleet.nodes.values():
            if node.reservation and (limited := node.reservation.line.limited) and limited.family is family:
                self._queue.fresh[node.reservation.line] = None

    def _least_placed(self, line: Line, placement: Placement) -> Job:
        """The next job of this round whose cell has run there least often.

        Cells of equal length would otherwise each keep to one GPU, whose speed would then pass for theirs.
        """
        head, (node, choice) = line.head, placement[0]
        if not head.placed or not head.placed[node.name] or line.need.pin:
            return head

        def uses(job: Job) -> tuple[int, int]:
            return (job.placed[node.name], job.placed[node.name, choice.gpus]) if job.placed else (0, 0)

        def is_like_head(job: int) -> Job | None:
            """The job, if it waits in this line, or in one that differs only in a workspace that is ready too."""
            other = self._queue.line_of.get(job)
            if other is line or other is None:
                return line.jobs.get(job)
            if (
                not other.need.recipe
                or other.reserved
                or other.paused
                or (other.home, other.party) != (line.home, line.party)
            ):
                return None
            is_ready = all(node.condition.workspaces.issuperset(other.jobs[job].builds) for node, _ in placement)
            return other.jobs[job] if is_ready and replace(other.need, recipe=line.need.recipe) == line.need else None

        later = filter(None, map(is_like_head, range(head.id + 1, head.id + CELLS_COMPARED)))
        peers = (job for job in later if job.submission is head.submission and job.repeat == head.repeat)
        return min((head, *(job for job in peers if not self._turns.collision(job.spots))), key=uses)

    def _best(
        self, line: Line, need: Need, gpus: GpuNeed, nodes: Iterable[Node], alike: dict[Node, list[Node]], now: float
    ) -> Placement | None:
        tried = {name: frozenset(failed) for name, failed in need.tried} if need.tried else {}
        enough = OPTIONS_UNDER_BACKLOG if _fills_the_fleet(self._fleet, line, need) else None
        options = []
        for node in nodes:
            if (need.exclusive and node.tenants) or (
                node.setup and not need.follows and node.waits_for_setup(line.head)
            ):
                continue
            free = reservations.unreserved(node, line, matching.eligible_gpus(need, node) - node.taken, now)
            if free is None:
                continue
            if choice := node.chooser.choose(gpus, free, avoid=tried.get(node.name, _NONE)):
                options.append(((choice.key, node.name in tried, node.spare, node.name), (node, choice)))
                if len(options) == enough:
                    break
        if not options:
            return None
        options.sort(key=_RANK)
        if need.nodes > 1:
            return gangs.place(self._fleet, need, [share for _, share in options], alike)
        best, (node, choice) = options[0]
        if node.is_idle and not enough and self._fleet.network.is_known:
            equals = [share for rank, share in options if rank[:-1] == best[:-1] and share[0].is_idle]
            node, choice = gangs.least_missed(self._fleet, need, equals)
        return [(node, choice)]


def _fills_the_fleet(fleet: Fleet, line: Line, need: Need) -> bool:
    """Whether the line will use every place that fits, so that comparing all of a large fleet's gains nothing."""
    unlimited = not (line.limited or line.home) and need.nodes == 1 and len(fleet.nodes) > MAX_NODES_TRIED_SINGLY
    return unlimited and len(line.jobs) * need.gpus.count >= fleet.spare_gpus


def effective_need(fleet: Fleet, line: Line) -> Need:
    """The line's need as it stands now: on its group's node, and with only those wishes that can be granted."""
    need = line.need
    node = fleet.nodes.get(line.home.node or "") if line.home else None
    if node and not (node.lost or node.quarantined):
        need = replace(need, pin=Pin(node.name))
    return matching.attainable(fleet, need)


def ready_need(fleet: Fleet, line: Line) -> Need:
    """`effective_need`, on only those nodes that have the line's workspace ready."""
    need = effective_need(fleet, line)
    return replace(need, workspaces=frozenset(line.head.builds)) if need.recipe else need


def _fit_for_group(fleet: Fleet, line: Line, need: Need, nodes: Iterable[Node]) -> Iterable[Node]:
    """The nodes that fit every job of the `same_node` group, if any does. Its first job chooses for them all."""
    if line.home is None or need.pin or len(needs := line.home.needs) == 1:
        return nodes

    def fits_all(node: Node) -> bool:
        return all(matching.fits_when_idle(fleet, other, node) for other in needs)

    return filter(fits_all, nodes) if any(map(fits_all, matching.candidates(fleet, need))) else nodes
