"""Which nodes could run a job, were they idle, and by how much the nearest misses."""

from collections.abc import Iterable, Iterator
from itertools import islice

from msgspec.structs import replace

from benchfleet.server.placement import GpuNeed, describe
from benchfleet.server.scheduler.fleet import Fleet, Node
from benchfleet.server.scheduler.needs import NO_GPUS, Need
from benchfleet.server.scheduler.network import DOMAIN_LEVEL, Zone
from benchfleet.text.wording import counted
from benchfleet_proto.units import format_duration, format_size

START_SECONDS = 1.0
"""What is allowed for a beat to come and a job to start, on a node whose time is limited."""
MAX_NAMED_TRIED_SINGLY = 32
"""With more nodes than this in a gang's `on`, going through the fleet's index is quicker."""
LARGER_FACTOR = 1.05
"""How much more memory makes a GPU count as larger. Cards of one nominal size differ by a little."""


def gpus_needed(fleet: Fleet, need: Need) -> GpuNeed:
    return NO_GPUS if need.gpus_optional and not fleet.has_gpus else need.gpus


def scope(fleet: Fleet, need: Need) -> dict[str, Node]:
    """The nodes that the job may use, by name."""
    if need.pin:
        return {name: fleet.nodes[name] for name in need.pin.nodes if name in fleet.nodes}
    return fleet.named(need.on) if need.on else fleet.nodes


def candidates(fleet: Fleet, need: Need, spare: int | None = None) -> Iterator[Node]:
    """Enough nodes to stand for all that admit the job. With `spare`, only those with a slot and that many GPUs."""
    tried = dict(need.tried)
    if need.pin or need.on or need.allowed is not None:
        singly: Iterable[Node] = scope(fleet, need).values()
    else:
        singly = map(fleet.nodes.__getitem__, tried)
        for bucket in fleet.buckets(spare):
            wanted = need.nodes
            for node in bucket.values():
                if not (wanted and _admits_kind(fleet, need, node)):
                    break
                if node.name not in tried and _admits_this(fleet, need, node):
                    wanted -= 1
                    yield node
    yield from admitting(fleet, need, (node for node in singly if spare is None or node.spare >= spare))


def alike(
    fleet: Fleet, need: Need, spare: int | None = None, among: Iterable[Node] | None = None
) -> dict[Node, list[Node]]:
    """All the nodes that admit a gang, grouped under one that stands for the rest in all but its place.

    With `spare`, only those with a slot and that many GPUs. `among`, if given, has the only nodes worth a look.
    """
    if need.near and need.nodes > fleet.network.most_near:
        return {}
    allowed = scope(fleet, need)
    if need.allowed is not None or (allowed is not fleet.nodes and len(allowed) <= MAX_NAMED_TRIED_SINGLY):
        among = allowed.values()
    if among is not None:
        roomy = [node for node in among if spare is None or node.spare >= spare]
        return {node: [node] for node in admitting(fleet, need, roomy if len(roomy) >= need.nodes else ())}
    gpus = gpus_needed(fleet, need)
    special = {name for name, _ in (*need.tried, *need.shunned_gpus)}
    groups: dict[object, list[Node]] = {}
    for bucket in fleet.buckets(spare):
        first = next(iter(bucket.values()))
        if not _admits_kind(fleet, need, first):
            continue
        # Buckets also differ by labels, which no longer matter here. Some fleets give each node its own.
        key: object = first.chooser, first.usable_gpus(need.on_drained), first.taken, first.spare, first.is_idle
        if key not in groups and first.chooser.miss(gpus):
            continue
        group = groups.setdefault(first if first.reservation or first.setup else key, [])
        for name, node in bucket.items():
            if name in allowed and _admits_this(fleet, need, node):
                (groups.setdefault(name, []) if name in special else group).append(node)
    return {nodes[0]: nodes for nodes in groups.values() if nodes}


def all_fitting(fleet: Fleet, need: Need) -> list[Node]:
    """Every node in service that could run a rank of the gang, once it has room."""
    groups = alike(fleet, need).items()
    return [node for first, nodes in groups if fits_when_idle(fleet, need, first) for node in nodes]


def are_enough(fleet: Fleet, need: Need, nodes: Iterable[Node]) -> bool:
    """Whether there are as many nodes as the job needs, and as near as it needs them."""
    if not need.near:
        return len(list(islice(nodes, need.nodes))) == need.nodes
    return any(len(there) >= need.nodes for there in near_zones(fleet, need, nodes).values())


def near_zones(fleet: Fleet, need: Need, nodes: Iterable[Node]) -> dict[Zone, list[Node]]:
    """The nodes by switch and by NVLink domain. A domain is of no use to a job without GPUs."""
    return fleet.network.near_zones(nodes, by_nvlink=bool(gpus_needed(fleet, need).count))


