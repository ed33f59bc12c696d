"""What a user asks for, in its stored form: durations in seconds, sizes in bytes, one spelling of everything.

This is the one declaration of a job's keys. Each field is a key of job files, and its type says how it is read, what
the published schema allows, and whether `--resume` counts it as part of the job's definition.
"""

from enum import Enum, auto
from typing import Annotated, Literal, NamedTuple, get_args

from msgspec import Meta, Struct

from benchfleet_proto.categories import DEFAULT_ACTIONS, Action

MAX_JOBS_PER_SUBMISSION = 1_000_000
MAX_SPEC_BYTES = 512 * 1024
MAX_STEPS = 100
MAX_GANG_NODES = 256
MAX_ATTEMPTS = 100
MAX_ADAPTIVE_REPEATS = 1000
MAX_WORKSPACES_PER_SUBMISSION = 1000
NAME_PATTERN = r"^[A-Za-z0-9._-]{1,128}\Z"


class Written(Enum):
    """How a job file writes a key, where the stored type alone does not tell."""

    WORD = auto()
    """Text that is not empty, without spaces at its ends."""
    NAME = auto()
    COMMAND = auto()
    ARGUMENTS = auto()
    DURATION = auto()
    DURATION_OR_ZERO = auto()
    SIZE = auto()
    GPUS = auto()
    REPEAT = auto()
    MATRIX = auto()
    NEVER = auto()
    """It is no key of job files: the field is worked out from other keys."""


class OneOf(NamedTuple):
    """The words that a job file may write for a key, where they are not those of a `Literal`."""

    words: tuple[str, ...]
    aliases: tuple[tuple[str, str], ...] = ()


class Resume(Enum):
    """Why a key is no part of the job's definition. A change of any key without this mark makes `--resume` rerun."""

    IGNORED = auto()
    """It decides when or how often a cell runs, or what is copied, and not what comes of it."""
    STRICTNESS = auto()
    """It decides only failures. After a change, successes are reused and failures run again."""
    APART = auto()
    """It is compared on its own, cell by cell."""


Scalar = str | int | float | bool
Param = Scalar | list[Scalar]
Params = dict[str, Param]
Condition = dict[str, list[Scalar]]
"""Holds for a cell when each key has one of its listed values."""
Word = Annotated[str, Written.WORD]
Seconds = Annotated[float, Meta(gt=0, le=1e9), Written.DURATION]
TimeLimit = Annotated[Seconds | None, Resume.STRICTNESS]
Bytes = Annotated[int, Meta(ge=0), Written.SIZE]
GpuCount = Annotated[int, Meta(ge=0, le=1024)]
Command = Annotated[Annotated[str, Meta(min_length=1)] | Annotated[list[str], Meta(min_length=1)], Written.COMMAND]
ObjectId = Annotated[str, Meta(pattern=r"^([0-9a-f]{40}|[0-9a-f]{64})\Z")]
LinkLimit = Literal["nvlink", "switch", "socket", "any"]
FailureCategory = Annotated[str, OneOf(tuple(name for name in DEFAULT_ACTIONS if name != "none"))]
FailureAction = Annotated[Action, OneOf(tuple(name for name in get_args(Action) if name != "none"))]


