"""Nodes, what occupies them, and an index of them by what they have free."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from msgspec import Struct

from benchfleet.server.placement import Chooser, chooser_for
from benchfleet.server.scheduler.facts import HoldKind, NodeGone
from benchfleet.server.scheduler.holdings import Holdings
from benchfleet.server.scheduler.jobs import Attempt, Job
from benchfleet.server.scheduler.network import Location, Network
from benchfleet.server.scheduler.queue import Line
from benchfleet_proto.messages import Condition, GpuLoad, Inventory
from benchfleet_proto.protocol import mismatch
from benchfleet_proto.topology import Gpu

MAX_CACHED_PATTERNS = 1000
MAX_GONE_REMEMBERED = 4096
SUSPECT_AFTER_JOBS = 3
"""How many different jobs must point to a node or a GPU before it is suspected."""


class Tenant(Struct, frozen=True):
    """What takes up a slot: a rank, a cooldown, or an attempt that is no longer wanted but has not ended."""

    job: int
    gpus: tuple[int, ...]
    exclusive: bool = False
    ends_by: float = math.inf
    owner: str = ""
    """Whose share it counts towards. Empty for an attempt that is no longer wanted."""
    kept: int = 0
    """How many GPUs it keeps from others."""


class Reservation(Struct, frozen=True):
    line: Line
    gpus: frozenset[int]
    starts_by: float


@dataclass(slots=True, eq=False)
class Node:
    name: str
    incarnation: str
    inventory: Inventory
    digest: str
    chooser: Chooser = field(init=False)
    gpus: dict[int, Gpu] = field(init=False)
    location: Location = field(init=False)
    lost: bool = False
    holds: dict[HoldKind, dict[int | None, str]] = field(default_factory=lambda: {"drained": {}, "quarantined": {}})
    tenants: dict[str, Tenant] = field(default_factory=dict)
    strays: set[str] = field(default_factory=set)
    unclaimed: dict[str, bool] = field(default_factory=dict)
    """Attempts that the agent was asked to describe, and whether this cluster assigned them."""
    reservation: Reservation | None = None
    setup: Attempt | None = None
    """The set-up that runs here. There is one at a time, since a build uses every core that it is given."""
    setup_stands_still: bool = False
    setup_has_its_turn: bool = False
    """True once the set-up has stood still for too long. No job starts here until it has ended."""

    session: str | None = None
    """The session of the node's agent, or None until this controller hears from it."""
    sequence: int = 0
    heard: float = 0.0
    overdue: bool = False
    """True once it has missed beats. It gets no new work, which would probably only wait for its loss."""
    condition: Condition = field(default_factory=Condition)
    disk_free: int | None = None
    ends_by: float = math.inf
    """When its agent must leave, by the controller's clock."""
    load: list[GpuLoad] = field(default_factory=list)
    contenders: dict[str, float] = field(default_factory=dict)
    """Other agents that claim this name, and since when."""

    quick_failures: dict[int | None, set[int]] = field(default_factory=dict)
    """For each GPU, and the node: jobs that failed on it at once, since its last success."""
    pauses: dict[int | None, int] = field(default_factory=dict)
    paused: set[int | None] = field(default_factory=set)
    strikes: dict[int | None, set[int]] = field(default_factory=dict)
    """For each GPU, and the node: jobs that failed on it and passed elsewhere."""

    sound: frozenset[int] = frozenset()
    """GPUs that are neither quarantined nor faulty."""
    usable: frozenset[int] = frozenset()
    """Sound GPUs that are neither drained nor in use by a process outside benchfleet."""
    kind: tuple[Hashable, ...] | None = None
    """A key that is equal for nodes that differ only in what they run. None while the node is out of service."""
    taken: frozenset[int] = frozenset()
    has_room: bool = False
    spare: int = -1
    """How many sound GPUs are not taken, or -1 if there is no room."""
    place: tuple[int, Hashable] | None = None
    """The level and the bucket under which the fleet's index holds it."""

    def __post_init__(self) -> None:
        self.take_inventory(self.inventory, self.digest)

    def take_inventory(self, inventory: Inventory, digest: str) -> None:
        self.inventory, self.digest = inventory, digest
        self.chooser = chooser_for(inventory.topology)
        self.gpus = {gpu.index: gpu for gpu in inventory.topology.gpus}
        self.location = Location(inventory.network or "", inventory.nvlink_domain or "")

    @property
    def is_idle(self) -> bool:
        return not self.tenants

    @property
    def quarantined(self) -> bool:
        return None in self.holds["quarantined"]

    @property
    def drained(self) -> bool:
        return None in self.holds["drained"]

    @property
    def problem(self) -> str | None:
        """Why the node can start no job, though its agent answers. Its running jobs go on."""
        return mismatch("its agent", self.inventory.protocol) or self.condition.problem

    @property
    def has_real_gpus(self) -> bool:
        return bool(self.inventory.driver_problem) or any(not gpu.simulated for gpu in self.gpus.values())

    @property
    def is_leaving(self) -> bool:
        return self.condition.leaving is not None

    @property
    def in_service(self) -> bool:
        return self.session is not None and not (self.lost or self.quarantined or self.problem or self.is_leaving)

    def waits_for_setup(self, job: Job) -> bool:
        """Whether the job must let the set-up finish. A sweep's own always goes first, so that its cells take turns."""
        if self.setup is None or self.setup.cancelled_by is not None:
            return False
        has_turn = self.setup_has_its_turn and job.spec.priority <= self.setup.job.spec.priority
        return has_turn or self.setup.job.submission.family.id == job.submission.family.id

    def keeps_failing(self, gpu: int | None) -> bool:
        return len(self.quick_failures.get(gpu, ())) >= SUSPECT_AFTER_JOBS

    def usable_gpus(self, on_drained: bool) -> frozenset[int]:
        return self.sound.difference(self.condition.foreign) if on_drained else self.usable


