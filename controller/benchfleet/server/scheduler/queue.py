"""Waiting jobs, in lines of equal needs, so that the work for an event does not grow with the queue.

A line that cannot start is tried again only when what it waits for changes: one node, any node, or an obstacle.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from benchfleet.server.scheduler.jobs import Family, Job, Submission
from benchfleet.server.scheduler.needs import Need
from benchfleet.server.scheduler.turns import Spot

FOLLOWING_PRIORITY = 2**31
"""Above any that a job can ask for."""


class AtCap(NamedTuple):
    """The cap leaves an owner too few GPUs for jobs of this size."""

    owner: str
    gpus: int
    has_claim: bool


Obstacle = Family | Spot | AtCap
"""What stops a line on every node: its sweep's `max_parallel`, an artifact's path that a running job holds, the cap."""


class Home(NamedTuple):
    """Where a job's `same_node` group runs. Groups that agree in this share their lines."""

    node: str | None
    """None until the group's first job starts."""
    needs: frozenset[Need]
    """The needs of all the group's jobs, which the node that is chosen should fit."""


class Party(NamedTuple):
    """One owner at one priority. Of equal priorities, the owner who holds the fewest GPUs goes first."""

    priority: int
    owner: str


@dataclass(slots=True, eq=False)
class Holding:
    """What one owner holds of the fleet. `Holdings` keeps the counts."""

    owner: str
    gpus: int = 0
    """The GPUs that its jobs keep from others. An `exclusive` job keeps all of its node's."""
    given: int = 0
    """The GPUs that its jobs were given. The cap limits these."""
    jobs_without_gpus: int = 0
    last_turn: int = 0
    """Grows each time that one of its jobs starts, so that owners who hold as much take turns."""
    lines: int = 0
    reserving: dict["Line", None] = field(default_factory=dict)
    senior: "Line | None" = None
    """Of its lines that need several GPUs or nodes, the one that has been blocked for longest."""
    since_senior: set[tuple[str, str]] = field(default_factory=set)
    """The tenants that have come since there has been a senior, by node and token."""
    against_senior: int = 0
    """The GPUs that count against the senior: those from before it. So the owner's later jobs cannot starve it."""

    def weight(self, wants_gpus: bool) -> int:
        """What the owner holds of the thing that a job waits for: GPUs, or slots without any."""
        return self.gpus if wants_gpus else self.jobs_without_gpus


LineKey = tuple[Party, Need, Submission | None, Home | None, Submission | None]


@dataclass(slots=True, eq=False)
class Line:
    party: Party
    need: Need
    limited: Submission | None
    """The jobs' submission, if it has a `max_parallel`."""
    home: Home | None
    paused: Submission | None
    """The jobs' submission, if they are paused. Such a line is never tried."""
    holding: Holding
    jobs: dict[int, Job] = field(default_factory=dict)
    order: list[int] = field(default_factory=list)
    """A heap of ids. Those no longer in `jobs` are skipped."""
    ticket: int | None = None
    """Drawn when the head first cannot start. Among equals, reservations bind only lines with a later ticket."""
    reserved: tuple[str, ...] = ()
    waits_for: tuple[str, ...] | int | None = None
    """The only nodes that could start it (none named: any node), or the number under which it is parked."""

    @property
    def head(self) -> Job:
        while (job := self.jobs.get(self.order[0])) is None:
            heapq.heappop(self.order)
        return job

    @property
    def is_parked(self) -> bool:
        return isinstance(self.waits_for, int)

    def outranks(self, other: "Line") -> bool:
        """Whether this line may take what the other has reserved: by priority, fewer GPUs held, an earlier ticket."""
        return self._standing() < other._standing()

    def _standing(self) -> tuple[int, int, float]:
        held = self.holding.against_senior if self.holding.senior is self else self.holding.gpus
        return -self.party.priority, held, self.ticket or math.inf


