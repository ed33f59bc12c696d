"""What agents and the controller tell each other, in MessagePack. Any message may be lost, late or repeated."""

from typing import Annotated, Literal

from msgspec import Meta, MsgspecError, Struct

from benchfleet_proto import FORMAT_VERSION
from benchfleet_proto.protocol import UNSTATED
from benchfleet_proto.record import Artifact, Input, KeptFolder, Reason, SetupRecord, StepRecord
from benchfleet_proto.spec import Commit, JobSpec, Origin, Params
from benchfleet_proto.telemetry import GpuTelemetry
from benchfleet_proto.topology import MAX_NETWORK_LENGTH, Topology
from benchfleet_proto.workspaces import Key

MAX_CHUNK_BYTES = 256 * 1024
QUIET_SECONDS = 5.0
"""How long a log must stand still after an unrecoverable signature before the host ends the attempt."""
KILL_GRACE_SECONDS = 3.0
"""How long a job gets between SIGTERM and SIGKILL."""

MALFORMED = (MsgspecError, UnicodeError, RecursionError)
"""What decoding a bad message may raise."""

Token = Annotated[str, Meta(pattern=r"^[0-9a-f]{16,64}\Z")]
Count = Annotated[int, Meta(ge=0, le=2**53)]

KillReason = Literal["cancelled", "hung", "peer_failed", "superseded"]
StopReason = KillReason | Literal["timeout", "stalled", "start_failed", "not_ready", "lost"]


class Gang(Struct, frozen=True):
    hosts: list[str]
    """Addresses, by rank."""
    master_port: int
    nodes: list[str] = []
    """Names, by rank."""


class ResultWords(Struct, frozen=True):
    """How the keeper, which has no parsers, picks out the result lines in a log that is past its cap."""

    lines: str
    """Texts in lower case, one a line. Every result line holds one of them."""
    blocks: str
    """Likewise for the lines that open a block of results."""


class LostRank(Struct, frozen=True, array_like=True):
    """A rank of an attempt whose node was declared lost. It may still be running there."""

    token: Token
    rank: Count


class Workspace(Struct, frozen=True, kw_only=True, omit_defaults=True):
    key: Key
    commit: Commit | None = None
    image: str | None = None
    """The image as the job names it."""
    digest: str | None = None
    """What `image` stands for. None only in the set-up that is to find that out."""
    is_setup: bool = False
    """True if the assignment makes the workspace. It then holds no GPU and no slot."""
    keep: list[Key] = []
    """The node's workspaces that waiting jobs need, so that the set-up must not evict them."""


class Assign(Struct, frozen=True, kw_only=True, tag=True):
    """Run one rank of an attempt. It holds enough to rebuild the job, should the broker lose its store."""

    token: Token
    job: Count
    submission: Count
    attempt: Count
    rank: Count = 0
    gpus: tuple[int, ...] = ()
    spec: JobSpec
    """The job, without its matrix. The agent substitutes `params` and its own variables, in one pass."""
    params: Params = {}
    origin: Origin
    gang: Gang | None = None
    workspace: Workspace | None = None
    side_by_side: Annotated[int, Meta(ge=1)] = 1
    """How many jobs of its sweep could run on the node at once, were it large enough. They share out its cores."""
    result_words: ResultWords | None = None
    """The words by which the keeper finds result lines past a log's cap. None if this job's have no such words."""
    supersedes: list[LostRank] = []
    """Lost ranks of the job's earlier attempts. They must stop before this one starts in a folder that they see."""
    heard: Count | None = None
    """The `sequence` of the agent's latest message that the controller had when it sent this."""


class Kill(Struct, frozen=True, tag=True):
    """End an attempt. One that the agent never received is reported as ended, and is refused from then on."""

    token: Token
    reason: KillReason
    quiet_at: int | None = None
    """If set, kill only once the steps' logs total this many bytes and have not grown for `QUIET_SECONDS`."""


class Forget(Struct, frozen=True, tag=True):
    """The attempt's end is stored, so its spool can go."""

    token: Token


class Resend(Struct, frozen=True, tag=True):
    """The broker lost part of a log: ship each step again from its offset."""

    token: Token
    offsets: list[Count]


class CheckHealth(Struct, frozen=True, tag=True):
    """The attempt failed: run the host's health command, then report the exit again."""

    token: Token


class Describe(Struct, frozen=True, tag=True):
    """The controller does not know this attempt: send its assignment back."""

    token: Token


class Welcome(Struct, frozen=True, tag=True):
    """The controller has this inventory, so beats can leave it out."""

    inventory_digest: str
    heartbeat_seconds: float


