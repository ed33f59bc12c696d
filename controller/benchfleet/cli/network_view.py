"""What `topo` prints of the network: the tree of switches and the NVLink domains, with how much of each is free."""

from collections.abc import Sequence

from benchfleet.text.terminal import format_table
from benchfleet.text.wording import first_few, natural_order
from benchfleet_proto.api import NodeView

MAX_NODES_NAMED = 8
_COUNTS = ["IDLE NODES", "FREE GPUS", "NODES"]


def render_network(nodes: Sequence[NodeView]) -> str:
    """Empty if no node has a place or a domain."""
    below: dict[tuple[str, ...], list[NodeView]] = {}
    domains: dict[str, list[NodeView]] = {}
    for node in nodes:
        levels = tuple(node.network.split("/")) if node.network else ()
        for depth in range(len(levels)):
            below.setdefault(levels[: depth + 1], []).append(node)
        if node.nvlink_domain:
            domains.setdefault(node.nvlink_domain, []).append(node)
    tables = []
    if below:
        rows = []
        for levels in sorted(below, key=lambda levels: [(natural_order(level), level) for level in levels]):
            own = [node for node in below[levels] if node.network == "/".join(levels)]
            rows.append(["  " * (len(levels) - 1) + levels[-1], *_counts(below[levels]), _names(own)])
        if unplaced := [node for node in nodes if not node.network]:
            rows.append(["(no place)", *_counts(unplaced), _names(unplaced)])
        tables.append(format_table(["SWITCH", *_COUNTS], rows))
    if domains:
        rows = [[name, *_counts(domains[name]), _names(domains[name])] for name in sorted(domains, key=natural_order)]
        tables.append(format_table(["NVLINK DOMAIN", *_COUNTS], rows))
    return "\n\n".join(tables)


def _counts(nodes: list[NodeView]) -> list[str]:
    idle = sum(node.state == "ready" and not node.jobs for node in nodes)
    gpus = [gpu.state == "free" for node in nodes for gpu in node.gpus]
    return [f"{idle} of {len(nodes)}", f"{sum(gpus)} of {len(gpus)}" if gpus else ""]


def _names(nodes: list[NodeView]) -> str:
    return first_few(sorted((node.name for node in nodes), key=natural_order), MAX_NODES_NAMED)
