"""Breaking parts at random, and only while jobs are unfinished."""

import asyncio
from collections import Counter
from collections.abc import Callable
from random import Random

from benchmarks.chaos.parts import Process

FAULTS = ("kill", "freeze", "partition")
MAX_AT_ONCE = 2
LONG_SHARE = 0.1
"""These last long enough for a node to be lost, or for the standby to take over."""
POLL_SECONDS = 0.02


class Storm:
    def __init__(self, processes: list[Process], seed: int, long_seconds: float) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()
        self.exited: list[str] = []
        """Processes that ended without being killed."""
        self._processes = processes
        self._chance = Random(seed)
        self._long_seconds = long_seconds
        self._broken: set[Process] = set()

    async def run(self, faults: int, progress: Callable[[], float]) -> None:
        """Faults are spread evenly over `progress`, which runs from 0 to 1."""
        async with asyncio.TaskGroup() as spells:
            for number in range(faults):
                while progress() < number / faults or len(self._broken) >= MAX_AT_ONCE:
                    await asyncio.sleep(POLL_SECONDS)
                victim = self._chance.choice([process for process in self._processes if process not in self._broken])
                self._broken.add(victim)
                spells.create_task(self._break(victim))
                await asyncio.sleep(self._chance.uniform(0, 0.2))

    def restart_the_dead(self) -> None:
        for process in self._processes:
            if process not in self._broken and process.has_exited:
                self.exited.append(process.state.name)
                process.start()

    async def _break(self, victim: Process) -> None:
        chance = self._chance
        fault = chance.choice(FAULTS if victim.proxy else FAULTS[:2])
        self.counts[victim.role, fault] += 1
        mend = victim.break_by(fault, variant=chance.random() < 0.5)
        is_long = chance.random() < LONG_SHARE
        await asyncio.sleep(self._long_seconds * chance.uniform(1, 1.3) if is_long else chance.uniform(0, 0.6))
        mend()
        self._broken.remove(victim)
