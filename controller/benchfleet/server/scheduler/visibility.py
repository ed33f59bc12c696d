"""Limiting a local job to the GPUs that its shell's CUDA_VISIBLE_DEVICES, or one of its AMD twins, leaves."""

from collections.abc import Iterable

from benchfleet.server.placement import describe
from benchfleet.server.scheduler import matching
from benchfleet.server.scheduler.fleet import Fleet, Node
from benchfleet.server.scheduler.needs import AllowedGpus, Need
from benchfleet_proto.errors import InputError
from benchfleet_proto.spec import Origin
from benchfleet_proto.text import spans
from benchfleet_proto.visible_devices import visible_gpus

_HIDES_ALL = ("", "-1", "none", "nodevfiles")


def allowed_gpus(fleet: Fleet, origin: Origin, on: tuple[str, ...]) -> AllowedGpus:
    """The GPUs that the shell's variables leave on each node that `on` admits, or None if they hide none."""
    if not origin.visibility_env:
        return None
    nodes = fleet.named(on) if on else fleet.nodes
    allowed = {
        name: tuple(sorted(visible_gpus(node.inventory.topology.gpus, origin.visibility_env if _is_own(node) else {})))
        for name, node in nodes.items()
    }
    return allowed if any(len(allowed[name]) < len(node.gpus) for name, node in nodes.items()) else None


def check_enough(fleet: Fleet, origin: Origin, allowed: dict[str, tuple[int, ...]], needs: Iterable[Need]) -> None:
    """Refuse jobs that the shell leaves too few GPUs. A mistyped number must not move a benchmark to the CPU."""
    shell = " ".join(f"{name}={value}" for name, value in origin.visibility_env.items())
    left = sorted({gpu for name, gpus in allowed.items() if _is_own(fleet.nodes[name]) for gpu in gpus})
    if not left and not any(value.strip().lower() in _HIDES_ALL for value in origin.visibility_env.values()):
        raise InputError(f"{shell} in this shell names no GPU of this host; `benchfleet nodes` lists them")
    for need in needs:
        gpus = matching.gpus_needed(fleet, need)
        if not any(fleet.nodes[name].chooser.choose(gpus, frozenset(own)) for name, own in allowed.items()):
            leaves = f"only GPU {spans(left)}" if left else "no GPU"
            raise InputError(f"the job wants {describe(gpus)}, and {shell} in this shell leaves it {leaves}")


def _is_own(node: Node) -> bool:
    """Whether the node is the local cluster's own, whose GPUs the shell's numbers are about."""
    return not (node.inventory.is_remote or node.inventory.allocation)
