"""python -m benchmarks.fleet [--nodes N] [--jobs N] [--history N]. The defaults take about seven minutes."""

import argparse
import random
import statistics
import sys
import time
from collections import Counter

import psutil

from benchfleet_proto.api import Receipt
from benchmarks.rig import Rig, cpu_seconds, peak_memory, percentile, until

GPU_MIX = (1, 1, 1, 1, 2, 2, 2, 4, 4, 8)
IDLE_SECONDS = 15


class Fleet:
    def __init__(self, rig: Rig, nodes: int) -> None:
        self.rig, self.client, self.size = rig, rig.client, nodes
        self.broker, self.controller = rig.start_broker(), rig.start_controller()
        rig.await_nodes(0)
        self.ledger = rig.folder / "ledger"
        rig.start("nodes", [sys.executable, "-m", "benchmarks.fleet.nodes", rig.url, str(nodes), str(self.ledger)])
        rig.await_nodes(nodes)

    def submit(self, jobs: int) -> Receipt:
        shapes = [{"name": f"s{position}", "gpus": gpus} for position, gpus in enumerate(GPU_MIX)]
        matrix = {"case": list(range(jobs // len(shapes))), "shape": shapes}
        return self.client.submit({"command": ["bench", "${case}"], "matrix": matrix}, gpus="${shape_gpus}", timeout=60)

    def unfinished(self) -> int:
        return sum(self.client.status().jobs.values())

    def check(self, receipt: Receipt) -> str:
        starts = Counter(map(int, self.ledger.read_text().split()))
        succeeded = sum(record.state == "succeeded" for record in self.client.iter_jobs(receipt))
        twice = sum(starts[job] > 1 for job in receipt.ids)
        return f"{succeeded:,} of {receipt.count:,} succeeded, {twice} ran twice"


def sweep(fleet: Fleet, jobs: int) -> float:
    """The controller's CPU seconds for a job."""
    cpu, broker_cpu, started = cpu_seconds(fleet.controller), cpu_seconds(fleet.broker), time.monotonic()
    receipt = fleet.submit(jobs)
    accepted, answers = time.monotonic() - started, []
    while fleet.unfinished():
        for _ in range(10):
            asked = time.perf_counter()
            fleet.client.show(random.choice(receipt.ids))
            answers.append((time.perf_counter() - asked) * 1000)
            time.sleep(0.1)
    cpu, seconds = cpu_seconds(fleet.controller) - cpu, time.monotonic() - started
    broker_cpu = cpu_seconds(fleet.broker) - broker_cpu
    print(
        f"{fleet.size:,} nodes, {jobs:,} jobs: accepted in {accepted:.2f} s, done in {seconds:.0f} s\n"
        f"  {fleet.check(receipt)}"
    )
    print(
        f"  {jobs / cpu:,.0f} jobs for each second of the controller's CPU (the broker: {jobs / broker_cpu:,.0f})\n"
        f"  peak memory {peak_memory(fleet.controller):.0f} MB"
    )
    print(
        f"  show: median {statistics.median(answers):.1f} ms, p99 {percentile(answers, 0.99):.0f} ms, of {len(answers)}"
    )
    return cpu / jobs


def heartbeats(fleet: Fleet) -> None:
    before = cpu_seconds(fleet.controller)
    time.sleep(IDLE_SECONDS)
    print(f"heartbeats alone: {(cpu_seconds(fleet.controller) - before) / IDLE_SECONDS:.1%} of a core")


def restarts(fleet: Fleet, history: int, jobs: int) -> None:
    fleet.rig.fill_history(history)
    receipt = fleet.submit(jobs)
    for name in ("controller", "broker"):
        time.sleep(3)
        process: psutil.Process = getattr(fleet, name)
        process.kill()
        process.wait()
        time.sleep(0.2)
        killed, size = time.monotonic(), fleet.ledger.stat().st_size
        setattr(fleet, name, getattr(fleet.rig, f"start_{name}")())
        until(lambda: fleet.ledger.stat().st_size > size)  # noqa: B023
        working = time.monotonic() - killed
        fleet.rig.await_nodes(fleet.size)
        heard = time.monotonic() - killed
        print(
            f"{name} killed, {history:,} jobs in the history: "
            f"next job starts in {working:.1f} s, all nodes heard in {heard:.1f} s"
        )
    until(lambda: not fleet.unfinished(), seconds=600, every=0.5)
    print(f"  across both: {fleet.check(receipt)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument(
        "--history", type=int, default=1_000_000, help="finished jobs behind the restarts; 0 skips them"
    )
    parser.add_argument("--nats-server")
    args = parser.parse_args()
    with Rig(args.nats_server) as rig:
        small = sweep(Fleet(rig, args.nodes // 10), args.jobs // 10)
    with Rig(args.nats_server) as rig:
        fleet = Fleet(rig, args.nodes)
        heartbeats(fleet)
        print(f"a job costs {sweep(fleet, args.jobs) / small:.2f}× what it does in a tenth of the fleet")
        if args.history:
            restarts(fleet, args.history, args.jobs // 5)


if __name__ == "__main__":
    main()
