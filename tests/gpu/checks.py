"""The checks, in the order in which they run. The one that makes the card fault is last."""

import math
import tempfile
import time
from datetime import datetime
from itertools import pairwise

from benchfleet.local.detach import identity
from benchfleet_proto.shapes import load_shape
from benchfleet_proto.units import GIB, MIB

from .rig import NOTICE_SECONDS, facts_in, until

HELD_BYTES = 5 * GIB // 4
"""Enough to be noticed by its memory alone, where the driver lists no processes."""
MEMORY_MARGIN = 256 * MIB
ENDLESS_SECONDS = 120
"""Of a load that is meant to be killed. It still ends by itself if nothing kills it."""
RELEASE_SECONDS = 2
"""For the driver's figures to follow a process's end."""
BELIEVABLE = {"matmul": (1, 5000), "memory": (50, 20_000), "to_gpu": (0.5, 1000), "from_gpu": (0.5, 1000)}
"""In TFLOP/s and GB/s. A measurement that did not wait for the GPU would lie above them."""


def inventory(rig, verdict):
    """The agent finds what nvidia-smi lists."""
    node, smi = rig.node(), rig.smi
    verdict.equal("the node's state", node.state + (f": {node.reason}" if node.state != "ready" else ""), "ready")
    gpus = [gpu for gpu in node.gpus if gpu.vendor == "nvidia" and not gpu.mig]
    cards = smi.uuids()
    whole = [uuid for uuid in cards if smi.field(uuid, "mig.mode.current") != "Enabled"]
    if whole != cards:
        verdict.omit("cards with MIG on are not compared")
    verdict.equal("the list of GPUs", [gpu.uuid for gpu in gpus], whole)
    for gpu in gpus:
        _compare_card(gpu, smi, verdict)
    _compare_domain(node, gpus, smi, verdict)
    if len(cards) > 1 and cards == [gpu.uuid for gpu in node.gpus]:
        with tempfile.NamedTemporaryFile("w") as table:
            print(smi.topology(), file=table, flush=True)
            verdict.equal("the table of links", node.links, load_shape(table.name).links)


def _compare_domain(node, gpus, smi, verdict):
    verdict.note(f"its place in the network is {node.network}, and its NVLink domain {node.nvlink_domain}")
    ids = {(smi.field(gpu.uuid, "fabric.clusterUuid"), smi.field(gpu.uuid, "fabric.cliqueId")) for gpu in gpus}
    cluster, clique = ids.pop() if len(ids) == 1 else (None, None)
    if cluster is None and node.nvlink_domain:
        verdict.omit("its NVLink domain: nvidia-smi has no one fabric.clusterUuid")
    else:
        is_shared = cluster and cluster.strip("0-")
        verdict.equal("its NVLink domain", node.nvlink_domain, f"{cluster.lower()}.{clique}" if is_shared else None)


def _compare_card(gpu, smi, verdict):
    for ours, theirs, convert in [
        ("model", "name", str),
        ("driver", "driver_version", str),
        ("pci", "pci.bus_id", lambda address: f"{int(address.split(':')[0], 16):04x}{address[-8:].lower()}"),
        ("architecture", "compute_cap", lambda version: "sm_" + version.replace(".", "")),
        ("pcie_generation", "pcie.link.gen.max", int),
        ("pcie_max_width", "pcie.link.width.max", int),
    ]:
        if (value := smi.field(gpu.uuid, theirs)) is None:
            verdict.omit(f"GPU {gpu.index}'s {ours}: nvidia-smi has no {theirs}")
        else:
            verdict.equal(f"GPU {gpu.index}'s {ours}", getattr(gpu, ours), convert(value))
    total = None if gpu.unified else smi.field(gpu.uuid, "memory.total")
    verdict.near(f"GPU {gpu.index}'s memory in MiB", gpu.memory and gpu.memory / MIB, total and float(total), margin=1)


def view(rig, verdict):
    """A CUDA job sees its own GPU and no other."""
    rig.take_card(verdict)
    seen, seconds = _expect_card_computes(rig, verdict)
    verdict.note(f"PyTorch {seen['torch']}, CUDA {seen['cuda']}; the job took {seconds:.1f} s")
    verdict.equal("the number of GPUs that it sees", len(seen["devices"]), 1)
    device = seen["devices"][0]
    verdict.equal("its GPU's name", device["name"], rig.gpu.model)
    verdict.equal("its GPU's architecture", device["architecture"], rig.gpu.architecture)
    if device["uuid"]:
        verdict.equal("its GPU's UUID", device["uuid"], rig.gpu.uuid)
    else:
        verdict.omit("its GPU's UUID: this PyTorch does not say")
    without = _require_success(rig, verdict, rig.submit("view", gpus=0), "a job that asks for no GPU")
    verdict.equal("what that job sees", facts_in(rig.output(without))["devices"], [])


