"""The parts of the nodes under check, and what the jobs have shown of each so far."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import combinations
from typing import Literal, NamedTuple

from benchfleet.analysis.pair_blame import nearness
from benchfleet.check.report import Kind, Part
from benchfleet_proto.api import GpuView, NodeView
from benchfleet_proto.record import JobRecord, Metric, NodeShare, Reason

Stage = Literal["gpu", "node", "network"]
"""The name of a job file in `jobs/`."""
METRICS = ("matmul", "memory", "to_gpu", "from_gpu", "copy", "all_reduce")
ALWAYS_A_FAULT = ("gpu_hardware", "gpu_hang", "kernel_fault")
NEVER_A_FAULT = (
    *("user_error", "unsupported", "driver", "host_setup", "download", "disk_full", "node_lost"),
    *("gpu_oom", "host_oom", "buffer_limit", "shm", "port_in_use"),
)
"""Failures that come from what is installed or what else runs, and say nothing of the hardware."""


class Reading(NamedTuple):
    value: float
    unit: str
    kind: str
    """Readings of one metric and kind are one another's peers."""


@dataclass(eq=False)
class Subject:
    part: Part
    readings: dict[str, Reading] = field(default_factory=dict)
    fault: Reason | None = None
    """How it failed. The code is the diagnosis's category."""
    omission: str | None = None
    """Why it was not checked, or not to the end."""
    is_skipped: bool = False
    disturbances: list[Reason] = field(default_factory=list)
    ends: list[NodeShare] = field(default_factory=list)
    """For a link between nodes: those two."""

    @property
    def stage(self) -> Stage:
        """The stage that measures it. A node without GPUs is measured as a GPU is."""
        return "network" if self.ends else "gpu" if "matmul" in self.readings else "node"


