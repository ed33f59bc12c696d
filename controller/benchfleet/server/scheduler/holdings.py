"""How much of the fleet each owner holds now. Fair share and the cap go by it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchfleet.server.scheduler.queue import Line


@dataclass(slots=True, eq=False)
class Holding:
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


class Holdings:
    def __init__(self) -> None:
        self.by_owner: dict[str, Holding] = {}
        self.moved: dict[Holding, tuple[int, int]] = {}
        """Those that have changed since the planner last looked, each with its `gpus` and `against_senior` then."""
        self.cap: int | None = None
        """The most GPUs that one owner may be given at once."""

    def of(self, owner: str) -> Holding:
        return self.by_owner.get(owner) or self.by_owner.setdefault(owner, Holding(owner))

    def note_move(self, holding: Holding) -> None:
        """Call it before a change."""
        if holding not in self.moved:
            self.moved[holding] = holding.gpus, holding.against_senior

    def take(self, owner: str, tenancy: tuple[str, str], given: int, kept: int) -> None:
        self.note_move(holding := self.of(owner))
        holding.gpus += kept
        holding.given += given
        holding.jobs_without_gpus += not given
        if holding.senior:
            holding.since_senior.add(tenancy)

    def give_back(self, owner: str, tenancy: tuple[str, str], given: int, kept: int) -> None:
        self.note_move(holding := self.of(owner))
        holding.gpus -= kept
        holding.given -= given
        holding.jobs_without_gpus -= not given
        if tenancy in holding.since_senior:
            holding.since_senior.remove(tenancy)
        elif holding.senior:
            holding.against_senior = max(holding.against_senior - kept, 0)
