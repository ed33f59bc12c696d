"""Checks of what the controller says of itself and of the nodes."""

from collections.abc import Collection, Iterator, Sequence

from benchfleet.deploy.doctor.finding import Finding, disk_finding
from benchfleet.text.wording import first_few
from benchfleet_proto import __version__
from benchfleet_proto.api import NodeView, Status
from benchfleet_proto.protocol import PROTOCOL

NAMES_SHOWN = 5
_UPGRADE = "upgrade the controller, then the agents; jobs go on"


def check_fleet(
    status: Status, nodes: Sequence[NodeView], *, local: bool, added: Collection[str] = ()
) -> Iterator[Finding]:
    """`added` are the nodes that `add` brought in over ssh."""
    jobs = f"{status.jobs.get('running', 0)} running and {status.jobs.get('queued', 0)} queued"
    yield Finding("controller", "ok", f"answers, with {jobs}")
    if status.dropped_messages:
        detail = f"has dropped {status.dropped_messages} message(s) that it could not use"
        yield Finding("controller", "warn", detail, "look in its log; does another program publish on benchfleet.>?")
    # The local cluster's simulated hosts of an earlier `up` are gone on purpose.
    nodes = [node for node in nodes if node.name in added or not (local and node.simulated and node.state == "lost")]
    yield from _check_nodes(nodes, local, added)
    present = [node for node in nodes if node.state != "lost"]
    disks = sorted((node.disk_free, node.name) for node in present if node.disk_free is not None)
    findings = [disk_finding(f"on {name}", free) for free, name in disks]
    yield from [finding for finding in findings if finding.status != "ok"] or findings[:1]
    yield _check_versions(status, present, local, added)


def _check_nodes(nodes: Sequence[NodeView], local: bool, added: Collection[str]) -> Iterator[Finding]:
    start = "run `benchfleet up`" if local else "start benchfleet-agent there, and look in its log"
    ready = sum(node.state == "ready" for node in nodes)
    if not nodes:
        fix = f"{start}, with --reset if this host's node was removed" if local else start.replace("there", "on a node")
        fix += "; or bring a host in with `benchfleet add HOST`"
        yield Finding("nodes", "fail", "no agent has joined, so jobs will wait", fix)
    elif ready:
        yield Finding("nodes", "ok", f"{ready} of {len(nodes)} ready")
    else:
        yield Finding("nodes", "fail", f"none of {len(nodes)} is ready", "`benchfleet nodes` says why")
    for node in nodes:
        because = f": {node.reason}" if node.reason else ""
        again = f"run `benchfleet add {node.name}`"
        if node.state == "lost":
            fix = f"{again if node.name in added else start}; if it is retired, `benchfleet remove {node.name}`"
            yield Finding("nodes", "warn", f"{node.name} is lost{because}", fix)
            continue
        if node.state == "unhealthy":
            upgrade = f"{again}; jobs go on" if node.name in added else _UPGRADE
            fix = "run `benchfleet doctor` on that host" if node.protocol == PROTOCOL else upgrade
            yield Finding("nodes", "fail", f"{node.name} is unhealthy{because}", fix)
        for gpu in node.gpus:
            if gpu.state == "quarantined":
                name = f"{node.name}:{gpu.index}"
                detail = f"GPU {name} is quarantined: {gpu.reason}"
                yield Finding("nodes", "warn", detail, f"check the card, then `benchfleet resume {name}`")
    by_driver: dict[str, dict[str, list[str]]] = {}
    for node in nodes:
        for vendor, driver in {(gpu.vendor, gpu.driver) for gpu in node.gpus if not gpu.simulated}:
            if vendor and driver and node.state != "lost":
                by_driver.setdefault(vendor, {}).setdefault(driver, []).append(node.name)
    for vendor, drivers in by_driver.items():
        if len(drivers) > 1:
            fix = "install one version, or compare results only within a node"
            yield Finding("driver", "warn", f"the {vendor} drivers differ: {_groups(drivers)}", fix)


def _check_versions(status: Status, nodes: Sequence[NodeView], local: bool, added: Collection[str]) -> Finding:
    parts = {__version__: ["this command"]}
    parts.setdefault(status.controller_version, []).append("the controller")
    for node in nodes:
        parts.setdefault(node.agent_version or "unknown", []).append(node.name)
    if len(parts) == 1:
        return Finding("versions", "ok", f"every part is benchfleet {__version__}")
    fix = "`benchfleet down`, then `benchfleet up`" if local else _UPGRADE
    fix += "; `benchfleet add --all` upgrades the hosts that were added" * bool(added)
    return Finding("versions", "warn", f"benchfleet's versions differ: {_groups(parts)}", fix)


def _groups(names_by_version: dict[str, list[str]]) -> str:
    return "; ".join(
        f"{version} ({first_few(names, NAMES_SHOWN)})" for version, names in sorted(names_by_version.items())
    )