def admitting(fleet: Fleet, need: Need, nodes: Iterable[Node]) -> Iterator[Node]:
    allowed = scope(fleet, need)
    return (n for n in nodes if n.name in allowed and _admits_this(fleet, need, n) and _admits_kind(fleet, need, n))


def eligible_gpus(need: Need, node: Node) -> frozenset[int]:
    """The node's GPUs that this job could be given, busy or not."""
    gpus = node.usable_gpus(need.on_drained)
    if need.pin and need.pin.gpus:
        gpus = gpus.intersection(need.pin.gpus)
    if need.allowed is not None:
        gpus = need.allowed_of(node.name, gpus)
    if need.shunned_gpus:
        gpus = frozenset(gpu for gpu in gpus if (node.name, gpu) not in need.shunned_gpus)
    if need.larger_than:
        gpus = frozenset(gpu for gpu in gpus if (node.gpus[gpu].memory or 0) > need.larger_than * LARGER_FACTOR)
    return gpus


def fits_when_idle(fleet: Fleet, need: Need, node: Node) -> bool:
    return node.chooser.choose(gpus_needed(fleet, need), eligible_gpus(need, node)) is not None


def can_run(fleet: Fleet, need: Need) -> bool:
    """Whether nodes that are in service now could run the job, once they have room."""
    if need.near:
        return are_enough(fleet, need, all_fitting(fleet, need))
    fitting = (node for node in candidates(fleet, need) if fits_when_idle(fleet, need, node))
    return are_enough(fleet, need, fitting)


