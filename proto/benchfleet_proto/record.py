"""The job record: what `--json` prints and what subscribers receive. Programs rely on these names.

The text under each field is its description in the published schema.
"""

import time
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from benchfleet_proto import FORMAT_VERSION
from benchfleet_proto.categories import Action
from benchfleet_proto.spec import MetricPattern, Params
from benchfleet_proto.telemetry import GpuTelemetry

MAX_RECORD_BYTES = 512 * 1024
BUILTIN_TOOL = "benchfleet"
"""The `tool` of the metrics that no job printed: time, memory and energy."""

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
FINAL_STATES: tuple[JobState, ...] = ("succeeded", "failed", "cancelled")
StepState = Literal["succeeded", "failed", "stopped", "skipped", "not_run"]


class Reason(Struct, frozen=True):
    """Why something was decided: a stable code for programs, and a sentence for people."""

    code: str
    """A word that stays the same between releases, such as `permanent`."""
    text: str
    """The same as a sentence. Its wording may change."""


class Diagnosis(Struct, frozen=True, kw_only=True):
    category: str
    """The kind of failure, such as `gpu_oom` or `user_error`."""
    action: Action
    """What that category calls for. The attempt's `decision` says what was done."""
    rule: str | None = None
    """The id of the rule that named the category, if one did."""
    evidence: str | None = None
    """The text that showed the failure, usually a line of the log."""
    line: int | None = None
    """The number of that line in the log, from 1."""
    signals: dict[str, int] = {}
    """How many lines pointed to each category."""
    advice: str = ""
    """What to try. It may be empty."""
    rank: int | None = None
    """The rank that showed the failure, if that is known."""
    step: str | None = None
    """The name of the step that showed the failure, if that is known."""


class Metric(Struct, frozen=True, kw_only=True):
    name: str
    """What was measured, such as `tg128`."""
    value: float | None
    """The measurement, in `unit`. Null stands for NaN or infinity, which JSON cannot hold."""
    stdev: float | None = None
    """The standard deviation, in `unit`, if the tool reported one."""
    unit: str = ""
    """The unit of `value`, such as `t/s`. Empty if it has none."""
    better: Literal["higher", "lower"] | None = None
    """Which direction is an improvement. Null if that is not known."""
    labels: dict[str, str] = {}
    """What tells this row from the job's others of the same name, such as a message size."""
    tool: str | None = None
    """The parser that read it. `benchfleet` marks what no job printed: time, memory and energy."""
    step: str | None = None
    """The name of the step that it came from. Null for a measure of the whole attempt."""
    partial: bool = False
    """True if the value is no sample, as its attempt or its step did not succeed, or its log has a hole."""

    @property
    def is_own(self) -> bool:
        """True if the job reported this metric itself. benchfleet measures others, such as wall time and memory."""
        return self.tool != BUILTIN_TOOL


class StepRecord(Struct, frozen=True, kw_only=True):
    name: str
    """The step's name in the job file. A job of one command has the step `main`."""
    state: StepState
    """How it ended. `stopped`: by benchfleet. `skipped`: by `when` or `ranks`. `not_run`: the attempt ended first."""
    rank: int = 0
    """The position of its node in the attempt's `nodes`, from 0."""
    exit_code: int | None = None
    """Its command's exit code, or 128 + N after signal N. Null if there is none."""
    seconds: float = 0.0
    """How long it ran, in seconds of wall time."""
    peak_memory: int | None = None
    """The most host memory that it held, in bytes. Null if that was not measured."""
    log_bytes: int = 0
    """The length of the stored log, in bytes."""
    dropped_bytes: int = 0
    """Bytes left out of the middle of the log, because of its cap or a full disk."""
    has_hole: bool = False
    """Results may be missing from the log. A log past its cap has no hole while its result lines are kept."""


