"""The job record: what `--json` prints and what subscribers receive. Programs rely on these names."""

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
"""`stopped`: ended by benchfleet. `skipped`: by `when` or `ranks`. `not_run`: the attempt ended before it."""


class Reason(Struct, frozen=True):
    """Why something was decided: a stable code for programs, and a sentence for people."""

    code: str
    text: str


class Diagnosis(Struct, frozen=True, kw_only=True):
    category: str
    action: Action
    rule: str | None = None
    evidence: str | None = None
    line: int | None = None
    signals: dict[str, int] = {}
    """How many lines pointed to each category."""
    advice: str = ""
    rank: int | None = None
    step: str | None = None


class Metric(Struct, frozen=True, kw_only=True):
    name: str
    value: float | None
    """None stands for NaN or infinity, which JSON cannot hold."""
    stdev: float | None = None
    unit: str = ""
    better: Literal["higher", "lower"] | None = None
    labels: dict[str, str] = {}
    tool: str | None = None
    step: str | None = None
    partial: bool = False
    """True if the value is no sample, as its attempt or its step did not succeed, or its log has a hole."""

    @property
    def is_own(self) -> bool:
        """True if the job reported this metric itself. benchfleet measures others, such as wall time and memory."""
        return self.tool != BUILTIN_TOOL


class StepRecord(Struct, frozen=True, kw_only=True):
    name: str
    state: StepState
    rank: int = 0
    exit_code: int | None = None
    seconds: float = 0.0
    peak_memory: int | None = None
    log_bytes: int = 0
    """The length of the stored log."""
    dropped_bytes: int = 0
    """Output left out of the middle of the log, because of its cap or a full disk."""
    has_hole: bool = False
    """Results may be missing from the log. A log past its cap has no hole while its result lines are kept."""


class NodeShare(Struct, frozen=True, kw_only=True):
    """What one rank of an attempt was given."""

    node: str
    gpus: tuple[int, ...] = ()
    gpu_model: str | None = None
    worst_link: str | None = None
    simulated: bool = False
    network: str | None = None
    """The node's place in the network at the time, from wide to narrow: `dc1/spine2/leaf7`."""
    nvlink_domain: str | None = None
    """The NVLink domain that the node shared with others, as `<cluster UUID>.<clique id>`."""


class Artifact(Struct, frozen=True, kw_only=True):
    """A file that was brought back."""

    path: str
    size: int
    sha256: str
    rank: int = 0
    executable: bool = False


class KeptFolder(Struct, frozen=True, kw_only=True):
    """A scratch folder that stays on its node, as the attempt failed or wrote files that were not brought back."""

    node: str
    path: str
    rank: int = 0
    size: int = 0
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
    path: str = "$PATH"
    """Where a bare name is looked for. `$PATH` stands for what the job inherits."""
    may_be_output: bool = False
    """It changed while the attempt ran, and it is not known by whom. Its identity is the one that it was left with."""


class SetupRecord(Struct, frozen=True, kw_only=True):
    """The making of a workspace on one node."""

    node: str
    token: str
    """It names the set-up's log in the log stream."""
    job: int
    """The job for which it was started."""
    started_at: str
    seconds: float | None = None
    """None while it runs. The time that it stood still for measurements is not counted."""
    steps: list[StepRecord] = []
    """Some of `pull`, `checkout` and `setup`."""


class AttemptRecord(Struct, frozen=True, kw_only=True):
    number: int
    token: str
    """Random. It names the attempt on the bus and in the log stream."""
    nodes: list[NodeShare]
    started_at: str
    ended_at: str | None = None
    exit_code: int | None = None
    diagnosis: Diagnosis | None = None
    workdir: str | None = None
    steps: list[StepRecord] = []
    metrics: list[Metric] = []
    """Rows of an attempt that was retried. The last attempt's are the job's."""
    telemetry: list[GpuTelemetry] = []
    disturbances: list[Reason] = []
    """What may have skewed the measurement. The codes are in `telemetry.DISTURBANCES`."""
    artifacts: list[Artifact] = []
    kept: list[KeptFolder] = []
    lost_ranks: list[int] = []
    """The ranks whose node was declared lost, so that nobody saw them end."""
    inputs: list[Input] | None = None
    """The programs and files that rank 0's commands named. None where they were not recorded."""
    setups: list[SetupRecord] = []
    """The set-up of each rank's workspace. If one failed, it has the attempt's `token`, and no step ran."""
    placement: Reason | None = None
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
    metrics: dict[str, MetricPattern] = {}
    """The patterns that stand in for the `[metrics]` that the job was submitted with."""
    earlier: dict[str, MetricPattern] = {}
    """Patterns that those leave out, and that are still read, so that their values stay."""
    published_state: JobState
    """The state in the result that subscribers were given."""


class JobRecord(Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    id: int
    submission: int
    """The id of the first job that was submitted with it. A retry has that of the job that it repeats."""
    submission_size: int | None = None
    """How many jobs that submission has, not counting retries and reused jobs. With `precision`: how many so far.

    None in an experiment, in a retry under `precision`, and in the records of earlier releases.
    """
    name: str
    owner: str
    state: JobState
    params: Params = {}
    repeat: int = 1
    """Which repeat of its cell this is, from 1."""
    command: str | list[str] | None = None
    """As written in the spec. None for a job of several steps."""
    step_names: list[str] = []
    submitted_at: str | None = None
    ended_at: str | None = None
    retry_of: int | None = None
    trial: int | None = None
    """In an experiment: the first of the jobs that run back to back with it. `submission` is the experiment's id."""
    imported_from: str | None = None
    """The log file that `import` made it from."""
    reason: Reason | None = None
    """Why it waits, or why it ended without success."""
    setups: list[SetupRecord] = []
    """The running set-ups that a queued job waits for."""
    attempts: list[AttemptRecord] = []
    metrics: list[Metric] = []
    warnings: list[str] = []
    environment: dict[str, object] = {}
    """What the job ran on, as a flat table. The keys are in `telemetry.ENVIRONMENT_KEYS`."""
    reparsed: Reparsed | None = None


def timestamp(unix_seconds: float) -> str:
    seconds, milliseconds = divmod(int(unix_seconds * 1000), 1000)
    return f"{_whole_seconds(seconds)}.{milliseconds:03}Z"


@lru_cache(maxsize=1)
def _whole_seconds(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