class Survey:
    def __init__(self, nodes: Iterable[NodeView], on_drained: bool) -> None:
        self.nodes = {node.name: node for node in nodes}
        self.subjects: dict[str, Subject] = {}
        self.lacking_pytorch: dict[str, None] = {}
        for node in self.nodes.values():
            models = sorted({_model(gpu) for gpu in node.gpus})
            hardware = f"{len(node.gpus)} × {' + '.join(models)}" if node.gpus else "CPU"
            own = self._subject("node", node, (), hardware)
            if node.state == "draining":
                own.omission, own.is_skipped = (None, False) if on_drained else (_drained(node.reason), True)
            elif node.state != "ready":
                own.omission = f"it is {node.state}: {node.reason}"
            for gpu in node.gpus if own.omission is None else ():
                subject = self._subject("gpu", node, (gpu.index,), _model(gpu))
                if gpu.state == "quarantined":
                    subject.fault = Reason("quarantined", f"it is quarantined: {gpu.reason}")
                elif gpu.state == "foreign":
                    subject.omission = gpu.reason
                elif gpu.state in ("drained", "busy") and gpu.reason and not on_drained:
                    subject.omission, subject.is_skipped = _drained(gpu.reason), True

    def gpus_of(self, node: str) -> list[Subject]:
        return list(filter(None, (self.subjects.get(f"{node}:{gpu.index}") for gpu in self.nodes[node].gpus)))

    def is_wanted(self, job: JobRecord) -> bool:
        """False for the job of a GPU that is out of use, which `each = "gpu"` makes all the same."""
        if "gpu" not in job.params:
            return True
        subject = self.subjects.get(f"{job.params['node']}:{job.params['gpu']}")
        return subject is not None and not (subject.fault or subject.omission)

    def take(self, stage: Stage, job: JobRecord, why_not_run: str | None = None) -> None:
        """Note what a job has shown. If a part was measured before, the better figure stands."""
        names, last = str(job.params["node"]).split(","), job.attempts[-1] if job.attempts else None
        node = self.nodes[names[0]]
        whole = self._network_link(names, last.nodes if last else []) if len(names) > 1 else self.subjects[node.name]
        tested = [whole]
        if stage == "gpu" and node.gpus:
            usable = [gpu for gpu in self.gpus_of(node.name) if not (gpu.fault or gpu.omission)]
            tested = [gpu for gpu in usable if job.params.get("gpu") in (None, str(gpu.part.gpus[0]))]
        wrong = False
        for metric in job.metrics:
            if metric.is_own and metric.value is not None and metric.name in (*METRICS, "wrong_values"):
                subject = self._measured_by(metric, node) or whole
                self._note_job(subject, job)
                if metric.name in METRICS:
                    value = _best(job, metric.name) if is_on_cpu(node) else metric.value
                    reading = Reading(value, metric.unit, self._kind(metric.name, subject, job))
                    subject.readings[metric.name] = max(reading, subject.readings.get(metric.name, reading))
                elif metric.value:
                    subject.fault = Reason(
                        "wrong_result", f"wrong answers, in {metric.value:.0f} places (job {job.id})"
                    )
                    wrong = True
        if job.state != "succeeded" and not wrong:
            for subject in tested:
                self._note_job(subject, job)
                self._note_failure(subject, job, why_not_run)

    def _note_job(self, subject: Subject, job: JobRecord) -> None:
        subject.part.jobs = sorted({*subject.part.jobs, job.id})
        subject.disturbances = job.attempts[-1].disturbances if job.attempts else []

    def _note_failure(self, subject: Subject, job: JobRecord, why_not_run: str | None) -> None:
        diagnosis = job.attempts[-1].diagnosis if job.attempts and job.state == "failed" else None
        if diagnosis is None:
            subject.omission = f"its job did not run: {why_not_run or (job.reason and job.reason.text)}"
            return
        category, is_ready = diagnosis.category, any(metric.name == "ready" for metric in job.metrics)
        text = f"{diagnosis.evidence or 'no output'} ({category}, job {job.id})"
        if category in ALWAYS_A_FAULT or (is_ready and category not in NEVER_A_FAULT):
            subject.fault = Reason(category, text)
        elif job.attempts[-1].failed_in_setup:
            subject.omission = f"the set-up failed: {text}"
        elif (not is_ready and category in ("user_error", "driver", "crash", "unknown")) or category == "unsupported":
            subject.omission = f"PyTorch cannot be used: {text}"
            self.lacking_pytorch[job.attempts[-1].failed_on.node] = None
        else:
            subject.omission = text

    def _subject(self, kind: Kind, node: NodeView, gpus: tuple[int, ...], hardware: str) -> Subject:
        name = node.name + (f":{','.join(map(str, gpus))}" if gpus else "")
        part = Part(type=kind, name=name, nodes=(node.name,), gpus=gpus, hardware=hardware, on_cpu=is_on_cpu(node))
        return self.subjects.setdefault(name, Subject(part))

    def _measured_by(self, metric: Metric, node: NodeView) -> Subject | None:
        gpus = tuple(sorted(int(gpu) for gpu in metric.labels.get("gpu", "").split(",") if gpu))
        if len(gpus) == 2:
            return self._subject("link", node, gpus, _link(node, *gpus))
        return self.subjects.get(f"{node.name}:{gpus[0]}") if gpus else None

    def _network_link(self, names: list[str], ends: list[NodeShare]) -> Subject:
        on_cpu = is_on_cpu(self.nodes[names[0]])
        part = Part(type="link", name=",".join(names), nodes=tuple(names), hardware="network", on_cpu=on_cpu)
        subject = self.subjects.setdefault(part.name, Subject(part))
        if len(ends) == 2:
            subject.ends = ends
        return subject

    def _kind(self, metric: str, subject: Subject, job: JobRecord) -> str:
        part, shares = subject.part, job.attempts[-1].nodes
        node = self.nodes[part.nodes[0]]
        gpus = [gpu for gpu in node.gpus if gpu.index in (part.gpus or shares[0].gpus)]
        kind: list[object] = [part.type, *sorted(map(_model, gpus))]
        if subject.ends:
            kind = [*network_kind(subject), nearness(subject.ends)]
        elif part.type == "link":
            kind.append(part.hardware)
        elif part.type == "node":
            # NVLink or PCIe is by design. A narrower NVLink than its peers' is just what is looked for.
            links = (_link(node, one.index, other.index) for one, other in combinations(gpus, 2))
            kind.append(any(link.startswith(("NV", "XGMI")) for link in links))
        if metric in ("to_gpu", "from_gpu") or (metric == "copy" and not part.hardware.startswith(("NV", "XGMI"))):
            kind += sorted(f"gen {gpu.pcie_generation} x{gpu.pcie_max_width}" for gpu in gpus)
        if part.on_cpu and not subject.ends:
            kind.append(job.environment.get("cpu"))
        return " ".join(map(str, kind))


def network_kind(link: Subject) -> list[str]:
    """What is at the ends of a link between nodes."""
    return sorted(f"{len(end.gpus)} {end.gpu_model} {end.simulated}" for end in link.ends)


def is_on_cpu(node: NodeView) -> bool:
    return node.simulated or not node.gpus


def _best(job: JobRecord, name: str) -> float:
    """A node's simulated GPUs are all one CPU, so what tells their figures apart is only what else it was doing."""
    return max(metric.value or 0 for metric in job.metrics if metric.name == name)


def _drained(reason: str | None) -> str:
    return f"{reason}; --on-drained checks it"


def _model(gpu: GpuView) -> str:
    return (
        (gpu.model or "GPU") + f" ({round((gpu.memory or 0) / 2**30)} GiB)" * gpu.mig + " (simulated)" * gpu.simulated
    )


def _link(node: NodeView, one: int, other: int) -> str:
    positions = [at for at, gpu in enumerate(node.gpus) if gpu.index in (one, other)]
    link = node.links[positions[0]][positions[-1]] if node.links else "?"
    return link + ", no peer access" * ((min(one, other), max(one, other)) in node.no_peer_access)