def health(rig, verdict):
    """`benchfleet check` finds the card's answers right, and its figures are believable and repeat."""
    rig.take_card(verdict)
    for run, wanted in (("first", "unrated"), ("second", "ok")):
        part = rig.check_card()
        verdict.require(
            part.verdict == wanted, f"the {run} check's verdict is {wanted} ({part.verdict}: {part.reason})"
        )
        figures = {figure.metric: figure.value for figure in part.figures}
        verdict.note(", ".join(f"{figure.metric} {figure.value:g} {figure.unit}" for figure in part.figures))
    verdict.equal("what it measured", list(figures), list(BELIEVABLE))
    for metric, (least, most) in BELIEVABLE.items():
        verdict.expect(least < figures.get(metric, 0) < most, f"{metric} lies between {least} and {most}")


def telemetry(rig, verdict):
    """A busy job's figures agree with what nvidia-smi showed meanwhile."""
    rig.take_card(verdict)
    readings = [rig.smi.read(rig.gpu.uuid)]
    job = rig.submit("load", HELD_BYTES, rig.load_seconds)
    until(lambda: readings.append(rig.smi.read(rig.gpu.uuid)) or rig.ended(job))
    readings.append(rig.smi.read(rig.gpu.uuid))
    record = _require_success(rig, verdict, job, "the load")
    attempt = record.attempts[-1]
    verdict.require(len(attempt.telemetry) == 1, "it has the telemetry of one GPU")
    ours = attempt.telemetry[0]
    began, ended = (datetime.fromisoformat(when).timestamp() for when in (attempt.started_at, attempt.ended_at))

    def peak(sensor):
        return max((value for reading in readings if (value := getattr(reading, sensor)) is not None), default=None)

    def mean(sensor):
        area = _integral(readings, sensor, began, ended)
        return area and area / (ended - began)

    seconds = attempt.steps[0].seconds
    verdict.expect(ours.samples >= 0.7 * seconds, f"it has about a sample a second ({ours.samples} in {seconds:.1f} s)")
    verdict.expect((peak("utilisation") or 0) >= 50, f"nvidia-smi saw the card busy ({peak('utilisation')}%)")
    verdict.near("mean utilisation in %", ours.utilisation, mean("utilisation"), margin=25)
    verdict.expect((ours.peak_memory or 0) >= HELD_BYTES, f"its peak memory covers the {HELD_BYTES // MIB} MiB it held")
    memory, theirs = ours.peak_memory, peak("memory")
    verdict.near("peak memory in MiB", memory and memory / MIB, theirs and theirs / MIB, margin=MEMORY_MARGIN / MIB)
    verdict.near("peak power in W", ours.peak_power, peak("power"), share=0.15, margin=5)
    verdict.near("peak temperature in °C", ours.peak_temperature, peak("temperature"), margin=5)
    verdict.near("mean clock in MHz", ours.mean_clock, mean("clock"), share=0.25)
    joules = _integral(readings, "power", began, ended)
    verdict.near("energy in J", ours.energy, joules, share=0.2)
    if joules:
        verdict.expect(any(metric.name == "speed per joule" for metric in record.metrics), "it has a speed per joule")
    limit, watts = rig.smi.field(rig.gpu.uuid, "enforced.power.limit"), record.environment.get("power_limit")
    verdict.near("power limit in W", watts and float(watts.removesuffix(" W")), limit and float(limit), margin=1)
    verdict.expect("foreign_process" not in _disturbances(record), "the job is not taken for a foreign process")
    verdict.note(f"throttling: {ours.throttle_reasons}; warnings: {record.warnings}")


def _integral(readings, sensor, began, ended):
    """Of a sensor over that time. None if the card does not report it."""
    known = [(reading.at, value) for reading in readings if (value := getattr(reading, sensor)) is not None]
    areas = [(a + b) / 2 * max(0, min(end, ended) - max(start, began)) for (start, a), (end, b) in pairwise(known)]
    return sum(areas) if areas else None


def foreign(rig, verdict):
    """A process outside benchfleet is noticed beside a job, and keeps the next one off the card."""
    rig.take_card(verdict)
    can_share = rig.smi.field(rig.gpu.uuid, "compute_mode") != "Exclusive_Process"
    if can_share:
        victim = rig.submit("load", MIB, ENDLESS_SECONDS)
        _require_computing(rig, verdict, victim)
    stranger = rig.start_stranger("load", HELD_BYTES, ENDLESS_SECONDS)
    verdict.require(stranger.poll() is None, "a process outside benchfleet computes")
    if can_share:
        _expect_disturbance(rig, verdict, victim, stranger.pid)
    else:
        verdict.omit("a stranger beside a job: the card takes one process at a time")
    verdict.require(until(lambda: rig.gpu_view().state == "foreign", NOTICE_SECONDS), "the GPU is shown as foreign")
    job = rig.submit("view")
    verdict.expect(not until(lambda: rig.client.show(job).attempts, 1), "the next job waits")
    stranger.kill()
    verdict.require(until(lambda: rig.client.show(job).attempts, NOTICE_SECONDS), "it starts once the stranger is gone")
    _require_success(rig, verdict, job, "that job")


