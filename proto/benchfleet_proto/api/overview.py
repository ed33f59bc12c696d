"""What the dashboard and `history` ask about sweeps."""

from typing import Annotated

from msgspec import Meta, Struct

from benchfleet_proto.api.base import Id, IdRange, Key, Request
from benchfleet_proto.experiments import Kind
from benchfleet_proto.record import JobState, Reason


class GetOverview(Request, frozen=True, kw_only=True):
    pass


class QueueLine(Struct, frozen=True, kw_only=True):
    """Waiting jobs with equal needs. Every field but `count` describes the first of them."""

    job: int
    name: str
    owner: str
    priority: int
    count: int
    reason: Reason | None


class SweepProgress(Struct, frozen=True, kw_only=True):
    submission: int
    kind: Kind | None
    """Set if it is an experiment."""
    running_among: list[IdRange]
    """Ids of its own, among which are all its running jobs."""
    name: str
    owner: str
    submitted_at: str
    queued: int
    running: int
    paused: int = 0
    """How many of the queued jobs are paused."""
    ended: int
    outcomes: dict[JobState, int]
    """Ended jobs by state. They add up to less than `ended` while earlier results are still being counted."""
    first_failures: list[int]


class Overview(Struct, frozen=True, kw_only=True):
    queued: int
    running: int
    lines: list[QueueLine]
    """The first few lines of the queue, which has `line_count` in all."""
    line_count: int
    sweeps: list[SweepProgress]
    """The latest submissions, and the oldest that are unfinished."""
    unfinished_sweeps: int
    deletion_changes: int = 0
    """Grows when a deletion begins or ends, after which nothing that was read earlier may be shown."""


class ListSweeps(Request, frozen=True, kw_only=True):
    """Answered with the `SweepProgress` of the next few sweeps and experiments, the newest first."""

    before: Id | None = None


class FindSweep(Request, frozen=True, kw_only=True):
    """Answered with a list of one `SweepProgress` if the selector is a name or a submission, and else of none."""

    selector: str
    owner: Key


class ListSubmissions(Request, frozen=True, kw_only=True):
    """Answered with the ranges of ids of each, newest first. Its own come first, and then those of its retries."""

    name: str
    limit: Annotated[int, Meta(ge=1, le=1000)]
