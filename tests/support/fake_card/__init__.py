"""A host on which `make test-gpu` can be rehearsed: the fake NVML, with stand-ins for PyTorch and nvidia-smi.

The stand-in for PyTorch declares its use of a card in a file. A thread plays the driver, and turns those files into
NVML's answers.
"""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

from benchfleet.local.detach import identity
from benchfleet_proto.units import GIB, MIB
from tests.agent.gpus import conftest as made_up

TICK_SECONDS = 0.05
CONTEXT_BYTES = 500 * MIB
RESERVED_BYTES = 480 * MIB
FLAWS = {
    "other_name": "nvidia-smi gives the cards another name",
    "other_clique": "nvidia-smi puts the cards in another NVLink domain",
    "shows_all": "CUDA ignores CUDA_VISIBLE_DEVICES",
    "wrong_energy": "the energy counter runs at twice the power",
    "hides_strangers": "NVML's process list, unlike nvidia-smi's, is empty",
    "leaks": "a process's memory stays in use after its end",
    "miscounts": "a matrix product is wrong",
    "odd_oom": "running out of memory is worded in an unknown way",
    "no_fault": "an illegal access goes unnoticed",
    "host_pids": "processes are listed by the ids of another PID namespace",
}


class FakeCards:
    def __init__(self, folder, count=2, flaws=()):
        assert set(flaws) <= set(FLAWS)
        self.folder = folder
        self._flaws = flaws
        self._machine = made_up.Machine(folder)
        self._machine.write(".", flaws=" ".join(flaws))
        self._machine.write("contexts")
        self._joules = [0.0] * count
        self._faulted = set()
        for card in range(count):
            self._machine.nvidia(
                uuid=f"GPU-{card}f6c0a3e-51b7-4c1d-9e20-7d35a8b6c4f{card}",
                capability=90,
                max_generation=5,
                max_width=16,
                width=16,
                power_limit=700_000,
                fabric=3,
                cluster="3c1d07e2-5b40-4f9a-8a66-02d9e41b7c35",
                clique=32766,
                **{f"ancestor{other}": 30 for other in range(count)},
            )
        self._install_programs()
        self._answer(0)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._drive)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    @property
    def variables(self):
        """Those that put a process on this host."""
        programs = self.folder / "programs"
        return {
            "PATH": f"{programs}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": str(programs),
            "PYTHONPATH": str(programs),
        }

    def _install_programs(self):
        programs, here = self.folder / "programs", Path(__file__).parent
        programs.mkdir()
        shutil.copy(here / "torch.py", programs)
        (programs / "nvidia-smi").write_text(f"#!{sys.executable} -IS\n{(here / 'nvidia_smi.py').read_text()}")
        (programs / "nvidia-smi").chmod(0o755)
        # The local cluster does not pass FAKE_NVML on to its agent.
        command = ["cc", "-shared", "-fPIC", f'-DFOLDER="{self.folder}/nvml"', "-o", programs / "libnvidia-ml.so.1"]
        subprocess.run([*command, Path(made_up.__file__).with_name("fake_nvml.c")], check=True)

    def _drive(self):
        last = time.monotonic()
        while not self._stop.wait(TICK_SECONDS):
            before, last = last, time.monotonic()
            self._answer(last - before)

    def _answer(self, seconds):
        contexts = [json.loads(path.read_text()) for path in (self.folder / "contexts").glob("*.json")]
        for card in range(len(self._joules)):
            ever = [context for context in contexts if context["card"] == card]
            living = [context for context in ever if identity(context["pid"])]
            for context in ever:
                if context["faulted"] and context["pid"] not in self._faulted:
                    self._faulted.add(context["pid"])
                    self._machine.xid(card, 31)
            busy = any(context["busy"] for context in living)
            watts = 650 if busy else 70
            self._joules[card] += watts * seconds * (2 if "wrong_energy" in self._flaws else 1)
            used = sum(CONTEXT_BYTES + context["memory"] for context in (ever if "leaks" in self._flaws else living))
            offset = 5_000_000 if "host_pids" in self._flaws else 0
            listed = " ".join(f"{context['pid'] + offset}:{CONTEXT_BYTES + context['memory']}" for context in living)
            self._machine.nvml(
                card,
                computing="" if "hides_strangers" in self._flaws else listed,
                smi_computing=listed,
                used=min(used, 79 * GIB),
                used_and_reserved=used + RESERVED_BYTES,
                utilisation=100 if busy else 0,
                power=watts * 1000,
                energy=int(self._joules[card] * 1000),
                temperature=61 if busy else 33,
                clock1=1755 if busy else 345,
                reasons=0x4 if busy else 0x1,
            )
            for context in living:
                if context["faulted"]:
                    self._machine.write("contexts", **{f"{context['pid']}.reported": ""})
