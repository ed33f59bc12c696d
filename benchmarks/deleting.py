"""python -m benchmarks.deleting: how long a job takes from submission to result while many others are deleted.

The floor is the same job on the same cluster before the deletion. It exits with 1 if any took over a second, or if
a file still holds the deleted jobs' command when `delete` ends.
"""

import argparse
import contextlib
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.rig import BENCHFLEET, Rig, memory, percentile, until

MARKER = "forget-me-not"
PROBE_PAUSE_SECONDS = 0.2
IDLE_PROBES = 25


def probe(rig: Rig, processes: list[psutil.Process], is_over: Callable[[int], bool]) -> tuple[list[float], float]:
    """Run short jobs one after another. Returns how long each took, and the processes' most memory."""
    seconds: list[float] = []
    most = 0.0
    while not is_over(len(seconds)):
        started = time.monotonic()
        rig.client.run(["true"], name="probe")
        seconds.append(time.monotonic() - started)
        with contextlib.suppress(psutil.Error):
            most = max(most, memory(*processes))
        time.sleep(PROBE_PAUSE_SECONDS)
    return seconds, most


def holders(rig: Rig) -> list[Path]:
    found = []
    for path in rig.folder.rglob("*"):
        with contextlib.suppress(OSError):
            if path.is_file() and MARKER.encode() in path.read_bytes():
                found.append(path)
    return found


def measure(rig: Rig, args: argparse.Namespace) -> bool:
    rig.start_broker()
    controller = rig.start_controller()
    rig.start_agent("--simulate=nvswitch-8")
    rig.await_nodes(1)
    rig.client.run(["true"], name="probe")
    rig.fill_history(args.history)
    receipt = rig.client.submit(["echo", MARKER], name="doomed", repeat=args.jobs, gpus=1 if args.run else 99)
    if not args.run:
        rig.client.cancel(receipt)
    until(lambda: not ((status := rig.client.status()).unpublished or any(status.jobs.values())), 3600, every=0.5)
    idle, before = probe(rig, [controller], lambda count: count == IDLE_PROBES)
    started = time.monotonic()
    with subprocess.Popen([BENCHFLEET, "delete", "doomed", "--yes", f"--server={rig.url}"]) as command:
        busy, during = probe(rig, [controller], lambda count: count > 0 and command.poll() is not None)
    ended = time.monotonic()
    print(f"{args.jobs:,} jobs deleted in {ended - started:.1f} s, beside {args.history:,} that stay")
    print(f"{'':<18}{'jobs':>6}{'median':>10}{'slowest':>10}{'controller':>12}")
    for title, seconds, megabytes in (("before", idle, before), ("while deleting", busy, during)):
        times = "".join(f"{1000 * value:>7.0f} ms" for value in (percentile(seconds, 0.5), max(seconds)))
        print(f"{title:<18}{len(seconds):>6}{times}{megabytes:>9.0f} MB")
    left = holders(rig)
    print(f"{len(left)} files hold their command")
    return command.returncode == 0 and max(busy) < 1 and not left


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--history", type=int, default=0, help="how many earlier jobs stay")
    parser.add_argument("--run", action="store_true", help="run the jobs, so that they have logs; else cancel them")
    parser.add_argument("--sync", action="store_true", help="set sync_interval: always, as `init` does")
    parser.add_argument("--nats-server")
    args = parser.parse_args()
    with Rig(args.nats_server, sync_always=args.sync) as rig:
        return 0 if measure(rig, args) else 1


if __name__ == "__main__":
    sys.exit(main())