class Probe(Struct, frozen=True, tag=True):
    """Beat now, with the inventory."""


class Refuse(Struct, frozen=True, tag=True):
    """End all jobs and exit: another agent has this name, or the node has left or was removed."""

    reason: str


class ExpandGlob(Struct, frozen=True, tag=True):
    """List the paths that match, as a job would see them."""

    token: Token
    pattern: str


class Identify(Struct, frozen=True, tag=True):
    """Look at programs and files, as a job would see them now."""

    token: Token
    inputs: list[Input]
    path: str | None
    """The PATH that the job would inherit. None for the agent's own."""


class WriteScript(Struct, frozen=True, tag=True):
    """Write the shell script that repeats an attempt by hand."""

    token: Token
    assignment: Assign
    workdir: str | None
    cpus: str | None
    """The folder and the CPUs that the attempt had, where its record says."""


class Erase(Struct, frozen=True, tag=True):
    """Delete the node's copies of deleted jobs' output and files. It is stored until it has been answered."""

    token: Token
    kept: list[Token] = []
    """Attempts whose folders were kept."""
    lost: list[Token] = []
    """Attempts that ran there when the node was declared lost."""
    setups: list[Token] = []
    """Set-ups whose workspaces are to go."""
    files: list[Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]] = []
    """The digests of shipped files."""


Question = Erase | ExpandGlob | Identify | WriteScript
Order = Assign | Kill | Forget | Resend | CheckHealth | Describe | Question | Welcome | Probe | Refuse


class Orders(Struct, frozen=True, kw_only=True):
    """Orders for one agent, sent on `subjects.orders`. It drops those of an older epoch of the same cluster."""

    version: int = FORMAT_VERSION
    cluster: str
    epoch: int
    session: str | None
    """The agent process that they are for. None, for any, is valid only with `Probe`."""
    orders: list[Order]


class Inventory(Struct, frozen=True, kw_only=True):
    topology: Topology = Topology()
    slots: Annotated[int, Meta(ge=1)] = 1
    labels: dict[str, str] = {}
    address: str = "127.0.0.1"
    """Where the other ranks of a gang reach this host."""
    network: Annotated[str, Meta(min_length=1, max_length=MAX_NETWORK_LENGTH)] | None = None
    """The switches above the host, from wide to narrow, with `/` between them."""
    nvlink_domain: Annotated[str, Meta(min_length=1, max_length=64)] | None = None
    """The NVLink domain, such as a GB200 rack, that joins the host's GPUs to those of other hosts."""
    driver_problem: str | None = None
    """The host has GPUs, and their driver fails. It runs only jobs that ask for 0 GPUs."""
    engine: Annotated[str, Meta(max_length=32)] | None = None
    """What runs the jobs that have an `image`: podman or docker."""
    engine_problem: Annotated[str, Meta(max_length=1000)] | None = None
    """Why there is no `engine`."""
    start_drained: bool = False
    is_temporary: bool = False
    """The agent leaves by itself in the end. If it falls silent, the node is gone and not lost."""
    allocation: Annotated[str, Meta(max_length=64)] | None = None
    """The id of the Slurm job in which the agent runs."""
    is_remote: bool = False
    """`add` started the agent over ssh, so a submitting shell's paths and GPU numbers are not about this host."""
    agent_version: str = ""
    protocol: int = UNSTATED


class Condition(Struct, frozen=True, kw_only=True):
    """What can change on a host between two beats."""

    foreign: tuple[int, ...] = ()
    """GPUs on which a process outside benchfleet computes."""
    faults: dict[int, str] = {}
    """GPUs that are lost or do not answer, with the cause."""
    problem: str | None = None
    """Why the host can run nothing: a failed health command, or a full disk."""
    workspaces: frozenset[Key] = frozenset()
    """The workspaces that are ready."""
    leaving: Annotated[str, Meta(max_length=500)] | None = None
    """Why the agent wants to leave. It does so on `Refuse`, which it gets once it has no work."""


class Held(Struct, frozen=True, kw_only=True):
    token: Token
    job: Count
    attempt: Count
    gpus: tuple[int, ...] = ()
    cluster: str = ""
    """The cluster that assigned it."""
    ended: bool = False
    """Its processes are gone."""
    in_scratch: bool = False
    """It runs in its scratch folder, so its artifacts are in no other job's way."""
    is_setup: bool = False
    stands_still: bool = False
    """It is a set-up, and is stopped because measurements have all the cores."""


