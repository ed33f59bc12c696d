"""The Slurm allocation in which the agent runs: its GPUs, its CPUs, and how long it lasts.

Slurm keeps a job to its share only where the site has set up cgroups, so the agent keeps to it by itself.
"""

import contextlib
import os
import re
import subprocess

from msgspec import Struct

from benchfleet_agent.gpus.host import parse_cpus
from benchfleet_agent.keeper.kernel_files import read
from benchfleet_proto.visible_devices import VISIBILITY_VARIABLES

ANSWER_SECONDS = 10.0
_RANK_VARIABLES = ("PROCID", "LOCALID", "NODEID", "NTASKS", "NPROCS", "NTASKS_PER_NODE")
"""Frameworks such as Lightning and JAX would take their rank from these, and not from the gang's variables."""


class Standing(Struct, frozen=True):
    """What Slurm says of an allocation."""

    is_ending: bool
    seconds_left: float | None


def own_allocation() -> str | None:
    """The id of the Slurm job in which this process runs."""
    job = os.environ.get("SLURM_JOB_ID", "").strip()
    return job if re.fullmatch(r"[0-9]{1,20}", job) else None


def keep_to(allocation: str, gpus: str | None, *, simulated: bool) -> str | None:
    """Confine this process, and so all jobs, to the allocation's CPUs. Returns the `--gpus` that holds in it.

    Call it before any thread is started, since each has its own CPUs.
    """
    for name in _RANK_VARIABLES:
        os.environ.pop(f"SLURM_{name}", None)
    host = os.environ.get("SLURMD_NODENAME", "")
    node = _scontrol("show", "node", host) if host else ""
    total = int(_field(node, "CPUTot", "[0-9]+") or 0)
    count, share = _number("SLURM_CPUS_ON_NODE"), _share(allocation, host)
    if 0 < count < len(os.sched_getaffinity(0)):
        # If Slurm does not say which are ours, allocations on one host at least tend to get different ones.
        numbers = parse_cpus(_field(share, "CPU_IDs", "[0-9,-]+") or "")
        numbers = numbers or {int(allocation) * count + n for n in range(count)}
        order = slurms_order(_cores(), total)
        os.sched_setaffinity(0, {order[number % len(order)] for number in numbers})
    if any(name in os.environ for name in VISIBILITY_VARIABLES):
        return gpus
    if allotted := os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS"):
        return gpus or allotted
    if gpu_count := _number("SLURM_GPUS_ON_NODE"):
        # Slurm knows no device files for them, so it has set no variable.
        listed = ",".join(re.findall(r"gpu[^\s(]*\(IDX:([0-9,-]+)", share))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, sorted(parse_cpus(listed) or range(gpu_count))))
        return gpus
    # Where Slurm does not hand out GPUs, they belong to whoever has the whole host.
    is_handed_out = "gpu" in (_field(node, "Gres") or "")
    return gpus if not is_handed_out and (gpus or simulated or 0 < total <= count) else "none"


def slurms_order(cores: list[list[int]], total: int) -> list[int]:
    """The kernel's CPUs in the order in which Slurm numbers a host's `total`. Some sites count only the cores."""
    return [core[0] for core in cores] if total == len(cores) else [cpu for core in cores for cpu in core]


def standing(allocation: str) -> Standing | None:
    """Ask Slurm, which blocks. None if it does not answer."""
    job = _scontrol("show", "job", allocation)
    if (state := _field(job, "JobState")) is None:
        return None
    is_preempted = _field(job, "PreemptTime") not in (None, "None")
    limit, used = _seconds(_field(job, "TimeLimit")), _seconds(_field(job, "RunTime"))
    is_ending = is_preempted or state not in ("RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING")
    return Standing(is_ending, None if limit is None else limit - (used or 0))


def stated_end() -> float | None:
    """The Unix time at which the allocation was to end when it began. Slurm has said so since 23.02."""
    return _number("SLURM_JOB_END_TIME") or None


def _number(variable: str) -> int:
    return int(text) if (text := os.environ.get(variable, "").strip()).isdecimal() else 0


def _share(allocation: str, host: str) -> str:
    """What the allocation has of this host, such as ` CPU_IDs=0-7 Mem=0 GRES=gpu:2(IDX:0-1)`."""
    shares: list[tuple[str, str]] = re.findall(
        r"\sNodes=(\S+)( CPU_IDs=.*)", _scontrol("-d", "show", "job", allocation)
    )
    for hosts, share in shares:
        if len(shares) == 1 or host in _scontrol("show", "hostnames", hosts).split():
            return share
    return ""


def _cores() -> list[list[int]]:
    """The CPUs that this process may use, core by core and socket by socket."""
    cores: dict[tuple[int, int], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = f"/sys/devices/system/cpu/cpu{cpu}/topology"
        socket = read(f"{topology}/physical_package_id").strip()
        first = min(parse_cpus(read(f"{topology}/thread_siblings_list")) | {cpu})
        cores.setdefault((int(socket) if socket.isdecimal() else 0, first), []).append(cpu)
    return [cpus for _, cpus in sorted(cores.items())]


def _scontrol(*arguments: str) -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["scontrol", *arguments]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=ANSWER_SECONDS, check=True
        )
        return done.stdout.decode(errors="replace")
    return ""


def _field(text: str, name: str, value: str = r"\S+") -> str | None:
    found = re.search(rf"\s{name}=({value})", text)
    return found[1] if found else None


def _seconds(text: str | None) -> float | None:
    """Read a span such as `2-04:00:00`. None for `UNLIMITED` and the like."""
    if found := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", text or ""):
        days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return None
