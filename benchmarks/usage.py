"""python -m benchmarks.usage: how long `usage` takes over many results, and how long a job takes meanwhile.

The results are copies of a real one, written straight into the controller's index. The floor is reading their rows.
"""

import argparse
import asyncio
import contextlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
from msgspec.structs import replace

from benchfleet import Client
from benchfleet.server.store.index import ROWS_PER_BATCH, Index
from benchfleet_proto import subjects
from benchfleet_proto.record import JobRecord
from benchmarks.rig import Rig, memory

OWNERS = 5


async def fill(index: Index, sample: JobRecord, results: int) -> None:
    for first in range(2, results + 1, ROWS_PER_BATCH):
        ids = range(first, min(first + ROWS_PER_BATCH, results + 1))
        copies = [msgspec.json.encode(replace(sample, id=job, owner=f"owner{job % OWNERS}")) for job in ids]
        index.add(subjects.RESULTS_STREAM, copies, 1)
        await index.save()


def job_seconds(client: Client) -> float:
    began = time.monotonic()
    client.run(["true"])
    return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=int, default=1_000_000, help="each takes about 2 kB in the temporary folder")
    args = parser.parse_args()
    with Rig() as rig, Client(rig.url) as asking, ThreadPoolExecutor() as threads:
        rig.start_broker()
        controller = rig.start_controller()
        rig.start_agent("--simulate=4")
        rig.await_nodes(1)
        (sample,) = rig.client.run(["true"])
        controller.terminate()
        controller.wait()
        with contextlib.closing(Index(rig.folder / "controller")) as index:
            asyncio.run(fill(index, sample, args.results))
            began = time.monotonic()
            rows = sum(1 for _ in index.between(1, args.results))
            floor = time.monotonic() - began
        controller = rig.start_controller()
        rig.await_nodes(1)
        idle, before = [job_seconds(rig.client) for _ in range(20)], memory(controller)
        began, answer, meanwhile = time.monotonic(), threads.submit(asking.usage), list[float]()
        while not (meanwhile and answer.done()):
            meanwhile.append(job_seconds(rig.client))
        seconds, counted = time.monotonic() - began, sum(line.jobs for line in answer.result())
        assert counted >= rows == args.results
        print(f"usage over {counted:,} results: {seconds:.1f} s; only reading their rows: {floor:.1f} s")
        print(f"the controller's memory: {before:.0f} MB before, {memory(controller):.0f} MB after")
        for title, times in (("idle", idle), ("meanwhile", meanwhile)):
            print(f"a job, {title}: median {statistics.median(times) * 1e3:.0f} ms, longest {max(times) * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
