"""A real Slurm of one host, with 2 CPUs and 4 GPUs that are only device files. It all runs in a network namespace."""

import ctypes
import json
import os
import shutil
import socket
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.cluster import BENCHFLEET
from tests.support.waiting import until

ADDRESS = "192.0.2.1"
NEW_NETWORK_AND_HOST_NAME = 0x40000000 | 0x04000000
SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin"
PROGRAMS = ("slurmctld", "slurmd", "munged", "sbatch", "ip")

SETTINGS = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/{tracking}
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:4
PartitionName=gpu Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 MaxTime=10
"""


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL).stdout.strip()


class Slurm:
    def __init__(self, folder):
        self.folder = folder

    def jobs(self):
        """The state of each job that has not ended."""
        return dict(line.split() for line in output("squeue", "--noheader", "--format=%i %T").splitlines())

    def run(self, *command):
        return output(*command)


class Fleet:
    """The `benchfleet` command, as a user on the login node has it."""

    def __init__(self, home):
        self.home = home

    def __call__(self, *arguments, status=0):
        done = subprocess.run(
            [*BENCHFLEET, *map(str, arguments)], capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=150
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def lines(self, command, *arguments, status=0):
        return list(map(json.loads, self(command, "--json", *arguments, status=status).stdout.splitlines()))

    def allocations(self):
        return {node["name"]: node for node in self.lines("nodes") if node.get("allocation")}

    def logins(self):
        return sorted(path.stem for path in self.home.glob("nodes/*.toml"))


@pytest.fixture(scope="session")
def own_network():
    if missing := [program for program in PROGRAMS if not shutil.which(program, path=SEARCH_PATH)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if ctypes.CDLL(None).unshare(NEW_NETWORK_AND_HOST_NAME):
        pytest.skip("needs root, for slurmd and a network namespace")
    socket.sethostname("localhost")
    ip = shutil.which("ip", path=SEARCH_PATH)
    for change in ("link set lo up", "link add near type veth peer name far", f"address add {ADDRESS}/24 dev near"):
        output(ip, *change.split())
    for interface in ("near", "far"):
        output(ip, "link", "set", interface, "up")


@pytest.fixture(scope="module")
def slurm(own_network, request):
    """Ask for it indirectly with `linuxproc`, and Slurm signals all of a job's processes, not only the first group."""
    # munged wants every folder above its socket to be open to all.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name, pytest.MonkeyPatch.context() as patch:
        folder, daemons = Path(name), []
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder, tracking=getattr(request, "param", "pgid")))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
        for index in range(4):
            os.mknod(folder / f"gpu{index}", stat.S_IFCHR, os.stat("/dev/null").st_rdev)
        for part in ("state", "spool"):
            (folder / part).mkdir()
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))

        def start(program, *flags):
            with (folder / f"{program}.out").open("w") as log:
                command = [shutil.which(program, path=SEARCH_PATH), *flags]
                daemons.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log))

        try:
            files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
            start("munged", "--foreground", "--origin=127.0.0.1", f"--socket={folder}/munge.socket", *files)
            until((folder / "munge.socket").exists)
            start("slurmctld", "-D")
            start("slurmd", "-D")
            until(lambda: output("sinfo", "--noheader", "--partition=gpu", "--format=%t") == "idle")
            yield Slurm(folder)
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


@pytest.fixture
def fleet(slurm, tmp_path, monkeypatch):
    """No cluster runs yet. Agents in allocations have simulated GPUs, and the login node has none."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BENCHFLEET_SIMULATE", "pcie-4")
    command = Fleet(tmp_path / "home")
    yield command
    if jobs := slurm.jobs():
        slurm.run("scancel", *jobs)
    until(lambda: not slurm.jobs())
    command("down")
