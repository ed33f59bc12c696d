"""A private local cluster on this host's real GPUs, and the one card that the checks use."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from benchfleet import Client
from benchfleet.local.cluster import LocalCluster
from benchfleet_proto.record import FINAL_STATES
from benchfleet_proto.units import MIB
from benchfleet_proto.visible_devices import VISIBILITY_VARIABLES, visible_gpus

POLL_SECONDS = 0.2
NOTICE_SECONDS = 15
"""For the agent to see a change on the card. It looks every 5 s, and may need two looks."""
MAX_LOG_BYTES = MIB


def until(condition, seconds=float("inf")):
    """The first true value of `condition()`, or its last. Each check has a time limit of its own."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return value


def facts_in(output):
    """What a workload has said so far."""
    lines = [line for line in output.split("\n")[:-1] if line.startswith('{"')]
    return {key: value for line in lines for key, value in json.loads(line).items()}


class Rig:
    def __init__(self, home, evidence, smi, options):
        self.evidence = evidence
        self.smi = smi
        self.load_seconds = options.load_seconds
        self.gpu = None
        self._home = home
        self._workload = [options.torch_python, str(Path(__file__).with_name("workload.py"))]
        # PyTorch must find the host's packages, and not the pack's.
        self._variables = {"PYTHONPATH": options.torch_path}
        self._jobs = []
        self._strangers = contextlib.ExitStack()
        self._visibility = {name: os.environ.pop(name) for name in VISIBILITY_VARIABLES if name in os.environ}
        for name in [name for name in os.environ if name.startswith("BENCHFLEET_")]:
            del os.environ[name]
        os.environ |= {"BENCHFLEET_HOME": str(home), "BENCHFLEET_ENGINE": "none"}
        self.client = Client()

    def node(self):
        LocalCluster(self._home).up()
        return self.client.nodes()[0]

    def gpu_view(self):
        return next(gpu for gpu in self.client.nodes()[0].gpus if gpu.index == self.gpu.index)

    def take_card(self, verdict):
        """Wait for a free card, and keep jobs off the others. The last is taken, as it shows mistakes in numbering."""
        node = self.node()
        if self.gpu is None:
            allowed = visible_gpus(node.gpus, self._visibility)
            whole = [gpu for gpu in node.gpus if gpu.index in allowed and gpu.vendor == "nvidia" and not gpu.mig]
            free = [gpu for gpu in whole if gpu.state == "free"]
            states = ", ".join(f"GPU {gpu.index} is {gpu.reason or gpu.state}" for gpu in whole) or node.reason
            verdict.require(free, f"a whole NVIDIA GPU is visible and free ({states or 'there is none'})")
            for gpu in node.gpus:
                if gpu is not free[-1]:
                    self.client.drain(node.name, gpu.index)
            self.gpu = free[-1]
        if not until(lambda: self.gpu_view().state == "free", NOTICE_SECONDS):
            verdict.require(False, f"the GPU is free to begin with, not {self.gpu_view().state}")

    def submit(self, *workload, **keys):
        command = [*self._workload, *map(str, workload)]
        job = {"name": workload[0], "command": command, "env": self._variables, "max_attempts": 1}
        self._jobs.append(self.client.submit(job, **{"gpus": 1} | keys).submission)
        return self._jobs[-1]

    def check_card(self):
        """Run `benchfleet check`, and return what it says of the card."""
        report = self.client.check(python=self._workload[0], env=self._variables)
        self._jobs += sorted({job for part in report.parts for job in part.jobs})
        return next(part for part in report.parts if part.gpus == (self.gpu.index,))

    def ended(self, job):
        record = self.client.show(job)
        return record if record.state in FINAL_STATES else None

    def finish(self, job):
        return until(lambda: self.ended(job))

    def output(self, job):
        attempts = self.client.show(job).attempts
        return self.client.logs(job)[-MAX_LOG_BYTES:].decode(errors="replace") if attempts else ""

    def await_computing(self, job):
        """The pid that computes, or None if the job ended before one did."""
        until(lambda: "computing" in facts_in(self.output(job)) or self.ended(job))
        return facts_in(self.output(job)).get("computing")

    def start_stranger(self, *workload):
        """A workload outside benchfleet. Returns once it computes, or has failed to."""
        log = self._strangers.enter_context(tempfile.NamedTemporaryFile(dir=self._home))  # noqa: SIM115
        variables = os.environ | self._variables | {"CUDA_VISIBLE_DEVICES": self.gpu.uuid}
        command = [*self._workload, *map(str, workload)]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables)

        def output():
            return Path(log.name).read_text(errors="replace")

        self._strangers.callback(lambda: self.evidence.job(stranger=command, pid=process.pid, log=output()))
        self._strangers.callback(process.wait)
        self._strangers.callback(process.kill)
        until(lambda: "computing" in facts_in(output()) or process.poll() is not None)
        return process

    def tidy(self, check):
        """Save a check's jobs, and end whatever it has left, so that its failure is not the next one's too."""
        self._strangers.close()
        jobs, self._jobs = self._jobs, []
        for job in jobs:
            self.evidence.job(check=check, record=msgspec.to_builtins(self.client.show(job)), log=self.output(job))
        if jobs:
            self.client.cancel(*jobs)
            self.client.wait(*jobs)
        self.evidence.job(check=check, nodes=msgspec.to_builtins(self.client.nodes()))

    def close(self):
        self._strangers.close()
        self.client.close()
        try:
            LocalCluster(self._home).down()
        finally:
            for log in sorted([*self._home.glob("logs/*.log"), *self._home.glob("agents/*/keeper.log")]):
                text = log.read_bytes()[-MAX_LOG_BYTES:].decode(errors="replace")
                self.evidence.append("cluster.log", f"==> {log.name}\n{text}")


@contextlib.contextmanager
def witnessing(evidence):
    with open(evidence.folder / "cluster.log", "ab") as log:
        command = [sys.executable, "-m", f"{__package__}.witness", evidence.folder]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
