"""What clients ask the controller, and what it answers, in JSON. Every request is safe to send twice."""

from functools import cache
from typing import Annotated, Any, Generic, Literal, TypeVar

from msgspec import Meta, Struct, json

from benchfleet_proto import FORMAT_VERSION
from benchfleet_proto.acceptances import Acceptance
from benchfleet_proto.errors import AccessError, InputError
from benchfleet_proto.experiments import MAX_LAUNCHES_PER_TRIAL, Experiment, Kind, LaunchOrder
from benchfleet_proto.protocol import PROTOCOL, check_reply
from benchfleet_proto.record import JobRecord, JobState, Reason
from benchfleet_proto.spec import (
    MAX_ATTEMPTS,
    NAME_PATTERN,
    Bytes,
    Commit,
    Condition,
    JobSpec,
    MetricPattern,
    Origin,
    Params,
)
from benchfleet_proto.topology import Gpu

NodeState = Literal["ready", "draining", "unhealthy", "lost"]
GpuState = Literal["free", "busy", "foreign", "drained", "quarantined", "unhealthy", "lost"]
Id = Annotated[int, Meta(ge=0, le=2**53)]
IdRange = tuple[Id, Id]
"""The first and the last id."""
Key = Annotated[str, Meta(min_length=1, max_length=128)]

T = TypeVar("T")


class Request(Struct, frozen=True, kw_only=True, tag_field="request"):
    """A request. Its tag is not in `type`, where release 0.2 looks, so that no controller of 0.2 can act on it."""

    version: int = FORMAT_VERSION
    protocol: int = PROTOCOL


