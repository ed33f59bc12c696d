import asyncio

import pytest

from benchfleet_agent.gpus.host import Host
from benchfleet_agent.telemetry import Recorder, energy, recorder, swapping
from tests.agent.gpus.conftest import libraries, machine  # noqa: F401
from tests.support.waiting import eventually


class Rig:
    """A recorder on the made-up host, sampling fast."""

    def __init__(self, host):
        self._machine = host
        self.watcher = None

    async def open(self):
        self.monitor = await self._machine.watched()
        self.recorder = Recorder(self.monitor, Host(self._machine.root))
        self.watcher = asyncio.create_task(self.recorder.watch())
        return self.recorder

    async def samples(self, token="a", count=3, gpu=None):
        """Wait for so many more, on each of the attempt's GPUs or on one."""
        traces = await eventually(lambda: self.recorder._runs[token].traces)
        goals = {trace: trace.samples + count for s, trace in traces.items() if gpu in (None, s.device.gpu.index)}
        await eventually(lambda: all(trace.samples >= goal for trace, goal in goals.items()))

    async def record(self, gpus=(0,)):
        await self.open()
        self.recorder.start("a", gpus)
        await self.samples()
        return await self.recorder.finish("a")


@pytest.fixture
async def rig(machine, monkeypatch):  # noqa: F811
    for name in ("FIRST_SAMPLE_SECONDS", "SAMPLE_SECONDS", "IDLE_SAMPLE_SECONDS"):
        monkeypatch.setattr(recorder, name, 0.01)
    monkeypatch.setattr(recorder, "LAST_SAMPLE_WAIT_SECONDS", 30)
    monkeypatch.setattr(energy, "MIN_SECONDS", 0)
    monkeypatch.setattr(swapping, "REUSE_SECONDS", 0)
    made = Rig(machine)
    yield made
    if made.watcher:
        made.watcher.cancel()
        with pytest.raises(asyncio.CancelledError):
            await made.watcher