def _expect_disturbance(rig, verdict, victim, pid):
    listed = rig.smi.pids(rig.gpu.uuid)
    verdict.note(f"the stranger is process {pid}, and the driver lists {sorted(listed)}")
    if pid in listed:
        # Nothing shows a disturbance before the attempt ends, so this waits out a look (5 s) and a sample (1 s).
        until(lambda: rig.ended(victim), 8)
    rig.client.cancel(victim)
    record = rig.finish(victim)
    if pid in listed:
        verdict.expect("foreign_process" in _disturbances(record), "the job beside it is marked as disturbed")
    else:
        verdict.omit("a stranger beside a job: the driver does not list this PID namespace's process ids")


def timeout(rig, verdict):
    """A timeout frees the card, though the process on it has left its session and ignores SIGTERM."""
    rig.take_card(verdict)
    _, start_seconds = _expect_card_computes(rig, verdict)
    idle, others = rig.smi.read(rig.gpu.uuid).memory, rig.smi.pids(rig.gpu.uuid)
    job = rig.submit("stubborn_load", HELD_BYTES, ENDLESS_SECONDS, timeout=math.ceil(2 * start_seconds) + 3)
    pid = _require_computing(rig, verdict, job)
    process, busy = identity(pid), rig.smi.read(rig.gpu.uuid).memory
    _expect_failure(rig, verdict, job, "timeout")
    verdict.expect(process and identity(pid) != process, "its process is gone when the job has ended")
    verdict.expect(until(lambda: rig.smi.pids(rig.gpu.uuid) <= others, RELEASE_SECONDS), "the driver lists it no more")
    if idle is None:
        verdict.omit("the card's memory: nvidia-smi has no figure")
    else:
        verdict.expect(busy - idle >= HELD_BYTES, f"it held the card's memory ({(busy - idle) / MIB:.0f} MiB)")
        freed = until(lambda: rig.smi.read(rig.gpu.uuid).memory <= idle + MEMORY_MARGIN, RELEASE_SECONDS)
        verdict.expect(freed, "that memory is free again")
    _expect_card_computes(rig, verdict)


def out_of_memory(rig, verdict):
    """A real out-of-memory error is named, and the card is not blamed."""
    rig.take_card(verdict)
    if rig.gpu.unified:
        verdict.omit("this GPU's memory is the host's, which must not be exhausted")
        return
    _expect_failure(rig, verdict, rig.submit("exhaust"), "gpu_oom")
    _expect_card_computes(rig, verdict)


def illegal_access(rig, verdict):
    """A kernel's illegal access is named, by its Xid if the driver sends one, and the card stays in use."""
    rig.take_card(verdict)
    began = time.time()
    diagnosis = _expect_failure(rig, verdict, rig.submit("trespass"), "kernel_fault")
    if xids := until(lambda: rig.evidence.xids_since(began), RELEASE_SECONDS):
        rules = [f"host.xid.{code}" for code in xids]
        verdict.expect(diagnosis and diagnosis.rule in rules, f"the diagnosis rests on the driver's Xid {xids}")
    else:
        verdict.omit("the Xid: the driver sent none to this host")
    _expect_card_computes(rig, verdict)


def _disturbances(record):
    return [reason.code for reason in record.attempts[-1].disturbances]


def _ending(rig, record):
    diagnosis = record.attempts[-1].diagnosis if record.attempts else None
    reason = f", {diagnosis.category} by the rule {diagnosis.rule}" if diagnosis else f", {record.reason}"
    last_line = rig.output(record).strip().rpartition("\n")[2][:300]
    return f"job {record.id} is {record.state}{reason}; its last line is {last_line!r}"


def _require_success(rig, verdict, job, what):
    record = rig.finish(job)
    succeeded = record.state == "succeeded"
    verdict.require(succeeded, f"{what} succeeds" + ("" if succeeded else f" ({_ending(rig, record)})"))
    return record


def _require_computing(rig, verdict, job):
    pid = rig.await_computing(job)
    return verdict.require(pid, "a job computes" + ("" if pid else f" ({_ending(rig, rig.finish(job))})"))


def _expect_failure(rig, verdict, job, category):
    record = rig.finish(job)
    diagnosis = record.attempts[0].diagnosis if record.attempts else None
    verdict.note(_ending(rig, record))
    verdict.equal("the job's state", record.state, "failed")
    verdict.equal("its category", diagnosis and diagnosis.category, category)
    return diagnosis


def _expect_card_computes(rig, verdict):
    """Returns what a small job saw, and how many seconds it took."""
    gpu = until(lambda: (gpu := rig.gpu_view()).state == "free" and gpu, RELEASE_SECONDS) or rig.gpu_view()
    verdict.equal("the GPU's state", gpu.state, "free")
    record = _require_success(rig, verdict, rig.submit("view"), "a job on it")
    seen = facts_in(rig.output(record))
    verdict.require(seen["devices"], f"PyTorch {seen['torch']} (CUDA {seen['cuda']}) finds a GPU")
    verdict.equal("its sum of 1000 ones", seen["total"], 1000)
    return seen, record.attempts[-1].steps[0].seconds


CHECKS = {
    check.__name__: check
    for check in (inventory, view, health, telemetry, foreign, timeout, out_of_memory, illegal_access)
}