class Queue:
    def __init__(self, holding_of: Callable[[str], Holding]) -> None:
        self._holding_of = holding_of
        self.lines: dict[LineKey, Line] = {}
        self.line_of: dict[int, Line] = {}
        """By job id. A job that runs or backs off is in no line."""
        self.fresh: dict[Line, None] = {}
        """Lines to try on every node. The others could not start before, so only changed nodes can help them."""
        self.emptied: list[Line] = []
        """Lines that are gone, and whose reservations are yet to be released."""
        self.cleared: dict[Obstacle, None] = {}
        """Obstacles that have gone, and whose parked lines are yet to be tried."""
        self.lines_wanting_disk = 0
        self._watching: dict[str | None, dict[Line, None]] = {None: {}}
        self._parked: dict[Obstacle, dict[Party, list[tuple[int, int, Line]]]] = {}
        self._parking_numbers = count()
        self._groups: dict[tuple[Family, str], dict[int, Job]] = {}

    def add(self, job: Job, need: Need) -> None:
        spec, submission, home = job.spec, job.submission, None
        if job.group is not None and not need.pin:
            home = Home(submission.family.bound.get(job.group), submission.group_needs[job.group])
            self._groups.setdefault((submission.family, job.group), {})[job.id] = job
        party = Party(FOLLOWING_PRIORITY if need.follows else spec.priority, submission.submitted.origin.owner)
        limited = submission if submission.spec.max_parallel else None
        key = (party, need, limited, home, None if job.paused_by is None else submission)
        if (line := self.lines.get(key)) is None:
            line = self.lines[key] = Line(*key, self._holding_of(party.owner))
            line.holding.lines += 1
            self.fresh[line] = None
            self.lines_wanting_disk += bool(need.disk)
        line.jobs[job.id] = job
        heapq.heappush(line.order, job.id)
        self.line_of[job.id] = line

    def remove(self, job: Job) -> None:
        if (line := self.line_of.pop(job.id, None)) is None:
            return
        del line.jobs[job.id]
        if line.home and job.group is not None:
            del self._groups[group := (job.submission.family, job.group)][job.id]
            if not self._groups[group]:
                del self._groups[group]
        if not line.jobs:
            del self.lines[line.party, line.need, line.limited, line.home, line.paused]
            line.holding.lines -= 1
            self._unwatch(line)
            self.fresh.pop(line, None)
            self.lines_wanting_disk -= bool(line.need.disk)
            if line.reserved:
                self.emptied.append(line)

    def bind(self, family: Family, group: str, node: str | None) -> None:
        """Put a `same_node` group on a node, or on none, and move its waiting jobs to the lines for that node."""
        if family.bound.get(group) == node:
            return
        if node is None:
            del family.bound[group]
        else:
            family.bound[group] = node
        for job in list(self._groups.get((family, group), {}).values()):
            need = self.line_of[job.id].need
            self.remove(job)
            self.add(job, need)
            self.fresh[self.line_of[job.id]] = None

    def watch(self, line: Line, nodes: tuple[str, ...]) -> bool:
        """Try the line again whenever one of the nodes changes, or with none, any node. True if it was not doing so."""
        if line.waits_for == nodes:
            return False
        self._unwatch(line)
        line.waits_for = nodes
        for node in nodes or [None]:
            self._watching.setdefault(node, {})[line] = None
        return True

    def concerned_by(self, nodes: Iterable[str]) -> dict[Line, None]:
        """The lines that a change on these nodes could start."""
        lines = dict(self._watching[None])
        for node in nodes:
            lines.update(self._watching.get(node, {}))
        return lines

    def park(self, line: Line, obstacle: Obstacle) -> None:
        """Leave the line alone until the obstacle is cleared."""
        self._unwatch(line)
        line.waits_for = number = next(self._parking_numbers)
        heapq.heappush(self._parked.setdefault(obstacle, {}).setdefault(line.party, []), (line.head.id, number, line))

    def clear(self, obstacle: Obstacle) -> None:
        if obstacle in self._parked:
            self.cleared[obstacle] = None

    def wake(self, obstacle: Obstacle, party: Party | None = None) -> Iterator[Line]:
        """Take out the oldest line that each party, or only the given one, has parked at the obstacle."""
        parties = self._parked.get(obstacle, {})
        for each in [each for each in parties if party in (each, None)]:
            while parties[each]:
                _, number, line = heapq.heappop(parties[each])
                if line.jobs and line.waits_for == number:
                    yield line
                    break
            if not parties[each]:
                del parties[each]
        if not parties:
            self._parked.pop(obstacle, None)

    def _unwatch(self, line: Line) -> None:
        if isinstance(line.waits_for, tuple):
            for node in line.waits_for or [None]:
                del self._watching[node][line]
            line.waits_for = None
