"""Submissions that are paused, changed and unpaused during the storm."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from random import Random
from typing import TypeVar

from benchfleet import AsyncClient, InputError, UnreachableError

LONGEST_PAUSE_SECONDS = 5.0
"""Long enough for a takeover."""
PRIORITY = 3

T = TypeVar("T")


class Changes:
    def __init__(self, seed: int) -> None:
        self.pauses = 0
        self.broken: list[int] = []
        """Jobs that started or ended while they were paused, or that no longer were."""
        self._chance = Random(seed)

    async def run(self, url: str, acknowledged: Sequence[int], is_over: Callable[[], bool]) -> None:
        async with AsyncClient(url, owner="chaos") as client:
            while not is_over():
                await asyncio.sleep(self._chance.uniform(0.1, 0.5))
                with contextlib.suppress(InputError):  # It has ended and been deleted.
                    if acknowledged:
                        await self._pause_for_a_while(client, f"@{acknowledged[-1]}")

    async def _pause_for_a_while(self, client: AsyncClient, submission: str) -> None:
        await insisting(lambda: client.pause(submission))
        before = await insisting(lambda: client.jobs(submission))
        if waiting := {record.id: len(record.attempts) for record in before if record.state == "queued"}:
            self.pauses += 1
            limit = self._chance.randint(2, 8)
            await insisting(lambda: client.change(submission, priority=PRIORITY, max_parallel=limit))
            await asyncio.sleep(self._chance.uniform(0, LONGEST_PAUSE_SECONDS))
            after = await insisting(lambda: client.jobs(submission))
            paused = {one.id: len(one.attempts) for one in after if one.reason and one.reason.code == "paused"}
            self.broken += [job for job, attempts in waiting.items() if paused.get(job) != attempts]
        await insisting(lambda: client.unpause(submission))


async def insisting(request: Callable[[], Awaitable[T]]) -> T:
    while True:
        with contextlib.suppress(UnreachableError):
            return await request()
        await asyncio.sleep(0.1)
