"""Telling a waiting job's owner who is ahead, and who holds the GPUs."""

import heapq
from functools import cached_property

from benchfleet.server.scheduler import cap, matching
from benchfleet.server.scheduler.lineup import turn_of
from benchfleet.server.scheduler.planner import effective_need
from benchfleet.server.scheduler.queue import Line, Party
from benchfleet.server.scheduler.state import State
from benchfleet.text.wording import counted, first_few

MAX_OWNERS_NAMED = 3
LINES_TRIED_PER_PARTY = 8


class Rivals:
    """For one answer: the queue is gone through once, however many jobs are explained."""

    def __init__(self, state: State) -> None:
        self._fleet, self._queue = state.fleet, state.queue

    def text(self, line: Line) -> str:
        """The end of a sentence on a line that waits for busy GPUs. Empty if no other owner or priority is in play."""
        if ahead := self._ahead_of(line):
            names = [self._describe(other, line) for other in ahead]
            is_by_share = any(other.party.priority == line.party.priority for other in ahead)
            own = f", while {line.party.owner} holds {self._held(line)}" * is_by_share
            return f"; ahead of it: {first_few(names, MAX_OWNERS_NAMED)}{own}"
        others = [one for one in self._fleet.holdings.by_owner.values() if one.gpus and one is not line.holding]
        if not (others and self._wants_gpus(line)):
            return ""
        holders = [f"{one.owner} holds {counted(one.gpus, 'GPU')}" for one in sorted(others, key=lambda o: -o.gpus)]
        return f"; no other owner is ahead of it, and {first_few(holders, MAX_OWNERS_NAMED)}"

    def _ahead_of(self, line: Line) -> list[Line]:
        fleet = self._fleet
        own_turn, nodes = turn_of(fleet, line), matching.scope(fleet, line.need).keys()
        ahead: dict[str, Line] = {}
        for other in self._contenders:
            if turn_of(fleet, other) >= own_turn:
                break
            if other.party != line.party and not nodes.isdisjoint(matching.scope(fleet, other.need)):
                ahead.setdefault(other.party.owner, other)
        return list(ahead.values())

    @cached_property
    def _contenders(self) -> list[Line]:
        """Each party's first few lines that wait only for room, in the order in which they would be tried."""
        fleet = self._fleet
        by_party: dict[Party, list[Line]] = {}
        for line in self._queue.lines.values():
            if not (line.paused or line.is_parked or line.need.follows):
                by_party.setdefault(line.party, []).append(line)
        first = (
            line
            for lines in by_party.values()
            for line in heapq.nsmallest(LINES_TRIED_PER_PARTY, lines, key=lambda line: line.head.id)
        )
        runnable = (line for line in first if self._can_run(line))
        return sorted(runnable, key=lambda line: turn_of(fleet, line))

    def _can_run(self, line: Line) -> bool:
        need = effective_need(self._fleet, line)
        return matching.can_run(self._fleet, need) and not cap.too_large(self._fleet, need)

    def _describe(self, other: Line, line: Line) -> str:
        is_higher = other.party.priority > line.party.priority
        why = f"priority {other.party.priority}" if is_higher else f"holds {self._held(other)}"
        return f"{other.party.owner} (job {other.head.id}, {why})"

    def _held(self, line: Line) -> str:
        wants_gpus = self._wants_gpus(line)
        return counted(line.holding.weight(wants_gpus), "GPU" if wants_gpus else "slot")

    def _wants_gpus(self, line: Line) -> bool:
        return bool(matching.gpus_needed(self._fleet, line.need).count)
