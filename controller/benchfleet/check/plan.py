"""Which of the shipped job files runs on which nodes, and with how many GPUs."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from benchfleet.check.survey import Stage, Subject, Survey, is_on_cpu
from benchfleet.text.wording import first_few
from benchfleet_proto.api import GpuView, NodeView
from benchfleet_proto.errors import InputError

JOBS = Path(__file__).with_name("jobs")
MAX_NODES_NAMED = 5
MAX_PAIRS_MEASURED_AGAIN = 32


class Batch(NamedTuple):
    """One submission."""

    stage: Stage
    nodes: list[str]
    on_cpu: bool
    gpus: int | None
    """On each node. None gives each GPU a job of its own."""

    @property
    def job_file(self) -> Path:
        return JOBS / f"{self.stage}.toml"

    @property
    def options(self) -> dict[str, object]:
        # Simulated GPUs are all the same CPU, so one job, and one start of PyTorch, serves a node's.
        each = "node" if self.stage == "gpu" and self.gpus is not None else None
        return {"on": self.nodes, "gpus": self.gpus, "each": each}


def chosen_nodes(nodes: list[NodeView], patterns: Sequence[str], notes: list[str]) -> list[NodeView]:
    if not nodes:
        raise InputError("no node has joined, so there is nothing to check; `benchfleet add` adds hosts")
    if patterns:
        chosen: dict[str, NodeView] = {}
        for pattern in (word.strip() for text in patterns for word in text.split(",")):
            matching = {node.name: node for node in nodes if fnmatchcase(node.name.lower(), pattern.lower())}
            if not matching:
                raise InputError(f"--on: no node is named {pattern!r}; `benchfleet nodes` lists them")
            chosen |= matching
        return [node for node in nodes if node.name in chosen]
    bare = [node.name for node in nodes if not node.gpus and node.state == "ready"]
    if bare and not all(map(is_on_cpu, nodes)):
        notes.append(
            f"left out, having no GPU: {first_few(bare, MAX_NODES_NAMED)}; name one with --on to check its CPU"
        )
        return [node for node in nodes if node.name not in bare]
    return nodes


def share_one_cpu(nodes: Iterable[NodeView]) -> bool:
    """Whether the nodes are all simulated on one machine, where they would slow one another down."""
    hosts = {("" if _is_loopback(node) else node.address) if is_on_cpu(node) else None for node in nodes}
    return len(hosts) == 1 and None not in hosts


def batches(stage: Stage, survey: Survey, names: Iterable[str], notes: list[str]) -> list[Batch]:
    """The submissions that take the named nodes through a stage. A node that has failed one goes no further."""
    usable: dict[str, list[GpuView]] = {}
    for name in names:
        own, gpus = survey.subjects[name], survey.gpus_of(name)
        sound = [gpu for gpu in gpus if not (gpu.fault or gpu.omission) and (stage == "gpu" or gpu.readings)]
        has_failed = stage != "gpu" and any(gpu.fault and gpu.part.jobs for gpu in gpus)
        if not (own.fault or own.omission or has_failed) and (sound or not gpus):
            indices = {gpu.part.gpus[0] for gpu in sound}
            usable[name] = [gpu for gpu in survey.nodes[name].gpus if gpu.index in indices]
    if stage == "network":
        return _network_batches(survey, usable, notes)
    groups: dict[tuple[bool, int | None], list[str]] = {}
    for name, views in usable.items():
        on_cpu = is_on_cpu(survey.nodes[name])
        count = len(_together(views)) if stage == "node" or on_cpu else None
        if stage == "gpu" or (count or 0) > 1:
            groups.setdefault((on_cpu, count), []).append(name)
    return [Batch(stage, group, on_cpu, count) for (on_cpu, count), group in groups.items()]


def repeats(stage: Stage, survey: Survey, doubted: list[Subject]) -> list[Batch]:
    """The submissions that measure again those of the doubted parts that belong to a stage."""
    own = [subject for subject in doubted if subject.stage == stage]
    if stage != "network":
        return batches(stage, survey, dict.fromkeys(subject.part.nodes[0] for subject in own), [])
    links = own[:MAX_PAIRS_MEASURED_AGAIN]
    return [Batch(stage, list(link.part.nodes), link.part.on_cpu, len(link.ends[0].gpus)) for link in links]


def _network_batches(survey: Survey, usable: dict[str, list[GpuView]], notes: list[str]) -> list[Batch]:
    """Pair nodes of one GPU model, and those that have no such partner with one another."""
    kinds: dict[str, tuple[Hashable, str | None]] = {}
    for name, gpus in usable.items():
        node, first = survey.nodes[name], (_together(gpus) or [GpuView(index=0)])[0]
        # A node that is known by a loopback address cannot be reached from another host.
        kinds[name] = (is_on_cpu(node), _is_loopback(node), first.vendor), first.model
    sizes = Counter(kinds.values())
    groups: dict[Hashable, list[str]] = {}
    for name, kind in kinds.items():
        groups.setdefault(kind if sizes[kind] > 1 else kind[0], []).append(name)
    if alone := [group[0] for group in groups.values() if len(group) == 1]:
        notes.append(f"the network of {first_few(alone, MAX_NODES_NAMED)} was not tried: there was no like partner")
    return [
        Batch(
            "network",
            group,
            is_on_cpu(survey.nodes[group[0]]),
            min(len(_together(usable[name])) or len(usable[name][:1]) for name in group),
        )
        for group in groups.values()
        if len(group) > 1
    ]


def _together(gpus: list[GpuView]) -> list[GpuView]:
    """The most GPUs that one job can have: whole ones, of one vendor and model."""
    whole = [gpu for gpu in gpus if not gpu.mig]
    commonest = [kind for kind, _ in Counter((gpu.vendor, gpu.model) for gpu in whole).most_common(1)]
    return [gpu for gpu in whole if (gpu.vendor, gpu.model) in commonest]


def _is_loopback(node: NodeView) -> bool:
    return node.address.startswith("127.") or node.address in ("::1", "localhost")
