"""Keeping reservations in step with what owners hold.

An owner who holds fewer GPUs may take what another has reserved (`Line.outranks`). Two rules keep that from starving a
large job, and both concern each owner's *senior* line: the owner's later jobs do not count against it, and nothing
does once GPUs have stood idle for it for a long time.
"""

from collections.abc import Iterable

from benchfleet.server.scheduler import matching
from benchfleet.server.scheduler.needs import Need
from benchfleet.server.scheduler.queue import Holding, Line
from benchfleet.server.scheduler.state import State

PATIENCE_SECONDS = 300.0


class FairShare:
    def __init__(self, state: State) -> None:
        self._state, self._fleet, self._holdings = state, state.fleet, state.fleet.holdings
        self._watched: set[Holding] = set()
        self._due: dict[Holding, float] = {}

    def note_blocked(self, line: Line, need: Need) -> None:
        """A line that needs more than one GPU or slot could not start. It may become its owner's senior."""
        holding = line.holding
        if holding.senior and not holding.senior.jobs:
            self.retire(holding.senior)
        senior = holding.senior
        if senior and senior is not line and (senior.ticket or 0) < (line.ticket or 0):
            return
        if not (line.reserved or matching.can_run(self._fleet, need)):
            self.retire(line)
        elif senior is None:
            holding.senior, holding.against_senior = line, holding.gpus
            if holding in self._holdings.moved:
                before = self._holdings.moved[holding][0]
                self._holdings.moved[holding] = before, before
            self._due[holding] = self._state.now + PATIENCE_SECONDS
            self._watch(holding)
        elif senior is not line:
            holding.senior = line
            self._after_change_of_rank(senior, line)

    def retire(self, line: Line) -> None:
        """The line has started a job, or can start none for a reason other than busy GPUs."""
        if (holding := line.holding).senior is line:
            holding.senior, holding.against_senior = None, 0
            holding.since_senior.clear()

    def review(self) -> None:
        """Offer reserved nodes again where an owner has come to hold fewer GPUs than the one that reserved them."""
        moved, everyone = self._holdings.moved, self._holdings.by_owner.values()
        for holder in [one for one in everyone if one.reserving]:
            rivals = (
                one
                for one in (everyone if holder in moved else moved)
                if one.lines and (one is not holder or one.senior)
            )
            if any(self._has_gained_on(rival, holder) for rival in rivals):
                self._reopen(holder.reserving)

    def _has_gained_on(self, rival: Holding, holder: Holding) -> bool:
        """Whether the rival stands better than at its worst since the last review, when it may have been tried."""
        return any(
            _order(ours_now, theirs_now) < _order(max(ours_before, ours_now), min(theirs_before, theirs_now))
            for ours_before, ours_now in self._counts(rival)
            for theirs_before, theirs_now in self._counts(holder)
        )

    def _counts(self, holding: Holding) -> list[tuple[int, int]]:
        """The GPUs that count against the owner's lines, and against its senior: each as it was, and as it is."""
        gpus, against_senior = self._holdings.moved.get(holding, (holding.gpus, holding.against_senior))
        return [(gpus, holding.gpus), *[(against_senior, holding.against_senior)] * bool(holding.senior)]

    def _after_change_of_rank(self, former: Line, senior: Line) -> None:
        if senior.holding.against_senior != senior.holding.gpus:
            self._reopen([former])
            self._state.queue.fresh[senior] = None

    def _reopen(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self._fleet.changed.update((name, self._fleet.nodes[name]) for name in line.reserved)

    def _watch(self, holding: Holding) -> None:
        if holding not in self._watched:
            self._watched.add(holding)
            self._state.after(self._due[holding] - self._state.now, lambda: self._check_patience(holding))

    def _check_patience(self, holding: Holding) -> None:
        """Make the senior's reservation firm if GPUs stand idle for it. Others might break it for ever."""
        self._watched.remove(holding)
        if not (holding.senior and holding.senior.jobs):
            return
        if self._state.now >= self._due[holding]:
            self._due[holding] = self._state.now + PATIENCE_SECONDS
            nodes = (self._fleet.nodes[name] for name in holding.senior.reserved)
            if any(node.reservation and node.reservation.gpus - node.taken for node in nodes):
                self._holdings.note_move(holding)
                holding.against_senior = 0
        self._watch(holding)


def _order(one: int, other: int) -> int:
    return (one > other) - (one < other)
