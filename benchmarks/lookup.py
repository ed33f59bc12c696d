"""python -m benchmarks.lookup [--results N]: how long `results` takes for one submission among many stored results."""

import argparse
import statistics
import subprocess
import time

from benchmarks.rig import BENCHFLEET, Rig

CELLS = 96


def seconds_for(command: list[str]) -> float:
    samples = []
    for _ in range(7):
        started = time.perf_counter()
        subprocess.run(command, capture_output=True, check=True)
        samples.append(time.perf_counter() - started)
    return statistics.median(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=int, default=1_000_000)
    args = parser.parse_args()
    with Rig() as rig:
        rig.start_broker()
        rig.start_controller()
        rig.start_agent("--slots=8")
        rig.await_nodes(1)
        rig.client.run(
            {"command": ["echo", "::metric speed ${n} t/s"], "matrix": {"n": [*range(CELLS)]}}, name="wanted"
        )
        command = [BENCHFLEET, "results", f"--server={rig.url}", "wanted"]
        print(f"{CELLS} results, alone: {seconds_for(command):.2f} s")
        rig.fill_history(args.results)
        print(f"{CELLS} results, among {args.results:,}: {seconds_for(command):.2f} s")


if __name__ == "__main__":
    main()