class Reply(Struct, Generic[T], frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    protocol: int = PROTOCOL
    value: T | None = None
    error: str | None = None
    denied: bool = False
    """True if the error is that the caller's role does not allow the request."""


def read_reply(body: bytes, answer: type[T]) -> T:
    """The value in the controller's reply. Raises `InputError` or `AccessError` if the request was refused."""
    check_reply(body)
    reply: Reply[T] = _reply_decoder(answer).decode(body)  # type: ignore[arg-type]
    if reply.value is None:
        raise (AccessError if reply.denied else InputError)(reply.error or "the controller gave no answer")
    return reply.value


@cache
def _reply_decoder(answer: Any) -> "json.Decoder[Any]":
    return json.Decoder(Reply[answer])


class Submit(Request, frozen=True, kw_only=True):
    key: Key
    """Random for each submission, so that sending it again makes no second one."""
    spec: JobSpec
    origin: Origin
    dry_run: bool = False
    resume: bool = False
    rerun: Condition = {}
    """With `resume`: cells that run whatever came before."""


class OpenExperiment(Request, frozen=True, kw_only=True):
    """Answered with an `ExperimentView`. It makes no job."""

    key: Key
    spec: JobSpec
    origin: Origin
    experiment: Experiment
    sample: Params
    """Any one of its cells, with which the spec is checked. The matrix may be too large to list."""


class FindExperiment(Request, frozen=True, kw_only=True):
    """Answered with a list of at most one `ExperimentView`: by id, or the owner's latest of that name and kind."""

    id: Id | None = None
    name: str = ""
    kind: Kind | None = None
    owner: str | None = None


class ExperimentView(Struct, frozen=True, kw_only=True):
    id: int
    """The submission that all its jobs belong to."""
    experiment: Experiment
    spec: JobSpec
    origin: Origin
    jobs: list[IdRange] = []


class SubmitTrial(Request, frozen=True, kw_only=True):
    """Answered with a receipt. The jobs run in this order, each on the GPUs that the one before has just left."""

    key: Key
    experiment: Id
    launches: Annotated[list[LaunchOrder], Meta(min_length=1, max_length=MAX_LAUNCHES_PER_TRIAL)]
    commits: dict[str, Commit] = {}
    digests: dict[str, str] = {}
    """What each image's tag has stood for in the experiment so far."""
    max_attempts: Annotated[int, Meta(ge=1, le=MAX_ATTEMPTS)]


class AskRoom(Request, frozen=True, kw_only=True):
    """Answered with the `Room` for an experiment's cell."""

    experiment: Id
    params: Params


class Room(Struct, frozen=True):
    jobs: int
    """About how many such jobs could start now."""
    nodes: int
    """On how many nodes."""
    most_gpus: int | None = None
    """The most GPUs that a cell could have on each of its nodes. None if no known node could run this one."""


class GiveUpLaunches(Request, frozen=True, kw_only=True):
    """Fails those of an experiment's jobs that no known node could run. Answered with their ranges."""

    experiment: Id
    ranges: list[IdRange]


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


class Cancel(Request, frozen=True, kw_only=True):
    """Answered with the ranges of ids that were still unfinished."""

    ranges: list[IdRange]
    owner: Key


class ListNodes(Request, frozen=True, kw_only=True):
    after: str = ""


class GpuView(Gpu, frozen=True, kw_only=True):
    state: GpuState = "free"
    job: int | None = None
    reason: str | None = None
    utilisation: float | None = None
    """Percent. These four are from the node's latest heartbeat."""
    temperature: float | None = None
    """Degrees Celsius."""
    power: float | None = None
    """Watts."""
    memory_used: int | None = None


class NodeView(Struct, frozen=True, kw_only=True):
    """A line of `nodes --json`."""

    name: str
    state: NodeState
    reason: str | None = None
    gpus: list[GpuView] = []
    links: tuple[tuple[str, ...], ...] = ()
    no_peer_access: tuple[tuple[int, int], ...] = ()
    simulated: bool = False
    slots: int = 1
    jobs: list[int] = []
    labels: dict[str, str] = {}
    engine: str | None = None
    """What runs the jobs that have an `image`: podman or docker."""
    address: str = ""
    network: str | None = None
    """Its place in the network, from wide to narrow: `dc1/spine2/leaf7`."""
    nvlink_domain: str | None = None
    """The NVLink domain that it shares with other nodes, as `<cluster UUID>.<clique id>`."""
    disk_free: int | None = None
    allocation: str | None = None
    """The id of the Slurm job in which its agent runs."""
    seconds_left: float | None = None
    """How long its agent can stay, if that is limited."""
    agent_version: str = ""
    protocol: int = PROTOCOL
    """The agent's protocol number. If it is not the controller's, the node is unhealthy and gets no new jobs."""


class NodePage(Struct, frozen=True):
    nodes: list[NodeView]
    more: bool


class SetDrained(Request, frozen=True, kw_only=True):
    """Drain or resume a node or a GPU, and answer with the node. Resuming also lifts a quarantine."""

    node: str
    gpu: int | None = None
    drained: bool
    reason: Annotated[str, Meta(max_length=500)] = ""


class ForgetNode(Request, frozen=True, kw_only=True):
    """Take a node out of the fleet, and tell its agent to exit. Answered with `Forgotten`."""

    node: str
    owner: Key


class Forgotten(Struct, frozen=True, kw_only=True):
    node: str
    was_heard: bool = False
    """True if its agent was connected, and so has been told to exit."""
    moved: list[int] = []
    """The jobs that were running there, and run again elsewhere at no cost."""
    cancelled: list[IdRange] = []
    """The waiting jobs that could run nowhere else."""


class GetStatus(Request, frozen=True, kw_only=True):
    pass


class Status(Struct, frozen=True, kw_only=True):
    controller_version: str
    cluster: str
    epoch: int
    jobs: dict[JobState, int]
    """How many jobs are queued, and how many running."""
    nodes_heard: list[str]
    """Nodes that have sent a beat to this controller and are not lost."""
    dropped_messages: int
    unpublished: int = 0
    """Results that are in the journal, and not yet in their stream."""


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


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """JSON on `benchfleet.events.<event>`, followed by `.<job id>` where it is about one job. Events are not stored."""

    version: int
    event: str
    time: str
    job: int | None = None
    submission: int | None = None
    name: str | None = None
    count: int | None = None
    attempt: int | None = None
    state: str | None = None
    category: str | None = None
    node: str | None = None
    gpus: tuple[int, ...] | None = None
    reason: Reason | None = None


QuickRequest = (
    Submit
    | OpenExperiment
    | FindExperiment
    | SubmitTrial
    | AskRoom
    | GiveUpLaunches
    | KnownImports
    | Import
    | Resolve
    | ListJobs
    | Unfinished
    | Cancel
    | ListNodes
    | SetDrained
    | ForgetNode
    | GetStatus
    | GetOverview
    | ListSweeps
    | FindSweep
    | ListSubmissions
)
AnyRequest = QuickRequest | ReserveFiles | Glob | Retry | Reparse | Accept | ListAcceptances
