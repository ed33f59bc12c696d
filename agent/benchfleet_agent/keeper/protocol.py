"""What the agent and a keeper say to each other: lines of JSON on a Unix socket, each with a `type`.

    agent to keeper    start {plan, record, stop_mark, folders}    stop {token, reason, detail, quiet_at}
                       confine {token, cpus}    quit {detail}    end_with_agent
    keeper to agent    hello {version, tokens}    output {token, lengths}    ended {token, outcome}    disk_full

Only the agent that started a keeper sends it `start`, so plans are free to change. A `start` leaves out the fields of
the plan that are the same as in the one before. The other messages and the outcome cross upgrades: they may gain fields
and types, which readers skip, and any other change raises `VERSION`.
"""

from typing import NotRequired, TypedDict

VERSION = 1
KILL_GRACE_SECONDS = 3.0
QUIET_SECONDS = 5.0

Variables = dict[str, str | None]
"""Changes to the keeper's own environment. None unsets."""


class User(TypedDict):
    uid: int
    gid: int
    groups: list[int]


class StepPlan(TypedDict):
    name: str
    skip: bool
    argv: list[str]
    env: Variables
    stdin: str
    is_wrapped: bool
    settings: str
    """For a step in the job's own container: the shell code that sets its variables and its folder there."""
    starts_over: bool
    """True for a pull. Stopped, it would keep the engine's locks from a measurement, so its children are ended."""
    folders: list[str]
    """The folders of the job's `path` that must exist when the step starts."""
    timeout: float | None
    background: bool
    ready: str | None
    ready_timeout: float
    may_fail: bool
    always: bool


class ContainerPlan(TypedDict):
    start: list[str]
    remove: list[str]
    sources: list[str]
    """The host's paths that the job's `mounts` name."""


class Plan(TypedDict):
    token: str
    mark: int
    """Step N's processes carry `mark + N`."""
    steps: list[StepPlan]
    env: Variables
    """Set over each step's own, so that the repeats of a job can share their `steps`."""
    wrapper: list[str]
    container: ContainerPlan | None
    workdir: str
    terminal: bool
    timeout: float | None
    stall_timeout: float | None
    cpus: list[int] | None
    oom_score: int
    """Its processes' `oom_score_adj`, by which the kernel's log tells whose process was killed."""
    user: User | None
    secrets: list[str]
    """The values to mask, beside whatever looks like a secret."""
    max_log_bytes: int
    result_words: tuple[str, str] | None
    """The fields of `ResultWords`."""
    error: str | None
    """Why the attempt cannot start."""


class StepOutcome(TypedDict):
    name: str
    state: str
    exit_code: int | None
    seconds: float
    peak_memory: int | None
    log_bytes: int
    dropped_bytes: int
    has_hole: NotRequired[bool]
    unmarked_bytes: NotRequired[int]
    """How many of `dropped_bytes` are missing from the log's end, where the disk had no room for a marker."""


class Outcome(TypedDict, total=False):
    steps: list[StepOutcome]
    failed_step: int | None
    stop: str | None
    detail: str
    seconds: float
    survivors: bool
    oom_kills: int
    oom_kills_nearby: int
    """How many kills for memory may have hit either this attempt or another."""
    disk_error: str | None
    lacks_path_folder: bool
    lacks_mount: bool
    engine_error: str
    """What the engine printed when it could not start the container."""


def is_wrapped(plan: Plan) -> bool:
    """Whether the attempt's processes may be in a container, where their mark may show only in their variables."""
    return bool(plan["wrapper"] or plan["container"])
