"""Jobs that have not ended, with their submissions and running attempts."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from benchfleet.server.scheduler.facts import Ending, SetupStarted, Submitted
from benchfleet.server.scheduler.lessons import Lessons
from benchfleet.server.scheduler.needs import Need
from benchfleet.server.scheduler.precision import Samples, cell_key
from benchfleet.server.scheduler.recipes import Recipe, named_digest
from benchfleet.server.scheduler.turns import Spot, spots_of
from benchfleet_proto.job_secrets import secrets_of_job
from benchfleet_proto.masked_records import masked_record
from benchfleet_proto.matrix import pinned_params
from benchfleet_proto.messages import Assign, Exit, Gang, KillReason, LostRank, ResultWords, Workspace
from benchfleet_proto.record import AttemptRecord, JobRecord, JobState, NodeShare, Reason
from benchfleet_proto.spec import JobSpec, Params
from benchfleet_proto.workspaces import commit_of


@dataclass(slots=True, eq=False)
class Family:
    """A sweep with its retries and resumptions, which share its `max_parallel` and its `same_node` groups."""

    id: int
    members: set["Submission"] = field(default_factory=set)
    """The submissions that still have unfinished jobs."""
    running: int = 0
    bound: dict[str, str] = field(default_factory=dict)
    """The node of each `same_node` group. `Queue.bind` changes it."""
    digests: dict[str, str] = field(default_factory=dict)
    """What each image's tag stands for."""

    def digest_of(self, recipe: Recipe) -> str | None:
        return recipe.image and (named_digest(recipe.image) or self.digests.get(recipe.image))

    def key_of(self, recipe: Recipe) -> str:
        return recipe.key(self.digest_of(recipe))


@dataclass(slots=True)
class Cell:
    """One combination of a matrix's values, in a sweep whose `precision` decides on repeats."""

    samples: Samples
    unfinished: int = 0
    spare: deque["Job"] = field(default_factory=deque)
    """Repeats that have an id, and become jobs only if they are needed."""


@dataclass(slots=True, eq=False)
class Submission:
    submitted: Submitted
    spec: JobSpec
    """The spec without its matrix, as agents get it."""
    family: Family
    group_needs: dict[str, frozenset[Need]] = field(default_factory=dict)
    cells: dict[str, Cell] = field(default_factory=dict)
    """Empty unless `precision` decides on repeats."""
    followers: dict[int, "Job"] = field(default_factory=dict)
    """In a trial: the jobs that wait, outside the queue, for the one before them to end."""
    follows: list[NodeShare] = field(default_factory=list)
    """In a trial: where the job that ended last ran."""
    recipes: dict[Recipe, None] = field(default_factory=dict)
    unfinished: int = 0
    running: set["Attempt"] = field(default_factory=set)
    succeeded_on: Counter[str] = field(default_factory=Counter)
    failed_on: dict[str, set[str]] = field(default_factory=dict)
    """The nodes on which each category was seen."""
    printed_by: dict[str, set[str]] = field(default_factory=dict)
    """The steps that have been seen to print each declared metric."""
    lessons: Lessons = field(default_factory=Lessons)
    outcomes: Counter[JobState] = field(default_factory=Counter)
    """How its jobs have ended so far."""
    is_counted: bool = True
    """False while `outcomes` lacks the jobs that ended under an earlier release."""
    is_changed: bool = False
    """True once any of its jobs has been paused or given another priority."""

    @property
    def size(self) -> int | None:
        """The records' `submission_size`."""
        if self.submitted.sweep or self.submitted.retry_of:
            return self.submitted.sweep_size
        return self.outcomes.total() + self.unfinished if self.cells else self.submitted.count

    def spare_jobs(self) -> Iterator["Job"]:
        return (job for cell in self.cells.values() for job in cell.spare)

    @property
    def is_at_parallel_limit(self) -> bool:
        return self.spec.max_parallel is not None and self.family.running >= self.spec.max_parallel


