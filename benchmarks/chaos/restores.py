"""Backups taken during the storm, and restores of them that are killed at random and run again."""

import asyncio
import contextlib
import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from random import Random

from benchfleet import AsyncClient, UnreachableError
from benchfleet_proto.deletions import DeletionPlan
from benchfleet_proto.record import FINAL_STATES, JobRecord
from benchmarks.chaos import ledger
from benchmarks.chaos.deletes import DOOMED, deleted_ids
from benchmarks.chaos.parts import Parts, Process

KILLS = 4
SETTLE_SECONDS = 90


class Restores:
    def __init__(self, folder: Path, nats_server: str, seed: int) -> None:
        self.backups: list[Path] = []
        self.kills = 0
        self.broken: list[str] = []
        self._folder, self._nats_server, self._chance = folder, nats_server, Random(seed)

    async def back_up(self, url: str, count: int, progress: Callable[[], float]) -> None:
        """Take backups, spread over the run. One that a fault breaks off is taken again."""
        while len(self.backups) < count:
            await asyncio.sleep(0.1)
            if progress() >= (len(self.backups) + 1) / (count + 1):
                with contextlib.suppress(UnreachableError):
                    async with AsyncClient(url) as client:
                        backup = await client.backup(self._folder / f"{len(self.backups)}.backup")
                    self.backups.append(Path(backup.path))

    async def audit(self, stored_results: Callable[[str], Awaitable[list[JobRecord]]]) -> None:
        for backup in self.backups:
            (folder := backup.with_suffix(".restored")).mkdir()
            with contextlib.closing(Parts()) as parts:
                parts.start(folder, self._nats_server, [], node_timeout=60)
                if problem := await self._restore(backup, parts) or await _problem(parts.url, stored_results):
                    self.broken.append(f"{backup.name}: {problem}")

    async def _restore(self, backup: Path, parts: Parts) -> str | None:
        """Kill the restore, the broker or a controller a few times, and then let the restore run to its end."""
        command = [sys.executable, "-m", "benchfleet", "restore", str(backup), f"--server={parts.url}"]
        await _until_answered(parts.url)
        for _ in range(KILLS):
            restoring = Process("restore", backup.with_suffix(".restoring"), command)
            await asyncio.sleep(self._chance.uniform(0.2, 2.0))
            if victim := self._chance.choice([None, None, *parts.processes]):
                victim.kill()
                victim.start()
            restoring.kill()
            self.kills += 1
        for _ in range(3):
            last = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.DEVNULL)
            if await last.wait() != UnreachableError.exit_status:  # The broker may still be starting.
                break
            await asyncio.sleep(1)
        return f"the last restore exited with {last.returncode}" if last.returncode else None


async def _until_answered(url: str) -> None:
    async with asyncio.timeout(SETTLE_SECONDS):
        while True:
            with contextlib.suppress(UnreachableError):
                async with AsyncClient(url) as client:
                    if not (await client.status()).unpublished:
                        return
            await asyncio.sleep(0.1)


async def _problem(url: str, stored_results: Callable[[str], Awaitable[list[JobRecord]]]) -> str | None:
    """Every job up to the last must be there: finished, with one result and its log, or waiting for a node."""
    await _until_answered(url)
    async with AsyncClient(url) as client:
        await client.delete(DeletionPlan())  # It waits for the deletions that the backup caught in the middle.
        jobs, deleted = await client.jobs(f"1-{2**40}"), await deleted_ids(url)
        results = Counter(record.id for record in await stored_results(url))
        ids = sorted([*(job.id for job in jobs), *(job for job in deleted if job < jobs[-1].id)])
        if ids != list(range(1, len(ids) + 1)):
            return "jobs are missing"
        if results != Counter(job.id for job in jobs if job.state in FINAL_STATES):
            return "results are missing or repeated"
        for job in (job for job in jobs if job.state == "succeeded" and job.name != DOOMED):
            if await client.logs(job) != ledger.whole_log(job.id, job.attempts[-1].number):
                return f"the log of job {job.id} is broken"
    return None
