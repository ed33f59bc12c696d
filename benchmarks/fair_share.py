"""python -m benchmarks.fair_share: how long a few short jobs take beside a colleague's sweep of long ones.

The floor is the wait for the first long jobs to end, since nothing is pre-empted, and then the short jobs' own time on
half of the GPUs.
"""

import argparse
import math
import time

from benchfleet import Client
from benchmarks.rig import Rig, until

GPUS = 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", type=float, default=20, help="seconds, for each of 200 jobs")
    parser.add_argument("--short", type=float, default=1, help="seconds, for each of the colleague's jobs")
    parser.add_argument("--jobs", type=int, default=12, help="how many the colleague has")
    parser.add_argument("--gpus-per-long-job", type=int, default=1, choices=[1, 2, 3])
    args = parser.parse_args()
    with Rig() as rig, Client(rig.url, owner="colleague") as colleague:
        rig.start_broker()
        rig.start_controller()
        rig.start_agent(f"--simulate={GPUS}")
        rig.await_nodes(1)
        rig.client.submit(["sleep", str(args.long)], repeat=200, gpus=args.gpus_per_long_job)
        began = time.monotonic()
        until(lambda: rig.client.status().jobs["running"] == GPUS // args.gpus_per_long_job)
        records = colleague.run(["sleep", str(args.short)], repeat=args.jobs)
        seconds = time.monotonic() - began
    assert [record.state for record in records] == ["succeeded"] * args.jobs
    floor = args.long + math.ceil(args.jobs / (GPUS // 2)) * args.short
    print(f"{args.jobs} jobs of {args.short:g} s beside 200 of {args.long:g} s on {GPUS} GPUs: {seconds:.1f} s")
    print(f"the floor, with half of the GPUs from the moment that any is free: {floor:.1f} s")


if __name__ == "__main__":
    main()
