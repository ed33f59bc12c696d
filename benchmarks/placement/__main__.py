"""Prints link quality and utilisation beside two other policies, and the time of a choice; then likewise for gangs."""

import argparse
from itertools import product
from statistics import fmean

from benchfleet.text.terminal import format_table
from benchfleet_proto.shapes import load_shape
from benchmarks.placement import gangs, policies, timing
from benchmarks.placement.replay import MIX, lead, make_jobs, replay

STEADY_LOAD, BACKLOG = 0.6, 10.0
KNOWN_SHAPE_TARGET_MS, NEW_SHAPE_TARGET_MS = 1, 50


def compare_policies(number: int, seeds: int) -> None:
    rows = []
    for preset, hosts in product(("mesh-8", "bridged-8", "pcie-8"), (1, 4)):
        host = load_shape(preset)
        loads = [
            [make_jobs(seed, number, hosts * len(host.gpus), load) for seed in range(seeds)]
            for load in (STEADY_LOAD, BACKLOG)
        ]
        ours: list[list[float]] = []
        for name, policy in {
            "benchfleet": policies.benchfleet(host),
            "sum of scores": policies.sum_of_scores(host, load_shape("pcie-8")),
            "first free": policies.first_free(),
        }.items():
            steady, backlog = ([replay(host, hosts, policy, jobs) for jobs in runs] for runs in loads)
            shares = [
                [run.best_link_share for run in steady],
                [run.best_link_share for run in backlog],
                [run.utilisation for run in backlog],
            ]
            cells = [f"{fmean(column):.1%}" for column in shares]
            if ours:
                cells = [f"{cell} ({lead(a, b)})" for cell, a, b in zip(cells, ours, shares, strict=True)]
            ours = ours or shares
            rows.append([f"{hosts} × {preset}", name, f"{fmean(run.mean_wait for run in steady):.3f}", *cells])
    print(f"{seeds} seeds of {number} jobs; GPUs a job: " + ", ".join(f"{n} ({share:.0%})" for n, share in MIX.items()))
    print("best link: the share of 2 and 4-GPU jobs whose worst link is as good as on the idle host")
    print(f"steady: arrivals ask for {STEADY_LOAD:.0%} of the fleet; backlog: the queue never empties")
    print("wait: in job lengths; in brackets: benchfleet's lead in points, ± two standard errors over the seeds\n")
    print(format_table(["fleet", "policy", "steady: wait", "best link", "backlog: best link", "utilisation"], rows))


def time_choices() -> None:
    small, large = timing.hosts_of_16(), timing.hosts_of_64()
    cases = [
        (f"16, known: {name}", timing.known_shape(host, 500), KNOWN_SHAPE_TARGET_MS) for name, host in small.items()
    ]
    cases += [(f"64, new: {name}", timing.new_shape(host, 40), NEW_SHAPE_TARGET_MS) for name, host in large.items()]
    rows = [
        [name, *(f"{ms:.2f}" for ms in times), f"{target} ({'met' if times.p99 < target else 'MISSED'})"]
        for name, times, target in cases
    ]
    print(format_table(["GPUs, shape", "median ms", "p99", "worst", "target for p99"], rows))
    print(f"\na repeated question: {timing.repeated_question(small['PCIe tree']) * 1000:.2f} µs")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.placement", description=__doc__)
    parser.add_argument("--jobs", type=int, default=3000, help="in each replay")
    parser.add_argument("--seeds", type=int, default=20)
    args = parser.parse_args()
    if args.jobs < 100 or args.seeds < 2:
        parser.error("give at least 100 jobs and 2 seeds")
    compare_policies(args.jobs, args.seeds)
    print()
    time_choices()
    print()
    gangs.report(min(args.jobs, gangs.JOBS), min(args.seeds, gangs.SEEDS), gangs.ROUNDS)


if __name__ == "__main__":
    main()
