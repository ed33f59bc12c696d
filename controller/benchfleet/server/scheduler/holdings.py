"""How much of the fleet each owner holds now. Fair share and the cap go by it."""

from benchfleet.server.scheduler.queue import Holding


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