class Step(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: Word
    command: Command
    """A string runs under `sh`; a list runs as it is."""
    timeout: TimeLimit = None
    env: dict[str, str] = {}
    background: bool = False
    ready: Word | None = None
    """A URL that answers 2xx once a background step is ready for the next."""
    ready_timeout: Annotated[Seconds, Resume.STRICTNESS] = 600.0
    when: Condition = {}
    ranks: Literal["all", "first", "others"] = "all"
    on_error: Literal["stop", "continue"] = "stop"
    always: bool = False


class Resources(Struct, frozen=True, kw_only=True, omit_defaults=True):
    gpus: Annotated[GpuCount | str | None, Written.GPUS] = None
    """The fewest that will do on each node, or `${key}`. None: 1 if any known node has GPUs, else 0."""
    prefer_gpus: Annotated[GpuCount | str | None, Written.NEVER] = None
    vram: Bytes = 0
    total_vram: Bytes = 0
    gpu_model: Word | None = None
    vendor: Literal["nvidia", "amd"] | None = None
    on: tuple[Word, ...] = ()
    labels: dict[str, str] = {}
    disk: Bytes = 0
    link: Annotated[LinkLimit, OneOf(get_args(LinkLimit), aliases=(("xgmi", "nvlink"),))] = "any"
    nodes: Annotated[int, Meta(ge=1, le=MAX_GANG_NODES)] = 1
    near: bool = False
    """A gang waits for nodes under one switch, or in one NVLink domain."""
    same_node: Annotated[tuple[Word, ...], Resume.IGNORED] = ()
    exclusive: bool = False
    each: Literal["node", "gpu", "pair", "node_pair"] | None = None
    expect: Annotated[Annotated[int, Meta(ge=1)] | None, Resume.IGNORED] = None
    pin_cpus: bool = True
    on_drained: Annotated[bool, Resume.IGNORED] = False


class Override(Struct, frozen=True, kw_only=True):
    """One entry of a matrix's `set`."""

    where: Condition
    values: Params


class Matrix(Struct, frozen=True, kw_only=True, omit_defaults=True):
    axes: dict[str, list[Params]] = {}
    """For each axis, the parameters that each of its values sets. Globs are already expanded."""
    exclude: list[Condition] = []
    overrides: list[Override] = []


class MetricPattern(Struct, frozen=True, kw_only=True, omit_defaults=True):
    pattern: str
    """The regular expression that finds the value in a line of the log."""
    unit: str = ""
    """The value's unit. Empty if it has none."""
    better: Literal["higher", "lower"] | None = None
    """Which direction is an improvement, if the job file says."""


class Check(Struct, frozen=True, kw_only=True, omit_defaults=True):
    metric: Word
    step: Word | None = None
    labels: dict[str, str] = {}
    reduce: Literal["min", "max", "mean", "median", "sum", "first", "last"] | None = None
    against: Word | float | None = None
    abs: float | None = None
    rel: float | None = None
    min: float | None = None
    max: float | None = None
    if_missing: Literal["fail", "skip"] = "fail"
    on_fail: Literal["fail", "warn"] = "fail"


class RuleSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A diagnosis rule that a job brings."""

    id: Word
    pattern: str
    category: Annotated[str, OneOf(tuple(DEFAULT_ACTIONS))]
    example: str | None = None
    advice: str = ""
    strength: Annotated[str, OneOf(("specific", "generic", "consequence", "weak", "aftermath"))] = "specific"
    unrecoverable: bool = False


class ShippedFile(Struct, frozen=True, kw_only=True, omit_defaults=True):
    path: str
    size: Bytes
    sha256: str
    executable: bool = False
    modified_ns: Annotated[Annotated[int, Meta(ge=0)] | None, Resume.IGNORED] = None
    """Its modification time, which `make` goes by."""


class Source(Struct, frozen=True, kw_only=True, omit_defaults=True):
    git: Word
    """A URL, or a path from the job file's folder."""
    rev: Word = "HEAD"


class Commit(Struct, frozen=True):
    """What a revision stood for when the job was submitted."""

    id: ObjectId
    manifest: ShippedFile
    """The file that holds its `workspaces.Manifest`."""
    time: int | None = None
    """When it was committed, in seconds since 1970."""
    depth: int | None = None
    """How many commits lead up to it, itself included. None in a shallow clone."""


class Precision(Struct, frozen=True, kw_only=True):
    """When to stop repeating a cell before `repeat` is reached."""

    least: Annotated[int, Meta(ge=2)]
    half_width: Annotated[float, Meta(gt=0, lt=1)]
    """Half the width of the 95% confidence interval of each metric's mean, as a share of that mean."""


class JobSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: Annotated[str, Meta(pattern=NAME_PATTERN), Written.NAME, Resume.IGNORED]
    steps: Annotated[list[Step], Meta(min_length=1, max_length=MAX_STEPS)]
    """A job with one `command` has one step, named `main`."""
    wrapper: Annotated[list[str], Written.ARGUMENTS] = []
    source: Annotated[Source | None, Resume.APART] = None
    commits: Annotated[dict[str, Commit], Written.NEVER, Resume.APART] = {}
    """What `source` came to when it was submitted, by `workspaces.revision_of` each cell."""
    setup: Command | None = None
    setup_timeout: Annotated[Seconds, Resume.STRICTNESS] = 7200.0
    image: Word | None = None
    mounts: list[Word] = []
    terminal: bool = False
    timeout: TimeLimit = None
    queue_timeout: Annotated[Seconds | None, Resume.IGNORED] = None
    stall_timeout: TimeLimit = None
    cooldown: Annotated[float, Meta(ge=0, le=1e9), Written.DURATION_OR_ZERO, Resume.IGNORED] = 0.0
    repeat: Annotated[int, Meta(ge=1, le=MAX_JOBS_PER_SUBMISSION), Written.REPEAT, Resume.IGNORED] = 1
    precision: Annotated[Precision | None, Written.NEVER, Resume.IGNORED] = None
    on_disturbed: Annotated[Literal["warn", "repeat"], Resume.IGNORED] = "warn"
    priority: Annotated[int, Meta(ge=-1_000_000, le=1_000_000), Resume.IGNORED] = 0
    max_attempts: Annotated[int, Meta(ge=1, le=MAX_ATTEMPTS), Resume.IGNORED] = 3
    max_parallel: Annotated[Annotated[int, Meta(ge=1)] | None, Resume.IGNORED] = None
    path: list[Word] = []
    workdir: Word | None = None
    env: Annotated[dict[str, str], Resume.APART] = {}
    secrets: list[Word] = []
    files: Annotated[list[Word], Resume.IGNORED] = []
    """Paths or globs to ship to the node, relative to the job file's folder, which only the submitter knows."""
    shipped: Annotated[list[ShippedFile], Written.NEVER] = []
    """What `files` came to when it was submitted."""
    artifacts: Annotated[list[Word], Resume.IGNORED] = []
    """Paths or globs to bring back, relative to the folder that the job runs in."""
    matrix: Annotated[Matrix | None, Written.MATRIX, Resume.APART] = None
    resources: Resources = Resources()
    metrics: dict[str, MetricPattern] = {}
    checks: list[Check] = []
    rules: Annotated[list[RuleSpec], Resume.STRICTNESS] = []
    actions: Annotated[dict[FailureCategory, FailureAction], Resume.STRICTNESS] = {}


class Origin(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Who submitted, and from where."""

    owner: Annotated[str, Meta(min_length=1, max_length=128)]
    folder: str | None = None
    home_of_folder: Annotated[str, Meta(max_length=64)] | None = None
    """The hosts on which the folder must exist: those with this `hosts.home_of`, or `hosts.EVERY_NODE`."""
    git_commit: Annotated[str, Meta(max_length=64)] | None = None
    """The commit that is checked out in the folder that `files` were shipped from."""
    git_dirty: bool | None = None
    job_file: Annotated[str, Meta(max_length=4096)] | None = None
    """The path of a job file that has a `source`, as the submitter wrote it."""
    job_flags: str | None = None
    """The flags that changed how that file ran, such as `--gpus 4`, as words for a shell. They hold no secret."""
    search_env: dict[str, str] = {}
    """PATH and its kin from the submitting shell. Sent only to the local cluster, which shares its files."""
    tuning_env: dict[str, str] = {}
    """The submitting shell's variables that tune libraries, such as OMP_NUM_THREADS. The job's `env` outranks them."""
    local_tuning: tuple[str, ...] = ()
    """Those of `tuning_env` that name a path or an address of the submitter's host. Added hosts leave them out."""
    visibility_env: dict[str, str] = {}
    """CUDA_VISIBLE_DEVICES and its kin from the submitting shell. Sent only to the local cluster."""

    @property
    def behaviour_env(self) -> dict[str, str]:
        """The shell's variables that change what a program does. PATH and the like only choose the program."""
        names = ("LD_LIBRARY_PATH", "PYTHONPATH", "PYENV_VERSION")
        return {name: self.search_env[name] for name in names if name in self.search_env} | self.tuning_env


def marks_of(hint: object) -> tuple[object, ...]:
    """What `Annotated` adds to a field's type: its bounds, and the marks above."""
    return getattr(hint, "__metadata__", ())


def steps_with_setup(spec: JobSpec) -> list[Step]:
    return [*spec.steps, Step(name="setup", command=spec.setup)] if spec.setup else spec.steps


def uses_submitters_folder(spec: JobSpec) -> bool:
    """Whether the job runs in or below the folder that it was submitted from, on a node that has that folder."""
    elsewhere = ("/", "~", "${BENCHFLEET_SCRATCH}", "${BENCHFLEET_SOURCE}")
    return not (spec.files or spec.shipped or (spec.workdir or "").startswith(elsewhere))


def param_text(value: Param) -> str:
    """A parameter as it appears in a command, a variable or a table."""
    if isinstance(value, list):
        return " ".join(map(param_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def holds(condition: Condition, params: Params) -> bool:
    # Compared as text, so that `--set fa=1` and `fa = 1` name the same cell.
    return all(key in params and param_text(params[key]) in map(param_text, texts) for key, texts in condition.items())
