"""The fleet as it stands, as Prometheus gauges.

A large fleet has tens of thousands of series, which `prometheus_client` takes most of a second to write. No label here
needs escaping: each is a state, a number or a node's checked name.
"""

import time
from collections.abc import Iterator
from datetime import datetime
from typing import get_args

from benchfleet.plumbing.tasks import in_batches
from benchfleet.server.scheduler.state import State
from benchfleet.server.scheduler.views import gpu_state, node_state
from benchfleet_proto.api import GpuState, NodeState

_HELP = {
    "controller_active": "1 on the active controller.",
    "jobs": "Unfinished jobs.",
    "oldest_queued_seconds": "Since the oldest queued job that is not paused was submitted.",
    "nodes": "Nodes.",
    "gpus": "GPUs in each state.",
    "node_state": "1 for a node's present state.",
    "gpu_quarantined": "1 for each such GPU.",
    "gpu_utilisation_ratio": "How busy a GPU is, from 0 to 1.",
    "gpu_temperature_celsius": "A GPU's temperature.",
    "gpu_power_watts": "What a GPU draws.",
    "gpu_memory_used_bytes": "A GPU's memory in use.",
}

Sample = tuple[str, str, float | None]
"""A gauge's name, its labels, and its value if that is known."""


async def gauges_text(state: State | None) -> str:
    """The gauges in Prometheus's text format. `state` is None unless this is the active controller."""
    lines: dict[str, list[str]] = {name: [] for name in (_HELP if state else ["controller_active"])}
    async for batch in in_batches(_samples(state) if state else [("controller_active", "", 0)]):
        for name, labels, value in batch:
            if value is not None:
                lines[name].append(f"benchfleet_{name}{labels} {value}\n")
    return "".join(
        f"# HELP benchfleet_{name} {_HELP[name]}\n# TYPE benchfleet_{name} gauge\n{''.join(samples)}"
        for name, samples in lines.items()
    )


def _samples(state: State) -> Iterator[Sample]:
    """The scheduler works between batches of these, so each loop runs over a copy of what it may change."""
    yield "controller_active", "", 1
    yield "jobs", '{state="queued"}', state.queued
    yield "jobs", '{state="running"}', len(state.attempts)
    waiting = (line for line in state.queue.lines.values() if not line.paused)
    oldest = min((line.head.submission.submitted.at for line in waiting), default=None)
    yield "oldest_queued_seconds", "", max(time.time() - unix_time(oldest), 0) if oldest else 0
    nodes, gpus = dict.fromkeys(get_args(NodeState), 0), dict.fromkeys(get_args(GpuState), 0)
    for node in list(state.fleet.nodes.values()):
        nodes[standing := node_state(node)[0]] += 1
        yield "node_state", f'{{node="{node.name}",state="{standing}"}}', 1
        loads = {} if node.lost else {load.gpu: load for load in node.load}
        for index, use in [(index, gpu_state(node, index)[0]) for index in node.gpus]:
            labels = f'{{gpu="{index}",node="{node.name}"}}'
            gpus[use] += 1
            if use == "quarantined":
                yield "gpu_quarantined", labels, 1
            if load := loads.get(index):
                if (gpu := node.gpus.get(index)) and gpu.simulated:
                    labels = labels.removesuffix("}") + ',simulated="true"}'
                yield "gpu_utilisation_ratio", labels, load.utilisation and round(load.utilisation / 100, 4)
                yield "gpu_temperature_celsius", labels, load.temperature
                yield "gpu_power_watts", labels, load.power
                yield "gpu_memory_used_bytes", labels, load.memory_used
    for name, counts in (("nodes", nodes), ("gpus", gpus)):
        yield from ((name, f'{{state="{key}"}}', count) for key, count in counts.items())


def unix_time(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
