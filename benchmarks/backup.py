"""python -m benchmarks.backup: what a backup of a large history costs, and whether it holds up placement."""

import argparse
import os
import subprocess
import time
from pathlib import Path

from benchmarks.rig import BENCHFLEET, MB, Rig, memory, until


def job_seconds(rig: Rig) -> float:
    started = time.monotonic()
    rig.client.run(["true"], gpus=1)
    return time.monotonic() - started


def run_measured(command: list[str], rig: Rig | None) -> tuple[float, float, list[float]]:
    """A command's seconds and peak megabytes, and how long each job took that ran on `rig` meanwhile."""
    started, jobs = time.monotonic(), []
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak = 0.0
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        peak = next((int(line.split()[1]) * 1024 / MB for line in status if line.startswith("VmHWM")), peak)
        jobs += [job_seconds(rig)] if rig else []
        time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"{command[1]} failed with status {process.returncode}")
    return time.monotonic() - started, peak, jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=int, nargs="+", default=[100_000, 1_000_000])
    args = parser.parse_args()
    with Rig() as rig:
        rig.start_broker()
        controller = rig.start_controller()
        rig.start_agent("--simulate=pcie-4")
        rig.await_nodes(1)
        job_seconds(rig)
        for results in sorted(args.results):
            rig.fill_history(results)
            alone, before = max(job_seconds(rig) for _ in range(100)), memory(controller)
            file = rig.folder / f"{results}.backup"
            seconds, peak, jobs = run_measured([BENCHFLEET, "backup", str(file), f"--server={rig.url}"], rig)
            print(
                f"{results:,} results: backup {seconds:.1f} s, {os.path.getsize(file) / MB:.0f} MB, peak {peak:.0f} MB"
            )
            print(
                f"  slowest job: {max(jobs) * 1e3:.0f} ms of {len(jobs)} meanwhile, {alone * 1e3:.0f} ms of 100 before"
            )
            print(f"  controller: {before:.0f} MB before, {memory(controller):.0f} MB after")
            with Rig(sync_always=True) as target:
                target.start_broker()
                until(lambda: "Server is ready" in (target.folder / "broker.log").read_text())
                seconds, peak, _ = run_measured([BENCHFLEET, "restore", str(file), f"--server={target.url}"], None)
                print(f"  restore, each message synced: {seconds:.0f} s, peak {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