class NodeShare(Struct, frozen=True, kw_only=True):
    """What one rank of an attempt was given."""

    node: str
    """The node's name."""
    gpus: tuple[int, ...] = ()
    """The indexes of the GPUs, as `benchfleet nodes` numbers them."""
    gpu_model: str | None = None
    """The model of those GPUs. Null if it was given none."""
    worst_link: str | None = None
    """The slowest link between two of those GPUs, such as `NV12` or `SYS`."""
    simulated: bool = False
    """True if the node's GPUs are simulated."""
    network: str | None = None
    """The node's place in the network at the time, from wide to narrow: `dc1/spine2/leaf7`."""
    nvlink_domain: str | None = None
    """The NVLink domain that the node shared with others, as `<cluster UUID>.<clique id>`."""


class Artifact(Struct, frozen=True, kw_only=True):
    """A file that was brought back."""

    path: str
    """Its path, relative to the folder that the job ran in."""
    size: int
    """Its size, in bytes."""
    sha256: str
    """The SHA-256 of its content, in hex."""
    rank: int = 0
    """The rank that wrote it."""
    executable: bool = False
    """True if it could be run as a program."""


class KeptFolder(Struct, frozen=True, kw_only=True):
    """A scratch folder that stays on its node, as the attempt failed or wrote files that were not brought back."""

    node: str
    """The name of the node that has it."""
    path: str
    """Its path on that node."""
    rank: int = 0
    """The rank that ran in it."""
    size: int = 0
    """The size of its files, in bytes."""
    uncollected: int = 0
    """How many of its files were neither shipped nor brought back."""
    names: list[str] = []
    """The names of the first few uncollected files."""


WRITTEN = "written"
"""Stands for the identity of a file that changed while the attempt ran, and so is taken for one of its outputs."""
LACKED = "lacked"
"""Stands for the identity of something that a failed step said it could not open. The name is that line of its log."""


class Input(Struct, frozen=True, omit_defaults=True):
    """A program or a file that an attempt's commands name. `--resume` reuses a job only while all are unchanged."""

    name: str
    """An absolute path or glob, or the bare name of a program."""
    identity: str = ""
    """Its resolved path, size and time. Empty if it is not there."""
    is_program: bool = False
    """True if a command runs it, and false if it is only named."""
    path: str = "$PATH"
    """Where a bare name is looked for. `$PATH` stands for what the job inherits."""
    may_be_output: bool = False
    """It changed while the attempt ran, and it is not known by whom. Its identity is the one that it was left with."""


class SetupRecord(Struct, frozen=True, kw_only=True):
    """The making of a workspace on one node."""

    node: str
    """The node's name."""
    token: str
    """It names the set-up's log in the log stream."""
    job: int
    """The job for which it was started."""
    started_at: str
    """When it started, in UTC, such as 2026-01-05T10:00:00.000Z."""
    seconds: float | None = None
    """How long it took, less the time that it stood still for measurements. Null while it runs."""
    steps: list[StepRecord] = []
    """Some of `pull`, `checkout` and `setup`."""


class AttemptRecord(Struct, frozen=True, kw_only=True):
    number: int
    """Which try at the job this is, from 1."""
    token: str
    """Random. It names the attempt on the bus and in the log stream."""
    nodes: list[NodeShare]
    """Its nodes and their GPUs, in the order of the ranks."""
    started_at: str
    """When the controller started it, in UTC, such as 2026-01-05T10:00:00.000Z."""
    ended_at: str | None = None
    """When it ended, in UTC. Null while it runs."""
    exit_code: int | None = None
    """0, or the exit code of the step that failed: 128 + N after signal N. Null if there is none."""
    diagnosis: Diagnosis | None = None
    """Why it failed. Null unless it did."""
    workdir: str | None = None
    """The folder that its commands ran in."""
    steps: list[StepRecord] = []
    """Each step on each rank, once the attempt has ended."""
    metrics: list[Metric] = []
    """Rows of an attempt that was retried. The last attempt's are the job's."""
    telemetry: list[GpuTelemetry] = []
    """What each of its GPUs did meanwhile."""
    disturbances: list[Reason] = []
    """What may have skewed the measurement, with codes such as `thermal_throttling` and `foreign_process`."""
    artifacts: list[Artifact] = []
    """The files that were brought back. `benchfleet artifacts` saves them."""
    kept: list[KeptFolder] = []
    """Its scratch folders that stay on their nodes."""
    lost_ranks: list[int] = []
    """The ranks whose node was declared lost, so that nobody saw them end."""
    inputs: list[Input] | None = None
    """The programs and files that rank 0's commands named. Null where they were not recorded."""
    setups: list[SetupRecord] = []
    """The set-up of each rank's workspace. If one failed, it has the attempt's `token`, and no step ran."""
    placement: Reason | None = None
    """Why it got these nodes and GPUs."""
    decision: Reason | None = None
    """Why it was or was not retried."""
    free: bool = False
    """True if the host was at fault, so that the attempt does not count against `max_attempts`."""

    @property
    def failed_on(self) -> NodeShare:
        """The share of the rank that showed the failure."""
        return self.nodes[(self.diagnosis and self.diagnosis.rank) or 0]

    @property
    def failed_in_setup(self) -> bool:
        return any(setup.token == self.token for setup in self.setups)


