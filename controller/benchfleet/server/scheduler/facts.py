"""What the journal stores. Facts are decisions, not inputs, so any later release replays them to the same state.

This is a stored format: add fields with defaults, and never rename or remove one.
"""

from typing import Literal

from msgspec import Struct

from benchfleet.server.scheduler.precision import Samples
from benchfleet_proto.api import Event, IdRange, Pin
from benchfleet_proto.changes import Change
from benchfleet_proto.experiments import Experiment, LaunchOrder
from benchfleet_proto.messages import Gang, Inventory, LostRank, Workspace
from benchfleet_proto.record import AttemptRecord, JobRecord, JobState, Metric, NodeShare, Reason
from benchfleet_proto.spec import JobSpec, Origin, Params

HoldKind = Literal["drained", "quarantined"]
RetryOutcome = Literal["mended", "came_back", "other_error"]


class _Fact(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class NodeJoined(_Fact, frozen=True):
    node: str
    incarnation: str
    inventory: Inventory
    digest: str


class NodeLost(_Fact, frozen=True):
    node: str


class NodeGone(_Fact, frozen=True):
    """A node has left or was removed. A snapshot has the latest of these too."""

    node: str
    reason: str
    incarnation: str | None = None
    session: str | None = None
    """These two tell the agent that may not come back. Both are None if it may."""
    gpus_are_missed: bool = False
    """True if the fleet counts as having GPUs until the queue is empty, so that no job falls back to a CPU."""


class GpusExpected(_Fact, frozen=True):
    """Whether the fleet counts as having GPUs while it has none, since it gets them from Slurm."""

    expected: bool


class HoldChanged(_Fact, frozen=True):
    node: str
    gpu: int | None
    """The GPU's index, or None for the whole node."""
    kind: HoldKind
    reason: str | None
    """None lifts the hold."""


class Retried(Struct, frozen=True, array_like=True):
    """A job to run again, and its place in its sweep."""

    job: int
    repeat: int
    params: Params
    pin: Pin | None
    lost_ranks: list[LostRank] = []


class Submitted(_Fact, frozen=True, kw_only=True):
    """A submission was accepted. Its jobs get the ids from `id` on, in the order of `expansion.jobs_of`."""

    id: int
    count: int
    key: str
    spec: JobSpec
    origin: Origin
    at: str
    pins: list[Pin] = []
    params: Params = {}
    """The parameters of the only cell, where the spec has no matrix."""
    retry_of: int | None = None
    """As release 0.2 stored a retry: a submission of one job, which knew nothing of its sweep."""
    retried: list[Retried] = []
    """The jobs to run again. If there are any, the submission has a job for each of them, and no other."""
    sweep: int | None = None
    """The submission that the retried jobs, or the launches, belong to."""
    sweep_size: int | None = None
    """For retries: the `submission_size` of the jobs that they repeat."""
    experiment: Experiment | None = None
    """Set if it opens an experiment. It then has no job of its own."""
    launches: list[LaunchOrder] = []
    """A trial of the experiment `sweep`: its only jobs, which run back to back."""
    family: int | None = None
    """The earlier submission that it resumes or retries, and with which it shares `max_parallel` and `same_node`."""
    side_by_side: int = 1
    """How many jobs of the sweep could run on one node at once, were it large enough."""
    allowed_gpus: dict[str, tuple[int, ...]] | None = None
    """The GPUs of each node that the submitting shell's visibility variables leave."""
    skipped: list[IdRange] = []
    """Positions that make no job, because `reused` jobs answer for them."""
    reused: list[IdRange] = []
    reused_outcomes: dict[JobState, int] | None = None
    """Of a resumed sweep: how those of the reused jobs had ended that had."""
    bound: dict[str, str] = {}
    """The node that each `same_node` group is on already."""
    samples: dict[str, Samples] = {}
    """By cell: what the reused jobs measured, where `precision` decides on repeats."""
    digests: dict[str, str] = {}
    """What each image's tag stood for in the sweep that it resumes or retries."""

    @property
    def retries(self) -> list[tuple[int, int]]:
        """Each of its jobs that is a retry, with the job that it repeats."""
        repeated = [self.retry_of] if self.retry_of else [retried.job for retried in self.retried]
        return list(enumerate(repeated, self.id))

    def retry_of_job(self, job: int) -> int | None:
        return self.retried[job - self.id].job if self.retried else self.retry_of


class RepeatAdded(_Fact, frozen=True):
    """A cell is not precise enough yet, so its next spare repeat becomes a job."""

    submission: int
    cell: str


class AttemptStarted(_Fact, frozen=True):
    job: int
    record: AttemptRecord
    gang: Gang | None = None


class RankFailed(_Fact, frozen=True):
    """The first failure in a gang. The other ranks are to be ended."""

    job: int
    rank: int


class RankLost(_Fact, frozen=True):
    job: int
    rank: int
    detail: str


class Ending(Struct, frozen=True, omit_defaults=True):
    state: JobState
    at: str
    reason: Reason | None = None
    metrics: list[Metric] = []
    warnings: list[str] = []
    environment: dict[str, object] = {}


class AttemptEnded(_Fact, frozen=True):
    job: int
    record: AttemptRecord
    ending: Ending | None = None
    """How the job ended, or None if it is queued again after `backoff` seconds."""
    backoff: float = 0.0


class JobsEnded(_Fact, frozen=True):
    """Jobs ended while they waited: they were cancelled, timed out, can run nowhere, or their set-up failed."""

    jobs: list[IdRange]
    ending: Ending
    failed_setup: AttemptRecord | None = None
    """It becomes the last attempt of each."""


class SetupStarted(_Fact, frozen=True, kw_only=True):
    """A node is to make a workspace. It stands alone, since the job for which it is started may end before it."""

    job: int
    family: int
    spec: JobSpec
    params: Params
    origin: Origin
    workspace: Workspace
    record: AttemptRecord


class SetupEnded(_Fact, frozen=True):
    token: str
    digest: str | None = None
    """What the image's tag stands for from now on, if the set-up was to find that out."""


class FailureNoted(_Fact, frozen=True):
    """After `AttemptEnded`: the job's retry is part of the sample for this error, or is held until that is in."""

    job: int
    lesson: str
    held: Ending | None = None
    """For a held retry: how the job ends if it is never retried. The reason is given then."""


class RetryCounted(_Fact, frozen=True):
    """Before `AttemptEnded`: what became of a retry in a sample."""

    job: int
    outcome: RetryOutcome


class RetriesReleased(_Fact, frozen=True):
    """Held jobs of one submission are queued again after all."""

    jobs: list[int]
    reason: Reason
    as_sample: bool = True


class RetriesDropped(_Fact, frozen=True):
    """Held jobs of one submission fail without a retry."""

    jobs: list[int]
    reason: Reason
    at: str


class CancelAsked(_Fact, frozen=True):
    """A running job was cancelled. It ends when its processes have."""

    job: int
    by: str


class JobsChanged(_Fact, frozen=True):
    """Unfinished jobs, and repeats that `precision` may yet add, were paused, unpaused or given another priority."""

    jobs: list[IdRange]
    change: Change
    by: str


class LimitChanged(_Fact, frozen=True):
    submission: int
    max_parallel: int
    side_by_side: int


class SweepChanged(_Fact, frozen=True):
    """All that has been changed in a whole sweep or experiment, for its later retries and trials to inherit."""

    sweep: int
    change: Change
    by: str


class Finished(_Fact, frozen=True, kw_only=True):
    """A submission's end that has yet to be announced: in a snapshot, or as an experiment's driver reports it."""

    submission: int
    name: str
    owner: str
    outcomes: dict[JobState, int]
    after_result: int
    """The number of the result that must be in its stream first."""
    awaited: list[IdRange] = []
    """Of a resumed sweep: the reused jobs that have yet to end, and its own id while any of its own have."""
    reused: int = 0
    sweep: int | None = None
    key: str | None = None
    """Keeps a report that is sent again from being announced again."""


class FinishesAnnounced(_Fact, frozen=True):
    """The submissions that had ended with this result, or an earlier one, are announced."""

    after_result: int


class NoticeDue(_Fact, frozen=True):
    """An event is to be posted to the webhook, by this controller or a later one."""

    event: Event


class NoticeDone(_Fact, frozen=True):
    """The webhook has taken the event, or it was given up."""

    event: Event


class IdsSkipped(_Fact, frozen=True):
    """Ids up to this one were in use before the broker lost them."""

    last: int


class AttemptClaimed(_Fact, frozen=True):
    """An attempt that the broker lost has been dealt with, and must not be adopted again."""

    token: str


class Counters(_Fact, frozen=True, kw_only=True):
    """Opens a snapshot."""

    next_id: int
    results: int
    submissions: int
    """How many results and submissions were published before those that this snapshot holds as unpublished."""
    keys: dict[str, int] = {}
    skipped_ids: list[IdRange] = []
    claimed: list[str] = []


class LiveSubmission(_Fact, frozen=True):
    """In a snapshot: a submission, and those of its jobs that have not ended."""

    submitted: Submitted
    jobs: list[IdRange]
    bound: dict[str, str] = {}
    spare: list[IdRange] = []
    follows: list[NodeShare] = []
    outcomes: dict[JobState, int] | None = None
    """How its other jobs have ended. Earlier releases did not count that."""
    digests: dict[str, str] = {}
    samples: dict[str, Samples] = {}


class Lesson(Struct, omit_defaults=True):
    """What retries have done against one error in one submission."""

    failures: int = 0
    """How many jobs have failed with it."""
    latest: int = 0
    """The job that did so last."""
    sampled: int = 0
    dropped: int = 0
    retries: int = 0
    came_back: int = 0
    mended: int = 0
    is_starved: bool = False
    """True once a job of the sample has failed while it waited for a place."""
    pending: set[int] = set()
    """The jobs of the sample that have not ended."""
    held: dict[int, Ending] = {}
    """The jobs that wait for the sample, oldest first."""
    nodes: set[str] = set()
    """The node on which the error was seen, or two of them."""
    gpu_models: set[str] = set()
    """The GPU models on which it was seen."""
    covered: list[int] = []
    """Hashes of the parameter values and places that the sample has tried lately."""
    recent: list[int] = []
    """The latest jobs of the sample."""


class LessonsLearned(_Fact, frozen=True):
    """In a snapshot, before `EarlierAttempts`: a submission's lessons, and hashes of its cells that have succeeded."""

    submission: int
    lessons: dict[str, Lesson]
    passed: list[int] = []


class EarlierAttempts(_Fact, frozen=True):
    """In a snapshot: the ended attempts of a job that has not ended."""

    job: int
    records: list[AttemptRecord]


class Cooldown(_Fact, frozen=True):
    """In a snapshot: GPUs that rest after an attempt. Elsewhere in the journal, `AttemptEnded` implies it."""

    job: int
    token: str
    node: str
    gpus: tuple[int, ...]
    since: str
    seconds: float
    owner: str = ""


class Unpublished(_Fact, frozen=True):
    """A result or a submission that has yet to reach its stream: in a snapshot, or an imported job's result."""

    result: JobRecord | None = None
    submitted: Submitted | None = None


Fact = (
    NodeJoined
    | NodeLost
    | NodeGone
    | GpusExpected
    | HoldChanged
    | Submitted
    | RepeatAdded
    | AttemptStarted
    | RankFailed
    | RankLost
    | AttemptEnded
    | JobsEnded
    | SetupStarted
    | SetupEnded
    | FailureNoted
    | RetryCounted
    | RetriesReleased
    | RetriesDropped
    | CancelAsked
    | JobsChanged
    | LimitChanged
    | SweepChanged
    | Finished
    | FinishesAnnounced
    | NoticeDue
    | NoticeDone
    | IdsSkipped
    | AttemptClaimed
    | Counters
    | LiveSubmission
    | LessonsLearned
    | EarlierAttempts
    | Cooldown
    | Unpublished
)
