"""python -m benchmarks.chaos: a sweep under random kills, freezes and partitions on loopback.

It exits with 1 if any job was lost, ran twice, has a broken log or has two results.
"""

import argparse
import asyncio
import contextlib
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import nats

from benchfleet import AsyncClient, UnreachableError
from benchfleet.bus.reader import StreamReader
from benchfleet.client.channel import Channel
from benchfleet.jobfile import load_job
from benchfleet_proto import api, subjects
from benchfleet_proto.errors import BenchfleetError
from benchfleet_proto.record import JobRecord
from benchfleet_proto.spec import Origin
from benchmarks.chaos import ledger
from benchmarks.chaos.changes import Changes
from benchmarks.chaos.deletes import Deletes
from benchmarks.chaos.parts import Parts
from benchmarks.chaos.restores import Restores
from benchmarks.chaos.storm import Storm

NODE_TIMEOUT_SECONDS = 3.0
LONG_FAULT_SECONDS = 4.0
JOB_SECONDS = 0.3
JOBS_PER_SUBMISSION = 10
LEAD = 0.03
"""The share of the jobs that is submitted ahead of the faults, so that work and faults last equally long."""
STALL_SECONDS = 90


class Run:
    def __init__(self, args: argparse.Namespace, folder: Path, parts: Parts) -> None:
        self._args, self._parts = args, parts
        self._ledger = folder / "ledger"
        self._ledger.touch()
        self._storm = Storm(parts.processes, args.seed, LONG_FAULT_SECONDS)
        self._restores = Restores(folder, args.nats_server, args.seed)
        self._changes = Changes(args.seed)
        self._deletes = Deletes(folder, args.seed)
        self._acknowledged: list[int] = []
        self._finished = 0

    async def measure(self) -> bool:
        async with AsyncClient(self._parts.url, owner="chaos") as client:
            await _until_ready(client, self._args.nodes)
            started = time.monotonic()
            try:
                async with asyncio.timeout(STALL_SECONDS) as stall, asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._submit(client, tasks, stall))
                    tasks.create_task(self._restores.back_up(self._parts.url, self._args.backups, self._progress))
                    tasks.create_task(self._changes.run(self._parts.url, self._acknowledged, self._is_over))
                    tasks.create_task(self._deletes.run(self._parts.url, self._is_over))
                    faults = tasks.create_task(self._storm.run(self._args.faults, self._progress))
                    while not faults.done() or self._finished < self._args.jobs:
                        self._storm.restart_the_dead()
                        await asyncio.sleep(0.1)
            except TimeoutError:
                print(f"no job ended for {STALL_SECONDS} s; {self._finished} had")
            seconds = time.monotonic() - started
            await _until_ready(client, self._args.nodes)
            logs = {}
            for job in self._acknowledged:
                with contextlib.suppress(BenchfleetError):
                    logs[job] = await client.logs(job)
            epoch = (await client.status()).epoch
        results = await _stored_results(self._parts.url)
        found = ledger.audit(self._acknowledged, self._ledger.read_text(), results, logs)
        await self._deletes.audit(self._parts, self._storm.counts["broker", "kill"], _stored_results)
        await self._restores.audit(_stored_results)
        self._report(found, seconds, epoch)
        return (
            found.is_clean
            and not self._changes.broken
            and not self._restores.broken
            and not self._deletes.broken
            and self._finished == self._args.jobs
            and not self._crashes()
        )

    def _is_over(self) -> bool:
        return bool(self._finished >= self._args.jobs)

    def _progress(self) -> float:
        return float(self._finished / self._args.jobs + LEAD / 2)

    async def _submit(self, client: AsyncClient, tasks: asyncio.TaskGroup, stall: asyncio.Timeout) -> None:
        # The client's own `submit` gives up after some seconds. This is the same request, sent until it is answered.
        channel = Channel(self._parts.url, None, lambda text: None)
        jobs, faults = self._args.jobs, self._args.faults
        try:
            for first in range(0, jobs, JOBS_PER_SUBMISSION):
                while faults and first / jobs > self._storm.counts.total() / faults + LEAD:
                    await asyncio.sleep(0.02)
                options = {"name": "chaos", "repeat": min(JOBS_PER_SUBMISSION, jobs - first), "max_attempts": 100}
                spec = load_job(ledger.command(self._ledger, JOB_SECONDS), options)
                request = api.Submit(key=os.urandom(16).hex(), spec=spec, origin=Origin(owner="chaos"))
                receipt = await channel.call(request, api.Receipt, math.inf)
                self._acknowledged += receipt.ids
                tasks.create_task(self._count_ends(client, receipt, stall))
        finally:
            await channel.close()

    async def _count_ends(self, client: AsyncClient, receipt: api.Receipt, stall: asyncio.Timeout) -> None:
        with contextlib.suppress(UnreachableError):  # The audit reports the jobs that the cluster forgot.
            async for _ in client.as_finished(receipt):
                self._finished += 1
                stall.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)

    def _crashes(self) -> int:
        bugs = sum(process.log.read_text().count('"event": "bug"') for process in self._parts.processes)
        return bugs + len(self._storm.exited)

    def _report(self, found: ledger.Audit, seconds: float, epoch: int) -> None:
        counts = self._storm.counts
        print(f"{len(self._acknowledged)} jobs under {counts.total()} faults in {seconds:.0f} s, in {epoch} terms")
        for role in sorted({role for role, _ in counts}):
            kinds = ", ".join(f"{count} × {fault}" for (of, fault), count in sorted(counts.items()) if of == role)
            print(f"  {role:<12}{kinds}")
        for title, jobs in (
            ("jobs lost", found.lost),
            ("run twice", found.run_twice),
            ("broken logs", found.broken_logs),
            ("duplicate results", found.duplicate_results),
            (f"not held by one of {self._changes.pauses} pauses", self._changes.broken),
        ):
            print(f"{title:<34}{len(jobs):>5}  {' '.join(map(str, jobs[:10]))}".rstrip())
        restores = self._restores
        print(f"{len(restores.backups)} backups were restored, after {restores.kills} restores that were killed")
        print(f"{'broken restores':<34}{len(restores.broken):>5}  {'; '.join(restores.broken)}".rstrip())
        title, broken = f"left by {self._deletes.count} killed deletes", self._deletes.broken
        print(f"{title:<34}{len(broken):>5}  {'; '.join(broken)}".rstrip())
        print(f"{'half erased by a killed broker':<34}{self._deletes.half_erased:>5}")
        print(f"{'crashes':<34}{self._crashes():>5}  {' '.join(self._storm.exited)}".rstrip())
        print(f"{'run again after a node was lost':<34}{len(found.moved):>5}")