def room_on(fleet: Fleet, need: Need, node: Node) -> int:
    """About how many such jobs, or ranks, could start now on a node that admits them."""
    if not node.has_room or node.reservation or (need.exclusive and node.tenants):
        return 0
    slots = 1 if need.exclusive or need.nodes > 1 else node.inventory.slots - len(node.tenants)
    gpus = gpus_needed(fleet, need)
    count = gpus.prefer or gpus.count
    return min(slots, len(eligible_gpus(need, node) - node.taken) // count) if count else slots


def attainable(fleet: Fleet, need: Need) -> Need:
    """The need without those of a retry's or a trial's wishes that the fleet cannot grant."""
    if need.follows:
        on_its_nodes = replace(need, on=tuple(node for node, _ in need.follows))
        gpus = frozenset((node, gpu) for node, own in need.follows for gpu in need.allowed_of(node, frozenset(own)))
        return next(
            (wish for wish in (replace(on_its_nodes, allowed=gpus), on_its_nodes) if can_run(fleet, wish)), need
        )
    if need.larger_than and not can_run(fleet, need):
        need = replace(need, larger_than=0)
    if need.shunned and not can_run(fleet, need):
        need = replace(need, shunned=frozenset())
    if need.shunned_gpus and not can_run(fleet, need):
        need = replace(need, shunned_gpus=frozenset())
    return need


def has_sound_hardware(fleet: Fleet, need: Need) -> bool:
    """False if only quarantined or faulty hardware fits. Lost and drained nodes count, since they come back."""
    gpus = gpus_needed(fleet, need)
    pinned = need.pin.gpus if need.pin else None
    fitting = (
        node
        for node in scope(fleet, need).values()
        if not node.quarantined
        and is_equipped(need, node)
        and node.chooser.choose(gpus, need.allowed_of(node.name, node.sound.intersection(pinned or node.sound)))
        is not None
    )
    return are_enough(fleet, need, fitting)


def nearest_miss(fleet: Fleet, need: Need) -> str | None:
    """Why no known node could ever run the job, or None if one could."""
    nodes = list(scope(fleet, need).values())
    if not nodes:
        wanted = ", ".join(need.pinned_nodes or need.on)
        return f"wants to run on {wanted}; no such node has joined" if wanted else "no node has joined"
    if not (nodes := [node for node in nodes if has_labels(need, node)]):
        return f"wants the labels {', '.join(f'{key}={value}' for key, value in need.labels)}; no node has them"
    gpus = gpus_needed(fleet, need)
    misses = [(miss, node) for node in nodes if (miss := node.chooser.miss(gpus))]
    if len(misses) == len(nodes):
        miss, node = min(misses, key=lambda pair: pair[0].distance)
        problem = f", whose GPU driver fails ({node.inventory.driver_problem})" if node.inventory.driver_problem else ""
        if fleet.awaits_gpus and gpus.count:
            problem += "; the nodes with GPUs have left or have yet to start, and gpus = 0 runs a job without one"
        return f"wants {describe(gpus)}; {miss.text}, on {node.name}{problem}"
    nodes = [node for node in nodes if node.chooser.miss(gpus) is None]
    if not (equipped := [node for node in nodes if is_equipped(need, node)]):
        node = min(nodes, key=lambda node: node.name)
        problem = node.inventory.engine_problem or "the agent reports none"
        return f"wants podman or Docker for its image, and no node that fits has either; on {node.name}, {problem}"
    nodes = equipped
    if not (roomy := [node for node in nodes if has_disk(need, node)]):
        node = max(nodes, key=lambda node: node.disk_free or 0)
        most = format_size(node.disk_free or 0)
        return f"wants {format_size(need.disk)} of disk; the most free is {most}, on {node.name}"
    if len(roomy) >= need.nodes > sum(has_time(fleet, need, node) for node in roomy):
        node = sorted(roomy, key=lambda node: node.ends_by)[-need.nodes]
        wanted = f"wants {format_duration(need.time_wanted)} for its timeout"
        others = "no node that fits stays" if need.nodes == 1 else "too few nodes that fit stay"
        return f"{wanted}, and {others} that long; {node.name} {time_left(fleet, node)}"
    if len(roomy) < need.nodes:
        engine = " and podman or Docker" if need.engine else ""
        return f"wants {need.nodes} nodes with {describe(gpus)}{engine} each; the fleet has {len(roomy)}"
    if need.nodes > 1 and gpus.count and not gpus.vendor:
        most_alike = max(map(len, _by_vendor(gpus, roomy)))
        if most_alike < need.nodes:
            return f"wants {need.nodes} nodes with {describe(gpus)} each; the most of one vendor is {most_alike}"
    return _miss_of_near(fleet, need, roomy) if need.near else None


def _by_vendor(gpus: GpuNeed, nodes: list[Node]) -> list[list[Node]]:
    """For each vendor, the nodes that could meet the need with its GPUs."""
    vendors = dict.fromkeys(gpu.vendor for node in nodes for gpu in node.gpus.values())
    needs = [replace(gpus, vendor=vendor) for vendor in vendors]
    return [[node for node in nodes if not node.chooser.miss(of_one)] for of_one in needs]


def _miss_of_near(fleet: Fleet, need: Need, fitting: list[Node]) -> str | None:
    """Why no switch or NVLink domain could ever hold the gang, or None if one could."""
    gpus = gpus_needed(fleet, need)
    pools = _by_vendor(gpus, fitting) if gpus.count and not gpus.vendor else [fitting]
    sizes = [(len(there), zone) for pool in pools for zone, there in near_zones(fleet, need, pool).items()]
    wanted = f"wants {need.nodes} nodes with {describe(gpus)} each, under one switch or in one NVLink domain (`near`)"
    if not sizes:
        return f"{wanted}; no node that fits has a place in the network: start the agents with --network"
    most, zone = max(sizes, key=lambda pair: (pair[0], -pair[1].order))
    if most >= need.nodes:
        return None
    unplaced = sum(not node.location.place for node in fitting) if zone.level != DOMAIN_LEVEL else 0
    return f"{wanted}; the most is {most}, {zone}" + f" ({counted(unplaced, 'node')} had no --network)" * bool(unplaced)


def has_labels(need: Need, node: Node) -> bool:
    return not need.labels or all(node.inventory.labels.get(key) == value for key, value in need.labels)


def is_equipped(need: Need, node: Node) -> bool:
    """Whether the node has the job's labels, and a container engine if the job needs one."""
    return has_labels(need, node) and (not need.engine or node.inventory.engine is not None)


def has_disk(need: Need, node: Node) -> bool:
    return node.disk_free is None or node.disk_free >= need.disk


def has_time(fleet: Fleet, need: Need, node: Node) -> bool:
    return not need.time_wanted or fleet.now + START_SECONDS + need.time_wanted <= node.ends_by


def time_left(fleet: Fleet, node: Node) -> str:
    return f"leaves in {format_duration(max(round(node.ends_by - fleet.now), 0))}"


def _admits_kind(fleet: Fleet, need: Need, node: Node) -> bool:
    """The checks whose answer is the same for every node of a bucket."""
    return (
        node.kind is not None
        and (need.on_drained or not node.drained)
        and is_equipped(need, node)
        and not (node.inventory.driver_problem and gpus_needed(fleet, need).count)
    )


def _admits_this(fleet: Fleet, need: Need, node: Node) -> bool:
    is_ready = need.workspaces <= node.condition.workspaces
    return is_ready and node.name not in need.shunned and has_disk(need, node) and has_time(fleet, need, node)
