"""Requests that submit, find and change jobs."""
# ruff: noqa: RUF012  (msgspec copies a mutable default for each message)

from typing import Annotated, Literal

from msgspec import Meta, Struct

from benchfleet_proto.acceptances import Acceptance
from benchfleet_proto.api.base import Id, IdRange, Key, Request
from benchfleet_proto.changes import Change
from benchfleet_proto.record import JobRecord
from benchfleet_proto.spec import (
    NAME_PATTERN,
    Bytes,
    Condition,
    JobSpec,
    MetricPattern,
    Origin,
)
from benchfleet_proto.usage import Grouping


class Submit(Request, frozen=True, kw_only=True):
    key: Key
    """Random for each submission, so that sending it again makes no second one."""
    spec: JobSpec
    origin: Origin
    dry_run: bool = False
    resume: bool = False
    rerun: Condition = {}
    """With `resume`: cells that run whatever came before."""


class ReserveFiles(Request, frozen=True, kw_only=True):
    """Answered, once there is room for them, with the digests that the client must upload."""

    sizes: dict[str, Bytes]
    """The size of each file, by its SHA-256."""


class Glob(Request, frozen=True, kw_only=True):
    """Answered with the paths that match on the first node that `node` matches."""

    node: str
    pattern: Annotated[str, Meta(max_length=4096)]


class KnownImports(Request, frozen=True, kw_only=True):
    """Answered with those of the attempts' tokens that were imported before."""

    tokens: list[str]


class Import(Request, frozen=True, kw_only=True):
    """Answered with the ranges of ids of everything imported under the name."""

    name: Annotated[str, Meta(pattern=NAME_PATTERN)]
    owner: Key
    records: list[JobRecord]


class Reparse(Request, frozen=True, kw_only=True):
    """Answered with a page of the first jobs after `after`, whose logs have then been read again."""

    key: Key
    ranges: list[IdRange]
    after: Id = 0
    metrics: dict[str, MetricPattern] | None = None
    """None: each job's own patterns."""
    dry_run: bool = False


class Reparsing(Struct, frozen=True):
    """What `reparse` did to one job."""

    record: JobRecord
    outcome: Literal["changed", "unchanged", "skipped"]
    note: str = ""
    """Why it was skipped, how its state has changed, or which pattern matched nothing."""


class ReparsePage(Struct, frozen=True):
    jobs: list[Reparsing]
    """Empty once there are no more."""


class Accept(Request, frozen=True, kw_only=True):
    """Answered with the number under which it is stored."""

    key: Key
    name: Annotated[str, Meta(pattern=NAME_PATTERN)]
    acceptance: Acceptance


class ListAcceptances(Request, frozen=True, kw_only=True):
    """Answered with a page of a name's acceptances after a number, each with its own. It is empty at the end."""

    name: Annotated[str, Meta(pattern=NAME_PATTERN)]
    after: Id = 0


class Retry(Request, frozen=True, kw_only=True):
    """Answered with a receipt for the new jobs, whose `reused` are the retries that were under way already."""

    key: Key
    selectors: list[str]
    owner: Key
    successes_too: bool = False


class Pin(Struct, frozen=True):
    """Where a job of `each` must run."""

    node: str
    gpus: tuple[int, ...] | None = None
    partner: str | None = None
    """The other node of a `node_pair`."""

    @property
    def nodes(self) -> tuple[str, ...]:
        return (self.node,) if self.partner is None else (self.node, self.partner)


class Receipt(Struct, frozen=True, kw_only=True):
    submission: int
    count: int
    """The jobs' ids run from `submission` to `submission + count - 1`."""
    reused: list[IdRange] = []
    """Earlier jobs that stand for some of its cells."""
    warnings: list[str] = []
    """Why no known node can run some of the jobs."""
    notes: list[str] = []
    """What else the submitter should know, such as why earlier jobs were not reused."""
    is_retry: bool = False
    """True if the new jobs repeat earlier ones, and so belong to those jobs' sweeps."""
    pins: list[Pin] = []
    skipped: list[IdRange] = []
    """The positions of the cells that earlier jobs stand for. Like `pins`, it is set only for a dry run."""

    @property
    def ids(self) -> range:
        return range(self.submission, self.submission + self.count)


class Resolve(Request, frozen=True, kw_only=True):
    """Answered with the ranges of ids that the selectors stand for."""

    selectors: list[str]
    owner: Key
    own_names_only: bool = False
    latest_only: bool = False
    """Leave out the retried jobs of a name or a submission, so that only their latest retries stand."""


class ListJobs(Request, frozen=True, kw_only=True):
    ranges: list[IdRange] | None = None
    """The ids to list. Without them: every job, or the latest `recent`."""
    recent: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    after: Id = 0
    name: str | None = None
    """With no `ranges`: the finished jobs of every submission of this name."""
    since: str | None = None
    """With no `ranges`: start at the first job that ended at this timestamp or later."""


class JobPage(Struct, frozen=True):
    records: list[JobRecord]
    more: bool


class Unfinished(Request, frozen=True, kw_only=True):
    ranges: list[IdRange]


class Progress(Struct, frozen=True):
    unfinished: list[IdRange]
    running: int
    retried: int
    """Unfinished jobs that have had a failed attempt, and are not `held`."""
    held: int = 0
    """Jobs that have failed, and whose retry waits for a sample of other jobs' retries."""
    paused: int = 0


class Cancel(Request, frozen=True, kw_only=True):
    """Answered with the ranges of ids that were still unfinished."""

    ranges: list[IdRange]
    owner: Key


class ChangeJobs(Request, frozen=True, kw_only=True):
    """Pauses, unpauses or changes jobs. Answered with `Changed`."""

    selectors: list[str]
    owner: Key
    change: Change


class GetUsage(Request, frozen=True, kw_only=True):
    """Answered with a list of `Usage`."""

    since: Annotated[float, Meta(ge=0, le=2**38)] = 0.0
    """Seconds since 1970."""
    by: Grouping = "owner"


class GetScript(Request, frozen=True, kw_only=True):
    """Answered with the bytes of a shell script that repeats an attempt: by default, the last."""

    job: Id
    attempt: int | None = None
    rank: int = 0
