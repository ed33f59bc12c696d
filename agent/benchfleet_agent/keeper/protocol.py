"""What the agent and a keeper say to each other: lines of JSON on a Unix socket, each with a `type`.

    agent to keeper    start {plan, record}    stop {token, reason, detail, quiet_at}    quit {detail}
    keeper to agent    hello {version, tokens}    output {token, lengths}    ended {token, outcome}    disk_full

Only the agent that started a keeper sends it `start`, so plans are free to change. The other messages and the outcome
cross upgrades: they may gain fields and types, which readers skip, and any other change raises `VERSION`.
"""

from typing import TypedDict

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
    timeout: float | None
    background: bool
    ready: str | None
    ready_timeout: float
    may_fail: bool
    always: bool


class Plan(TypedDict):
    token: str
    mark: int
    """Step N's processes carry `mark + N`."""
    steps: list[StepPlan]
    wrapper: list[str]
    workdir: str
    timeout: float | None
    stall_timeout: float | None
    cpus: list[int] | None
    user: User | None
    secrets: list[str]
    """The values to mask."""
    max_log_bytes: int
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


class Outcome(TypedDict, total=False):
    steps: list[StepOutcome]
    failed_step: int | None
    stop: str | None
    detail: str
    seconds: float
    survivors: bool
    oom_kills: int
    disk_error: str | None