async def _until_ready(client: AsyncClient, nodes: int) -> None:
    async with asyncio.timeout(STALL_SECONDS):
        while True:
            with contextlib.suppress(UnreachableError):
                if len((await client.status()).nodes_heard) == nodes:
                    return
            await asyncio.sleep(0.1)


async def _stored_results(url: str) -> list[JobRecord]:
    async with await nats.connect(url) as connection:
        reader = StreamReader(connection, subjects.RESULTS_STREAM, f"{subjects.RESULTS}.>")
        return [msgspec.json.decode(message.data, type=JobRecord) async for message in reader.backlog()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--backups", type=int, default=4, help="each is then restored, with kills")
    parser.add_argument("--nodes", type=int, default=4, help="each has 4 simulated GPUs")
    parser.add_argument("--seed", type=int, default=1, help="picks the faults; their timing is not repeatable")
    parser.add_argument("--nats-server", default=shutil.which("nats-server", path=f"{os.environ['PATH']}:/usr/sbin"))
    args = parser.parse_args()
    if not args.nats_server:
        parser.error("there is no nats-server on PATH; name one with --nats-server")
    if min(args.jobs, args.nodes) < 1 or args.faults < 0:
        parser.error("--jobs and --nodes must be at least 1, and --faults at least 0")
    for name in [name for name in os.environ if name.startswith("BENCHFLEET_")]:
        del os.environ[name]
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    print(subprocess.check_output([args.nats_server, "-v"], text=True).strip(), f"seed {args.seed}", sep=", ")
    folder, parts, passed = Path(tempfile.mkdtemp(prefix="benchfleet-chaos-")), Parts(), False
    try:
        parts.start(folder, args.nats_server, [f"node{number}" for number in range(args.nodes)], NODE_TIMEOUT_SECONDS)
        passed = asyncio.run(Run(args, folder, parts).measure())
    finally:
        parts.close()
        if passed:
            shutil.rmtree(folder)
        else:
            print(f"the ledger and every process's log are in {folder}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