class Reparsed(Struct, frozen=True, kw_only=True):
    """How `reparse` last read a job's logs."""

    at: str
    """When the logs were read, in UTC, such as 2026-01-05T10:00:00.000Z."""
    metrics: dict[str, MetricPattern] = {}
    """The patterns that stand in for the `[metrics]` that the job was submitted with."""
    earlier: dict[str, MetricPattern] = {}
    """Patterns that those leave out, and that are still read, so that their values stay."""
    published_state: JobState
    """The state in the result that subscribers were given."""


class JobRecord(Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    """The version of the record's format. New fields do not raise it."""
    id: int
    """The job's number, which no other job of the cluster has."""
    submission: int
    """The id of the first job that was submitted with it. A retry has that of the job that it repeats."""
    submission_size: int | None = None
    """How many jobs that submission has, not counting retries and reused jobs. With `precision`: how many so far.

    Null in an experiment, in a retry under `precision`, and in the records of earlier releases.
    """
    name: str
    """The name that it shares with the rest of its submission, and with earlier runs of the same."""
    owner: str
    """Who submitted it. A personal login proves this. Under a shared one, it is the name that the client gave."""
    state: JobState
    """`queued` or `running`, and then one of the three final states."""
    params: Params = {}
    """Its cell of the matrix: the value of each key."""
    repeat: int = 1
    """Which repeat of its cell this is, from 1."""
    command: str | list[str] | None = None
    """The command, as written in the job file. Null for a job of several steps."""
    step_names: list[str] = []
    """The names of its steps, in order."""
    submitted_at: str | None = None
    """When the controller accepted it, in UTC, such as 2026-01-05T10:00:00.000Z."""
    ended_at: str | None = None
    """When it reached its final state, in UTC. Null until then."""
    retry_of: int | None = None
    """The id of the job that `benchfleet retry` made it from, if any."""
    trial: int | None = None
    """In an experiment: the first of the jobs that run back to back with it. `submission` is the experiment's id."""
    imported_from: str | None = None
    """The log file that `import` made it from."""
    reason: Reason | None = None
    """Why it waits, or why it ended without success."""
    setups: list[SetupRecord] = []
    """The running set-ups that a queued job waits for."""
    attempts: list[AttemptRecord] = []
    """Each try at the job, the oldest first."""
    metrics: list[Metric] = []
    """What the last attempt measured."""
    warnings: list[str] = []
    """Sentences on what disturbed the run, or is missing from this record."""
    environment: dict[str, object] = {}
    """What the job ran on, as a flat table. A tool may add keys, such as `<tool>.build`."""
    reparsed: Reparsed | None = None
    """How `benchfleet reparse` last changed the record. Always null in a published result."""


def timestamp(unix_seconds: float) -> str:
    seconds, milliseconds = divmod(int(unix_seconds * 1000), 1000)
    return f"{_whole_seconds(seconds)}.{milliseconds:03}Z"


@lru_cache(maxsize=1)
def _whole_seconds(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
