"""What following 8 NVIDIA cards costs the agent, as a share of one core.

The cards are the tests' stand-in for NVML, reached through the real pynvml. A real driver's own time is not in this.
"""

import asyncio
import ctypes
import os
import subprocess
import tempfile
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import uvloop

from benchfleet_agent.gpus import Monitor, open_monitor
from benchfleet_agent.telemetry import Recorder, recorder
from benchfleet_proto.units import GIB

CARDS = 8
SECONDS = 2 * recorder.IDLE_SAMPLE_SECONDS
TRIVIAL_JOBS = 20_000
IDLE_TARGET, BUSY_TARGET = 0.002, 0.01
SOURCE = Path(__file__).parents[1] / "tests/agent/gpus/fake_nvml.c"
ANSWERS = {
    "name": "NVIDIA H100",
    "memory": 80 * GIB,
    "state": 0,
    "ecc": 0,
    "computing": "",
    "utilisation": 97,
    "used": 40 * GIB,
    "power": 650_000,
    "power_limit": 700_000,
    "energy": 1,
    "temperature": 70,
    "clock1": 1980,
    "reasons": 4,
    "width": 16,
    "max_width": 16,
}


def install_cards(folder: Path) -> None:
    library = folder / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, SOURCE], check=True)
    devices: dict[str, dict[str, object]] = {"driver": {"count": CARDS, "version": "580.65"}}
    for card in range(CARDS):
        devices[str(card)] = ANSWERS | {"uuid": f"GPU-{card}", "pci": f"00000000:{card + 1:02X}:00.0"}
    for device, answers in devices.items():
        (folder / device).mkdir()
        for name, answer in answers.items():
            (folder / device / name).write_text(str(answer))
    os.mkfifo(folder / "events")
    os.environ["FAKE_NVML"] = str(folder)
    ctypes.CDLL(str(library))  # Once it is loaded, pynvml finds it by name.


async def share_of_core(*work: Coroutine[Any, Any, None]) -> float:
    tasks = [asyncio.create_task(item) for item in work]
    before = time.process_time()
    await asyncio.sleep(SECONDS)
    used = time.process_time() - before
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    return used / SECONDS


async def measure(monitor: Monitor) -> bool:
    telemetry = Recorder(monitor)
    floor = await share_of_core(monitor.watch(lambda: None))
    print(f"health checks alone:      {floor:.3%}")
    idle = await share_of_core(monitor.watch(lambda: None), telemetry.watch())
    print(f"with telemetry, idle:     {idle:.3%} (target {IDLE_TARGET:.1%})")

    for card in range(CARDS):
        telemetry.start(str(card), [card])
    busy = await share_of_core(monitor.watch(lambda: None), telemetry.watch())
    recorded = [gpu for card in range(CARDS) for gpu in (await telemetry.finish(str(card))).telemetry]
    print(f"with an attempt on each:  {busy:.3%} (target {BUSY_TARGET:.1%}), {len(recorded)} GPUs recorded")

    before = time.process_time()
    for _ in range(TRIVIAL_JOBS):
        telemetry.start("trivial", [0])
        await telemetry.finish("trivial")
    print(f"a job too short to sample: {(time.process_time() - before) / TRIVIAL_JOBS * 1e6:.0f} µs")
    return idle < IDLE_TARGET and busy < BUSY_TARGET and len(recorded) == CARDS


async def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        install_cards(Path(folder))
        monitor = await open_monitor(None, f"0-{CARDS - 1}", lambda pid: False)
        print(f"{len(monitor.topology.gpus)} cards, {SECONDS:g} s a row")
        try:
            return 0 if await measure(monitor) else 1
        finally:
            await monitor.close()


if __name__ == "__main__":
    raise SystemExit(uvloop.run(main()))
