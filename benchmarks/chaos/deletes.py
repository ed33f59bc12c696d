"""Deletions during the storm. Each `delete` is killed at a random moment, and then run again."""

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from random import Random

import msgspec
import nats

from benchfleet import AsyncClient, UnreachableError
from benchfleet.bus.reader import StreamReader
from benchfleet.text import ranges
from benchfleet_proto import subjects
from benchfleet_proto.deletions import Deletion
from benchfleet_proto.record import JobRecord
from benchmarks.chaos.changes import insisting
from benchmarks.chaos.parts import Parts, Process

DOOMED = "doomed"
MARKER = b"forget-me-not"
JOBS = 10
SETTLE_SECONDS = 60


class Deletes:
    def __init__(self, folder: Path, seed: int) -> None:
        self.count = self.half_erased = 0
        self.broken: list[str] = []
        self._folder, self._chance = folder, Random(seed)
        self._deleted: set[int] = set()

    async def run(self, url: str, is_over: Callable[[], bool]) -> None:
        async with AsyncClient(url, owner="chaos") as client:
            while not is_over():
                with contextlib.suppress(UnreachableError):  # `audit` deletes what this may leave.
                    receipt = await client.submit(["echo", MARKER.decode()], name=DOOMED, repeat=JOBS, max_attempts=100)
                    await client.wait(receipt)
                    await self._delete(client, url, f"@{receipt.submission}")
                    self._deleted.update(receipt.ids)

    async def _delete(self, client: AsyncClient, url: str, submission: str) -> None:
        command = [sys.executable, "-m", "benchfleet", "delete", submission, "--yes", f"--server={url}"]
        first = Process("delete", self._folder / "delete", command)
        try:
            await asyncio.sleep(self._chance.uniform(0.1, 1.5))
        finally:
            first.kill()
        await insisting(lambda: client.delete(submission))
        self.count += 1

    async def audit(
        self, parts: Parts, broker_kills: int, stored_results: Callable[[str], Awaitable[list[JobRecord]]]
    ) -> None:
        async with AsyncClient(parts.url, owner="chaos") as client:
            left = [record for record in await client.jobs(f"1-{2**40}") if record.name == DOOMED]
            if back := self._deleted.intersection(record.id for record in left):
                self.broken.append(f"job {min(back)} is back")
            if left:
                await client.delete(await client.wait(left))
        if any(record.name == DOOMED for record in await stored_results(parts.url)):
            self.broken.append("a deleted result is in the stream")
        store, *folders = (process.state for process in parts.processes)
        # A broker that is killed while it overwrites a message keeps that one's bytes.
        self.half_erased = sum(path.read_bytes().count(MARKER) for path in _holders([store]))
        folders += [store] * (self.half_erased > broker_kills)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SETTLE_SECONDS):  # A standby, or a node that was away, may not be done.
                while _holders(folders):
                    await asyncio.sleep(0.5)
        self.broken += (f"its bytes are in {path.relative_to(self._folder)}" for path in _holders(folders))


def _holders(folders: list[Path]) -> list[Path]:
    found = []
    for path in (path for folder in folders for path in folder.rglob("*")):
        with contextlib.suppress(OSError):
            if path.is_file() and MARKER in path.read_bytes():
                found.append(path)
    return found


async def deleted_ids(url: str) -> list[int]:
    async with await nats.connect(url) as connection:
        reader = StreamReader(connection, subjects.DELETIONS_STREAM, subjects.DELETION_BEGUN)
        deletions = [msgspec.json.decode(message.data, type=Deletion) async for message in reader.backlog()]
    return [job for deletion in deletions for job in ranges.ids_in(deletion.jobs)]
