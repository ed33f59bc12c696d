"""The targets of `each`: one job for every node, GPU or pair of GPUs, or for some pairs of nodes."""

from itertools import combinations

from msgspec.structs import replace

from benchfleet.server.placement import GpuNeed
from benchfleet.server.scheduler import matching
from benchfleet.server.scheduler.fleet import Fleet, Node
from benchfleet.server.scheduler.needs import Need
from benchfleet.server.scheduler.pairing import Place, rounds_of_pairs
from benchfleet_proto.api import Pin
from benchfleet_proto.errors import InputError
from benchfleet_proto.spec import Resources
from benchfleet_proto.topology import Gpu


def pins_for(fleet: Fleet, resources: Resources, need: Need) -> list[Pin]:
    """The targets of `each`. A node that `on` names is one even if it does not fit, or a test of it would pass."""
    if resources.each is None:
        return []
    pins: list[Pin] = []
    need = replace(need, nodes=1)
    for node in sorted(matching.scope(fleet, need).values(), key=lambda node: node.name):
        if not matching.has_labels(need, node):
            continue
        if need.on:
            pins += _targets(fleet, resources, need, node, named=True) or [Pin(node.name)]
        elif not matching.is_equipped(need, node):
            continue
        elif not (node.lost or node.quarantined) and (need.on_drained or not node.drained):
            pins += _targets(fleet, resources, need, node, named=False)
    known = {name.lower() for name in fleet.nodes}
    missing = [name for name in need.on if name.lower() not in known and not set(name) & set("*?[")]
    found, kind = len(pins), {"gpu": "GPU", "node_pair": "node"}.get(resources.each, resources.each)
    if found < (resources.expect or 0):
        raise InputError(f"expect = {resources.expect}, but {found} {kind}s match; see `benchfleet nodes`")
    if not pins and not missing:
        miss = matching.nearest_miss(fleet, need) or "see `benchfleet nodes`, and --on-drained for drained ones"
        raise InputError(f'each = "{resources.each}" matches no {kind}: {miss}')
    if resources.each == "node_pair":
        pins = _paired(fleet, need, [pin.node for pin in pins])
    return pins + [Pin(name) for name in missing]


def unfit(fleet: Fleet, need: Need, each: str | None) -> str | None:
    """Why a pinned job cannot run where it must."""
    assert need.pin
    if miss := matching.nearest_miss(fleet, need):
        return miss
    node = fleet.nodes[need.pin.node]
    if node.lost:
        return f"{node.name} is lost"
    if each in ("gpu", "pair") and not need.pin.gpus:
        return f"{node.name} has no {'GPU' if each == 'gpu' else 'pair of GPUs'} that matches"
    if not matching.has_sound_hardware(fleet, need):
        return f"its GPUs on {node.name} are too small, quarantined or faulty; see `benchfleet nodes`"
    if each == "node_pair" and need.pin.partner is None:
        return f"{node.name} has no partner: no other node that fits has GPUs of its vendor"
    return None


def _paired(fleet: Fleet, need: Need, names: list[str]) -> list[Pin]:
    """Pair the nodes, round after round. One that cannot run stays alone, so that it costs no partner a job."""
    places: dict[str, Place] = {}
    by_vendor: dict[str | None, dict[str | None, list[str]]] = {}
    for name in names:
        node, gpus = fleet.nodes[name], matching.gpus_needed(fleet, need)
        if unfit(fleet, replace(need, pin=Pin(name)), "node"):
            continue
        choice, inventory = node.chooser.choose(gpus, need.allowed_of(name, node.sound)), node.inventory
        first = node.gpus[choice.gpus[0]] if choice and choice.gpus else Gpu(index=0)
        by_vendor.setdefault(first.vendor, {}).setdefault(first.model, []).append(name)
        places[name] = tuple(filter(None, [*(inventory.network or "").split("/"), inventory.nvlink_domain]))
    pairs = [
        (number, Pin(one, partner=other))
        for by_model in by_vendor.values()
        for group in _with_no_one_alone(list(by_model.values()))
        for number, pairs in enumerate(rounds_of_pairs({name: places[name] for name in group}))
        for one, other in pairs
    ]
    if names and not pairs and not (need.on and len(names) > len(places)):
        problem = "no two that fit have GPUs of one vendor" if len(places) > 1 else "fewer fit"
        raise InputError(f'each = "node_pair" needs two nodes, and {problem}; see `benchfleet nodes`')
    pairs.sort(key=lambda pair: pair[0])
    paired = {name for _, pin in pairs for name in pin.nodes}
    return [pin for _, pin in pairs] + [Pin(name) for name in names if name not in paired and need.on]


def _with_no_one_alone(groups: list[list[str]]) -> list[list[str]]:
    """Nodes are paired within their GPU model, so that pairs are comparable. One with no such peer joins the most."""
    groups = sorted(groups, key=len, reverse=True)
    lone = [group[0] for group in groups[1:] if len(group) == 1]
    return [groups[0] + lone, *(group for group in groups[1:] if len(group) > 1)]


def _targets(fleet: Fleet, resources: Resources, need: Need, node: Node, named: bool) -> list[Pin]:
    gpus = frozenset(node.gpus) if named else node.sound.difference(() if need.on_drained else node.holds["drained"])
    gpus = need.allowed_of(node.name, gpus)
    if resources.each in ("node", "node_pair"):
        return [Pin(node.name)] if node.chooser.choose(matching.gpus_needed(fleet, need), gpus) else []
    size = 1 if resources.each == "gpu" else 2
    wanted = replace(need.gpus, count=size, prefer=None)
    if named and size == 1:
        wanted = GpuNeed(count=1, model=wanted.model, vendor=wanted.vendor)
    sets = combinations(sorted(gpus), size)
    return [Pin(node.name, chosen) for chosen in sets if node.chooser.choose(wanted, frozenset(chosen))]
