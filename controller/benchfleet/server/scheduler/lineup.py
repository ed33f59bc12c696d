"""The order in which one round of the planner tries its lines."""

import heapq
from collections.abc import Iterator
from itertools import count

from benchfleet.server.scheduler.fleet import Fleet
from benchfleet.server.scheduler.matching import gpus_needed
from benchfleet.server.scheduler.queue import Line, Obstacle, Party


def turn_of(fleet: Fleet, line: Line) -> tuple[int, int, int]:
    """The lower goes first: by priority, then by what the owner holds, then by how long ago the owner was served."""
    holding = line.holding
    return -line.party.priority, holding.weight(bool(gpus_needed(fleet, line.need).count)), holding.last_turn


class Lineup:
    """Parties go in the order of `turn_of`, each with its oldest job. Paused lines are left out.

    While it is being iterated, lines may be added for the party whose line was handed out last.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._by_party: dict[Party, list[tuple[int, int, Line, Obstacle | None]]] = {}
        self._tie_breaker = count()

    def add(self, line: Line, woken_by: Obstacle | None = None) -> None:
        if line.jobs and not line.paused:
            entry = line.head.id, next(self._tie_breaker), line, woken_by
            heapq.heappush(self._by_party.setdefault(line.party, []), entry)

    def __iter__(self) -> Iterator[tuple[Line, Obstacle | None]]:
        turns = sorted(map(self._turn_of, self._by_party))
        while turns:
            (_, _, last_turn), _, party = heapq.heappop(turns)
            # Its owner may since have started jobs of a higher priority.
            if last_turn == self._fleet.holdings.of(party.owner).last_turn:
                head, _, line, woken_by = heapq.heappop(self._by_party[party])
                if line.jobs and line.head.id > head:
                    self.add(line, woken_by)  # Its first job has moved to another line.
                else:
                    yield line, woken_by
            if self._by_party[party]:
                heapq.heappush(turns, self._turn_of(party))

    def _turn_of(self, party: Party) -> tuple[tuple[int, int, int], int, Party]:
        head, _, line, _ = self._by_party[party][0]
        return turn_of(self._fleet, line), head, party
