"""Requests about nodes and the controller."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from benchfleet_proto.api.base import IdRange, Key, Request
from benchfleet_proto.protocol import PROTOCOL
from benchfleet_proto.record import JobState
from benchfleet_proto.topology import Gpu

NodeState = Literal["ready", "draining", "unhealthy", "lost"]
GpuState = Literal["free", "busy", "foreign", "drained", "quarantined", "unhealthy", "lost"]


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


class ExpectGpus(Request, frozen=True, kw_only=True):
    """Say whether GPU nodes come and go, so that no job falls back to a CPU while there is none. Answered with true."""

    expected: bool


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