class Nodes(dict[str, Node]):
    """The fleet's nodes by name. Attempts outlive their nodes, so looking one up that is gone gives a stand-in."""

    def __missing__(self, name: str) -> Node:
        return Node(name, "", Inventory(), "", lost=True, condition=Condition(leaving="it is gone"))


class Fleet:
    def __init__(self) -> None:
        self.now = 0.0
        self.nodes = Nodes()
        self.gone: dict[str, NodeGone] = {}
        """The latest nodes to have left or been removed."""
        self.gpus_are_missed = False
        self.expects_gpus = False
        self.changed: dict[str, Node] = {}
        """Nodes that may now start a job that they could not."""
        self.reassessed = False
        """True if what the fleet could run at all has changed since the planner last looked."""
        self.spare_gpus = 0
        self.holdings = Holdings()
        self._levels: dict[int, dict[Hashable, dict[str, Node]]] = {}
        self._unsorted: dict[Node, None] = {}
        self._with_gpus: set[str] = set()
        self._named: dict[tuple[str, ...], dict[str, Node]] = {}
        self._network: Network[Node] | None = None

    @property
    def network(self) -> Network[Node]:
        if self._network is None:
            self._network = Network(self.nodes.values())
        return self._network

    @property
    def has_gpus(self) -> bool:
        return bool(self._with_gpus) or self.awaits_gpus

    @property
    def awaits_gpus(self) -> bool:
        """Whether the nodes with GPUs have all left, or have yet to come."""
        return not self._with_gpus and (self.gpus_are_missed or self.expects_gpus)

    def join(self, name: str, incarnation: str, inventory: Inventory, digest: str) -> Node:
        self._network = None
        if node := self.nodes.get(name):
            node.incarnation, node.lost = incarnation, False
            node.take_inventory(inventory, digest)
        else:
            node = self.nodes[name] = Node(name, incarnation, inventory, digest)
            self._named.clear()
            self.gone.pop(name, None)
        self.reassess(node)
        return node

    def forget(self, fact: NodeGone) -> None:
        if node := self.nodes.get(fact.node):
            for token in node.tenants:
                self._give_back(node, token)
            node.lost = node.overdue = True
            self.reassess(node)
            self._sort(node)
            del self.nodes[node.name], self.changed[node.name]
            self._with_gpus.discard(node.name)
            self._network = None
            self._named.clear()
        self.gpus_are_missed |= fact.gpus_are_missed
        self.gone[fact.node] = fact
        if len(self.gone) > MAX_GONE_REMEMBERED:
            del self.gone[next(iter(self.gone))]

    def named(self, patterns: tuple[str, ...]) -> dict[str, Node]:
        if patterns not in self._named:
            if len(self._named) >= MAX_CACHED_PATTERNS:
                self._named.clear()
            # Plain names are looked up, since `on` may list the whole fleet.
            plain = {pattern.lower() for pattern in patterns if set(pattern).isdisjoint("*?[")}
            globs = tuple(pattern for pattern in patterns if pattern.lower() not in plain)
            self._named[patterns] = {
                name: node for name, node in self.nodes.items() if name.lower() in plain or is_named(name, globs)
            }
        return self._named[patterns]

    def occupy(self, node: Node, token: str, tenant: Tenant) -> None:
        self._give_back(node, token)
        node.tenants[token] = tenant
        if tenant.owner and node.name in self.nodes:
            self.holdings.take(tenant.owner, (node.name, token), len(tenant.gpus), tenant.kept)
        self.reindex(node)

    def vacate(self, node: Node, token: str) -> None:
        self._give_back(node, token)
        if node.tenants.pop(token, None):
            self.reopen(node)

    def _give_back(self, node: Node, token: str) -> None:
        if (tenant := node.tenants.get(token)) and tenant.owner and self.nodes.get(node.name) is node:
            self.holdings.give_back(tenant.owner, (node.name, token), len(tenant.gpus), tenant.kept)

    def reassess(self, node: Node) -> None:
        """Work out again what the node can run, after a change of its inventory, health or holds."""
        node.sound = frozenset(node.gpus).difference(node.holds["quarantined"], node.condition.faults)
        node.usable = node.sound.difference(node.holds["drained"], node.condition.foreign)
        node.kind = _kind(node) if node.in_service else None
        (self._with_gpus.add if _has_gpus(node) else self._with_gpus.discard)(node.name)
        self.reassessed = True
        self.reopen(node)

    def reopen(self, node: Node) -> None:
        if self.nodes.get(node.name) is node:  # A timer may fire for a node that is gone.
            self.changed[node.name] = node
            self.reindex(node)

    def reindex(self, node: Node) -> None:
        taken: list[int] = []
        has_room = len(node.tenants) < node.inventory.slots and not node.overdue
        for tenant in node.tenants.values():
            taken += tenant.gpus
            if tenant.exclusive:
                has_room = False
        for gpu in node.paused:
            if gpu is None:
                has_room = False
            else:
                taken.append(gpu)
        node.taken, node.has_room = frozenset(taken), has_room
        if node.spare > 0:
            self.spare_gpus -= node.spare
        node.spare = len(node.sound - node.taken) if has_room else -1
        if has_room:
            self.spare_gpus += node.spare
        self._unsorted[node] = None

    def buckets(self, spare: int | None = None) -> Iterator[dict[str, Node]]:
        """Nodes in service, grouped so that one can stand for its group; the emptiest first.

        With `spare`, only those that have a slot and that many GPUs untaken, and the fullest first.
        """
        if self._unsorted:
            self._sort_changed()
        for level in sorted(self._levels, reverse=spare is None):
            if spare is None or level >= spare:
                yield from self._levels[level].values()

    def bucket_of(self, node: Node) -> dict[str, Node]:
        """The group that a node in service belongs to."""
        self._sort_changed()
        assert node.place
        return self._levels[node.place[0]][node.place[1]]

    def _sort_changed(self) -> None:
        unsorted, self._unsorted = self._unsorted, {}
        for node in unsorted:
            self._sort(node)

    def _sort(self, node: Node) -> None:
        bucket: Hashable = node.name if node.reservation or node.setup else (node.kind, node.taken, not node.tenants)
        place = (node.spare, bucket) if node.kind else None
        if place == node.place:
            return
        if node.place:
            level, bucket = self._levels[node.place[0]], node.place[1]
            del level[bucket][node.name]
            if not level[bucket]:
                del level[bucket]
        if place:
            self._levels.setdefault(place[0], {}).setdefault(place[1], {})[node.name] = node
        node.place = place


def is_named(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)


def _has_gpus(node: Node) -> bool:
    """Whether the node counts as having GPUs. Real ones count while it is lost, so no job falls back to a CPU."""
    return node.has_real_gpus or (bool(node.gpus) and not node.lost)


def _kind(node: Node) -> tuple[Hashable, ...]:
    if node.holds["drained"] or node.inventory.driver_problem or node.condition.foreign:
        return (node.name,)
    return node.chooser, node.usable, bool(node.inventory.engine), *node.inventory.labels.items()
