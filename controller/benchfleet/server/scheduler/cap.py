"""The most GPUs that one owner may hold.

An owner's small jobs could keep the cap full, and so starve their older large one. So the first line that the cap
stops *claims* its GPUs, and the owner's later jobs leave that many unused until it has started.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from benchfleet.server.placement import GpuNeed
from benchfleet.server.scheduler import matching
from benchfleet.server.scheduler.fleet import Fleet
from benchfleet.server.scheduler.needs import Need
from benchfleet.server.scheduler.queue import AtCap, Holding, Line
from benchfleet.server.scheduler.state import State
from benchfleet.text.wording import counted
from benchfleet_proto.errors import InputError


class Cap:
    def __init__(self, state: State, most: int) -> None:
        self._fleet, self._queue, self._most = state.fleet, state.queue, most
        self._claims: dict[Holding, tuple[Line, int]] = {}
        self._obstacles: dict[Holding, dict[AtCap, None]] = {}

    def obstacle(self, line: Line, need: Need) -> AtCap | None:
        holding, size = line.holding, least_gpus(self._fleet, need)
        if self._is_claimant(line) and not (size <= self._most and matching.can_run(self._fleet, need)):
            self.drop_claim(line)
        # One that is larger than the cap is not parked, since other nodes might need fewer GPUs for its memory.
        if not size or size <= self._room(line) or size > self._most:
            return None
        if size > 1 and not self._claimed_ahead_of(line) and matching.can_run(self._fleet, need):
            if not self._is_claimant(line) and holding in self._claims:
                self.drop_claim(self._claims[holding][0])
            self._claims[holding] = line, size
        obstacle = AtCap(holding.owner, size, self._is_claimant(line))
        self._obstacles.setdefault(holding, {})[obstacle] = None
        return obstacle

    def narrowed(self, line: Line, need: Need, gpus: GpuNeed) -> GpuNeed | None:
        """The GPUs to ask for, where `prefer` or `total_vram` might pass the cap. None if too few are left."""
        most = max(self._room(line), 0) // need.nodes
        if least_gpus(self._fleet, need) > most * need.nodes:
            return None
        is_flexible = gpus.prefer is not None or gpus.total_vram
        return replace(gpus, most=min(most, gpus.most or most)) if is_flexible else gpus

    def drop_claim(self, line: Line) -> None:
        if self._is_claimant(line):
            del self._claims[line.holding]
            self._wake(line.holding)

    def review(self) -> None:
        """Wake the lines of owners who hold less than they did, and look again at those that hold reservations."""
        for line in [line for line, _ in self._claims.values() if not line.jobs]:
            self.drop_claim(line)
        for holding in self._fleet.holdings.moved:
            self._wake(holding)
            self._queue.fresh |= {line: None for line in holding.reserving if line.jobs}

    def _wake(self, holding: Holding) -> None:
        for obstacle in self._obstacles.pop(holding, ()):
            self._queue.clear(obstacle)

    def _room(self, line: Line) -> int:
        return self._most - line.holding.given - self._claimed_ahead_of(line)

    def _is_claimant(self, line: Line) -> bool:
        return line.holding in self._claims and self._claims[line.holding][0] is line

    def _claimed_ahead_of(self, line: Line) -> int:
        claimant, size = self._claims.get(line.holding, (line, 0))
        return size if claimant.jobs and _place(claimant) < _place(line) else 0


def least_gpus(fleet: Fleet, need: Need) -> int:
    """The fewest GPUs with which the job could run, on all its nodes together."""
    gpus = matching.gpus_needed(fleet, need)
    if not gpus.total_vram:
        return gpus.count * need.nodes
    fewest = replace(gpus, prefer=None)
    nodes = matching.candidates(fleet, need)
    choices = (node.chooser.choose(fewest, matching.eligible_gpus(need, node)) for node in nodes)
    return min((len(choice.gpus) for choice in choices if choice), default=max(gpus.count, 1)) * need.nodes


def too_large(fleet: Fleet, need: Need) -> str | None:
    """Why the cap would never let the job start, if so."""
    if (most := fleet.holdings.cap) is None or (size := least_gpus(fleet, need)) <= most:
        return None
    return f"wants {size} GPUs, and the cap for each owner is {most} (the controller's --max-gpus-per-owner)"


def why_stopped(fleet: Fleet, line: Line, need: Need) -> str | None:
    """How the cap keeps the line's next job waiting, if it does."""
    if (most := fleet.holdings.cap) is None or not (size := least_gpus(fleet, need)):
        return None
    held = f"{line.party.owner} holds {counted(line.holding.given, 'GPU')}, and the cap for each owner is {most}"
    if line.holding.given + size > most:
        return f"it needs {counted(size, 'GPU')}; {held}"
    return f"{held}; the rest are saved for a larger job of theirs that is ahead of it" if line.is_parked else None


def refuse_too_large(fleet: Fleet, needs: Iterable[Need]) -> None:
    for need in set(needs) if fleet.holdings.cap else ():
        if why := too_large(fleet, need):
            raise InputError(f"a job {why}; ask for fewer, or have the cap raised")


def _place(line: Line) -> tuple[int, int]:
    return -line.party.priority, line.head.id
