"""What each request needs of its caller. It is checked here, before any handler sees the request."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from benchfleet.server.api.changing import selection
from benchfleet.server.scheduler.state import State
from benchfleet.server.store.history import History
from benchfleet.text import ranges
from benchfleet_proto import api
from benchfleet_proto.logins import Caller, UserRole

R = TypeVar("R", bound=api.Request)
Owned = Iterable[tuple[str, str]]
"""Things that a request would change, each with its owner: `("job 17", "ann")`."""


class Access:
    def __init__(self, state: State, history: History) -> None:
        self._state, self._history = state, history

    def admit(self, request: R, caller: Caller) -> R:
        """The request, with the proved name in its `owner`, its origin and its signature.

        Raises `AccessError` if the caller's role is too low, and `InputError` if it would change another's job.
        """
        if caller.name is None:
            return request
        need = READ if isinstance(request, api.Reparse) and request.dry_run else NEEDS[type(request)]
        caller.check_role(need.role, need.action)
        if need.changes and caller.role != "admin":
            for what, owner in need.changes(self, request, caller.name):
                caller.check_owns(what, owner)
        return _signed(request, caller.name)

    def unfinished_jobs(self, request: Any, name: str) -> Owned:
        """Others' unfinished jobs in `request.ranges`."""
        jobs = self._state.jobs_in(ranges.merged(request.ranges))
        return ((f"job {job.id}", owner) for job in jobs if (owner := job.submission.submitted.origin.owner) != name)

    def selected(self, request: api.ChangeJobs, name: str) -> Owned:
        """The sweeps that `request.selectors` name as a whole, and others' unfinished jobs among the rest."""
        wanted, sweeps = selection(self._history, replace(request, owner=name))
        yield from ((f"@{sweep.id}", sweep.origin.owner) for sweep in sweeps)
        yield from self.unfinished_jobs(api.Unfinished(ranges=wanted), name)

    def all_jobs(self, request: Any, name: str) -> Owned:
        """Others' jobs in `request.ranges`, finished or not."""
        others = self._history.jobs_of_others(ranges.merged(request.ranges), name)
        return ((f"job {job}", owner) for job, owner in others)

    def experiment(self, request: api.SubmitTrial | api.GiveUpLaunches | api.EndExperiment, name: str) -> Owned:
        opening = self._history.submission_of(request.experiment)
        return [(f"experiment @{opening.id}", opening.origin.owner)] if opening else []

    def latest_of_name(self, request: api.Accept, name: str) -> Owned:
        latest = self._history.latest_submission(request.name, None)
        return [(f"the latest submission of {request.name!r}", latest.origin.owner)] if latest else []


class Need(NamedTuple):
    role: UserRole
    """The lowest role that may send the request."""
    action: str = ""
    """Ends the sentence "only an admin may …"."""
    changes: Callable[[Access, Any, str], Owned] | None = None
    """Finds what the request would change. An operator must own all of it."""


READ = Need("viewer")

NEEDS: dict[type[api.Request], Need] = {
    api.Accept: Need("operator", "accept a history's levels", Access.latest_of_name),
    api.AskDeletions: READ,
    api.AskRoom: READ,
    api.Cancel: Need("operator", "cancel jobs", Access.unfinished_jobs),
    api.ChangeJobs: Need("operator", "pause or change jobs", Access.selected),
    api.EndExperiment: Need("operator", "run experiments", Access.experiment),
    api.Delete: Need("operator", "delete jobs"),  # `Survey` checks the owners, job by job.
    api.FindExperiment: READ,
    api.FindSweep: READ,
    api.ExpectGpus: Need("admin", "add or remove a node"),
    api.ForgetNode: Need("admin", "remove a node"),
    api.GetOverview: READ,
    api.GetScript: READ,
    api.GetStatus: READ,
    api.GetUsage: READ,
    api.GiveUpLaunches: Need("operator", "run experiments", Access.experiment),
    api.Glob: Need("operator", "list a node's files"),
    api.Import: Need("operator", "import logs"),
    api.KnownImports: Need("operator", "import logs"),
    api.ListAcceptances: READ,
    api.ListJobs: READ,
    api.ListNodes: READ,
    api.ListSubmissions: READ,
    api.ListSweeps: READ,
    api.OpenExperiment: Need("operator", "run experiments"),
    api.PlanDeletion: Need("operator", "delete jobs"),
    api.Reparse: Need("operator", "reparse jobs, except with --dry-run", Access.all_jobs),
    api.ReserveFiles: Need("operator", "submit jobs"),
    api.Resolve: READ,
    api.Retry: Need("operator", "retry jobs"),  # `Retrying` checks the owners, once it has chosen the jobs.
    api.SetDrained: Need("admin", "drain or resume a node"),
    api.Submit: Need("operator", "submit jobs"),
    api.SubmitTrial: Need("operator", "run experiments", Access.experiment),
    api.Unfinished: READ,
}


def _signed(request: R, name: str) -> R:
    proved: dict[str, object] = {}
    if getattr(request, "owner", None) is not None:
        proved["owner"] = name
    if origin := getattr(request, "origin", None):
        proved["origin"] = replace(origin, owner=name)
    if isinstance(request, api.Accept):
        proved["acceptance"] = replace(request.acceptance, signature=replace(request.acceptance.signature, by=name))
    return replace(request, **proved)