class GpuLoad(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The latest reading of a GPU."""

    gpu: int
    utilisation: float | None = None
    """Percent."""
    temperature: float | None = None
    """Celsius."""
    power: float | None = None
    """Watts."""
    memory_used: int | None = None


class Heartbeat(Struct, frozen=True, kw_only=True):
    """An agent's state, sent on `subjects.beats`: periodically, and after a reconnect, a probe or a change."""

    version: int = FORMAT_VERSION
    incarnation: str
    """The state folder's id and the boot id. When it changes, attempts that are missing count as lost."""
    session: str
    """Random for each agent process."""
    sequence: Count
    """Rises with every beat and report of the session, so that a stale list of attempts can be told."""
    cluster: str = ""
    epoch: Count = 0
    highest_job: Count = 0
    inventory_digest: str
    inventory: Inventory | None = None
    condition: Condition = Condition()
    disk_free: int | None = None
    attempts: list[Held] = []
    load: list[GpuLoad] = []
    seconds_left: Annotated[float, Meta(ge=0, le=2**53)] | None = None
    """How long the agent can stay, if that is limited. It is a span, so that no two clocks are compared."""
    has_joined: bool = False
    """This agent process has been welcomed before."""
    is_last: bool = False
    """The agent leaves now, whatever work it has. `condition.leaving` says why."""


OOM_KILL_NEARBY = "host.oom_kill_nearby"
"""The rule of evidence that may concern another job. It explains only a failure that nothing else does."""


class HostEvidence(Struct, frozen=True, kw_only=True):
    """Something that the host saw during an attempt. It outranks the log."""

    category: str
    rule: str
    """Such as `host.xid.79`."""
    text: str
    advice: str = ""
    gpu: int | None = None
    quarantine: bool = False
    """The GPU is unfit for further work."""


class Exit(Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    """A rank's end. Sent once its log is stored, and again with each beat until `Forget`."""

    token: Token
    steps: list[StepRecord] = []
    """One for each step of the spec, in order, with the final length of its log. Empty if nothing is known."""
    failed_step: Count | None = None
    """The step that failed the attempt, or that was running when it was stopped."""
    stop: StopReason | None = None
    """Why benchfleet ended it or could not run it. None if it ended by itself."""
    detail: str = ""
    """A sentence on `stop`, such as the program that was not found, or which timeout passed."""
    seconds: float = 0.0
    workdir: str | None = None
    evidence: list[HostEvidence] = []
    artifacts: list[Artifact] = []
    kept: KeptFolder | None = None
    warnings: list[str] = []
    telemetry: list[GpuTelemetry] = []
    disturbances: list[Reason] = []
    environment: dict[str, str | bool] = {}
    inputs: list[Input] | None = None
    setup: SetupRecord | None = None
    """The set-up that made its workspace."""
    survivors: bool = False
    """Some process outlived SIGKILL, so the GPUs cannot be given out."""
    health_unchecked: bool = False
    """The host has a health command, which `CheckHealth` would run."""
    log_blocked: bool = False
    """The broker refuses the rest of the log. Shipping goes on until `Forget`."""


class Offer(Struct, frozen=True, tag=True):
    """The answer to `Describe`."""

    assignment: Assign


class GlobResult(Struct, frozen=True, tag=True):
    """The answer to `ExpandGlob`."""

    token: Token
    paths: list[str] = []
    error: str | None = None


class Identities(Struct, frozen=True, tag=True):
    """The answer to `Identify`, in the order of its inputs. It is empty if the node could not look in time."""

    token: Token
    identities: list[str] = []


class WrittenScript(Struct, frozen=True, tag=True):
    token: Token
    text: bytes = b""
    error: str | None = None


class Erased(Struct, frozen=True, tag=True):
    """The answer to `Erase`."""

    token: Token
    in_use: list[Token] = []
    """The set-ups whose workspaces stay, since other jobs run in them."""


Answer = Erased | GlobResult | Identities | WrittenScript


class Report(Struct, frozen=True, kw_only=True):
    """What an agent has to tell besides its beats, sent on `subjects.reports`."""

    version: int = FORMAT_VERSION
    session: str
    sequence: Count
    items: list[Exit | Offer | Answer]


class FileRequest(Struct, frozen=True, kw_only=True):
    """An agent's request for part of a shipped file, sent on `subjects.fetches`. A `FileChunk` answers it."""

    version: int = FORMAT_VERSION
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
    index: Count


class FileChunk(Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    data: bytes | None
    """The chunk's bytes, or None if the broker does not have it."""


class LogChunk(Struct, frozen=True, kw_only=True):
    """A piece of a step's log, stored on `subjects.log`. Readers skip bytes that they have, and early chunks."""

    version: int = FORMAT_VERSION
    step: Count
    offset: Count
    data: bytes
    packed: bytes = b""
    """An LZ4 block that stands for `data`."""
