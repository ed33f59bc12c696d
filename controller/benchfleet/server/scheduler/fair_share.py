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
        if not (holders := [one for one in everyone if one.reserving]):
            return
        counts = {one: self._counts(one) for one in everyone if one.lines or one.reserving}
        waiting = [one for one in counts if one.lines]
        fallen = [one for one in moved if one.lines and any(now < before for before, now in counts[one])]
        for holder in holders:
            has_risen = holder in moved and any(now > before for before, now in counts[holder])
            for rival in waiting if has_risen else fallen:
                if (rival is not holder or _own_lines_may_swap(holder)) and _has_gained(counts[rival], counts[holder]):
                    self._reopen(holder.reserving)
                    break

    def _counts(self, holding: Holding) -> list[tuple[int, int]]:
        """The GPUs that count against the owner's lines, and against its senior: each as it was, and as it is."""
        gpus, against_senior = self._holdings.moved.get(holding, (holding.gpus, holding.against_senior))
        of_all = gpus, holding.gpus
        return [of_all, (against_senior, holding.against_senior)] if holding.senior else [of_all]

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


def _own_lines_may_swap(holding: Holding) -> bool:
    """Whether the senior and another line of its owner's can have changed rank where it matters.

    The senior goes first unless as many GPUs count against it as against the others, and then the earlier ticket does.
    """
    if (senior := holding.senior) is None:
        return False
    may_be_overtaken = bool(senior.reserved) and holding.gpus == holding.against_senior
    return may_be_overtaken or any((line.ticket or 0) < (senior.ticket or 0) for line in holding.reserving)


def _has_gained(ours: list[tuple[int, int]], theirs: list[tuple[int, int]]) -> bool:
    """Whether we stand better against them than at our worst since the last review, when we may have been tried."""
    for ours_before, ours_now in ours:
        for theirs_before, theirs_now in theirs:
            if ours_now <= theirs_now:
                worst = max(ours_before, ours_now) - min(theirs_before, theirs_now)
                if worst > 0 or (worst == 0 and ours_now < theirs_now):
                    return True
    return False