class Job(Struct, eq=False):
    id: int
    submission: Submission
    spec: JobSpec
    params: Params
    repeat: int
    need: Need
    group: str | None
    earlier: tuple[AttemptRecord, ...] = ()
    attempt: "Attempt | None" = None
    cell: Cell | None = None
    """None unless `precision` decides on repeats."""
    placed: Counter[object] | None = None
    """How often its cell has run on each node, and on each set of GPUs. The cell's repeats share it."""
    paused_by: str | None = None
    unpaused_at: float = -math.inf

    @property
    def spots(self) -> list[Spot]:
        origin = self.submission.submitted.origin
        return spots_of(self.spec, origin, self.id, self.params, self.need.pin) if self.spec.artifacts else []

    @property
    def lost_ranks(self) -> list[LostRank]:
        """The ranks that were given up as lost, in its earlier attempts and in the job that it is a retry of."""
        submitted = self.submission.submitted
        inherited = submitted.retried[self.id - submitted.id].lost_ranks if submitted.retried else []
        return inherited + [LostRank(past.token, rank) for past in self.earlier for rank in past.lost_ranks]

    @property
    def next_attempt(self) -> int:
        return self.earlier[-1].number + 1 if self.earlier else 1

    @property
    def workspace(self) -> Workspace | None:
        if (recipe := self.need.recipe) is None:
            return None
        digest = self.submission.family.digest_of(recipe)
        commit = commit_of(self.spec, self.params)
        return Workspace(key=recipe.key(digest), commit=commit, image=recipe.image, digest=digest)

    @property
    def builds(self) -> dict[str, "Job"]:
        """The workspaces that must be ready before it starts, by key, each with the job that it is for.

        Those of its whole trial count, or a build would come between two launches that are to be compared.
        """
        jobs = (self, *self.submission.followers.values())
        return {self.submission.family.key_of(job.need.recipe): job for job in jobs if job.need.recipe}

    @property
    def cell_key(self) -> str:
        return cell_key(pinned_params(self.params, self.need.pin))

    def record(self, reason: Reason | None = None) -> JobRecord:
        record = self._record("running" if self.attempt else "queued", reason)
        return self._masked(replace(record, attempts=[*self.earlier, self.attempt.record]) if self.attempt else record)

    def result(self, ending: Ending) -> JobRecord:
        record = replace(
            self._record(ending.state, ending.reason),
            ended_at=ending.at,
            metrics=ending.metrics,
            warnings=ending.warnings,
            environment=ending.environment | self._source_facts() if ending.environment else {},
        )
        return self._masked(record)

    def _source_facts(self) -> dict[str, object]:
        """What `history` needs to put commits in order, and to write a `bisect` command."""
        spec, origin = self.submission.submitted.spec, self.submission.submitted.origin
        if spec.source is None or (commit := commit_of(spec, self.params)) is None:
            return {}
        found = {
            "git_time": commit.time,
            "git_depth": commit.depth,
            "git_rev": spec.source.rev,
            "job_file": origin.job_file,
            "job_flags": origin.job_flags,
        }
        return {key: value for key, value in found.items() if value is not None}

    def _masked(self, record: JobRecord) -> JobRecord:
        """The record with secrets masked. Most jobs hold no secret and quote no error, and are spared the work."""
        secrets = secrets_of_job(self.spec, self.params)
        quotes_errors = record.warnings or any(attempt.diagnosis for attempt in self.earlier)
        return masked_record(record, secrets) if secrets or quotes_errors else record

    def _record(self, state: JobState, reason: Reason | None) -> JobRecord:
        submitted, steps = self.submission.submitted, self.spec.steps
        return JobRecord(
            id=self.id,
            submission=submitted.sweep or submitted.id,
            submission_size=self.submission.size,
            name=self.spec.name,
            owner=submitted.origin.owner,
            state=state,
            params=pinned_params(self.params, self.need.pin),
            repeat=self.repeat,
            command=steps[0].command if len(steps) == 1 else None,
            step_names=[step.name for step in steps],
            submitted_at=submitted.at,
            retry_of=submitted.retry_of_job(self.id),
            trial=submitted.id if submitted.launches else None,
            reason=reason,
            attempts=list(self.earlier),
        )


class Attempt(Struct, eq=False):
    job: Job
    token: str
    record: AttemptRecord
    gang: Gang | None
    started: float
    cancelled_by: str | None = None
    exits: dict[int, Exit] = {}
    """Each ended rank's report, in rank order once all are in. Agents repeat them, so only losses are journalled."""
    lost: set[int] = set()
    first_failure: int | None = None
    quiet_at: dict[int, int] = {}
    """By rank: the log offset at which silence means a hang."""
    setup: SetupStarted | None = None
    """Set if this is a set-up. Its `job` is then a stand-in that is in no queue."""

    @property
    def kill_reason(self) -> KillReason | None:
        if self.cancelled_by is not None:
            return "cancelled"
        return "peer_failed" if self.first_failure is not None else None

    def rank_on(self, node: str) -> int | None:
        """The rank on that node, if any. One that was given up as lost does not count: it cannot change the job."""
        for rank, share in enumerate(self.record.nodes):
            if share.node == node and rank not in self.lost:
                return rank
        return None

    def assignment(self, rank: int, result_words: ResultWords | None, heard: int) -> Assign:
        job = self.job
        return Assign(
            token=self.token,
            job=job.id,
            submission=job.submission.submitted.id,
            attempt=self.record.number,
            rank=rank,
            gpus=self.record.nodes[rank].gpus,
            spec=job.spec,
            params=job.params,
            origin=job.submission.submitted.origin,
            gang=self.gang,
            workspace=self.setup.workspace if self.setup else job.workspace,
            side_by_side=job.submission.submitted.side_by_side,
            result_words=result_words,
            supersedes=job.lost_ranks,
            heard=heard,
        )
