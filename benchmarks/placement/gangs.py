"""Prints the share of gangs under one switch beside two other policies, then the time to place among 1,000 nodes."""

import argparse
import gc
import heapq
import time
from collections.abc import Callable, Iterator
from itertools import count
from random import Random
from statistics import fmean, median
from typing import NamedTuple

from benchfleet.jobfile import load_job
from benchfleet.judge.verdict import Verdict
from benchfleet.server.scheduler import attempts, submissions
from benchfleet.server.scheduler.core import Core
from benchfleet.server.scheduler.gangs import Placement
from benchfleet.server.scheduler.jobs import Job
from benchfleet.server.scheduler.planner import Planner
from benchfleet.server.scheduler.state import State
from benchfleet.text.terminal import format_table
from benchfleet_proto.messages import Exit, Heartbeat, Inventory
from benchfleet_proto.protocol import PROTOCOL
from benchfleet_proto.shapes import load_shape
from benchfleet_proto.spec import Origin
from benchmarks.placement.replay import lead

SIZES = {1: 0.40, 2: 0.20, 3: 0.05, 4: 0.15, 6: 0.05, 8: 0.10, 16: 0.04, 32: 0.01}
"""The share of jobs that take so many whole nodes."""
LOADS = (0.5, 0.7, 0.85)
GPUS = 8
TARGET_MS = 5
JOBS, SEEDS, ROUNDS = 2000, 6, 200


class Tree(NamedTuple):
    """Nodes are numbered along the tree, which is the order in which first fit does best."""

    nodes: int
    per_leaf: int
    leaves_per_spine: int

    def leaf(self, node: int) -> int:
        return node // self.per_leaf

    def spine(self, leaf: int) -> int:
        return leaf // self.leaves_per_spine


class Start(NamedTuple):
    """A job of a schedule."""

    at: float
    until: float
    size: int


Policy = Callable[[Tree, set[int], int], list[int]]
"""Given the free nodes and a size, returns the nodes to take."""


def first_fit(tree: Tree, free: set[int], size: int) -> list[int]:
    return sorted(free)[:size]


def slurm_tree(tree: Tree, free: set[int], size: int) -> list[int]:
    """A model of Slurm's topology/tree, for whole nodes of equal weight and without `--switches`.

    It takes one leaf after another: the nearest to those taken, and then the tightest that holds the rest. If none
    does, it takes the largest leaf under the tightest spine that does, or else under the largest spine.
    """
    leaves: dict[int, list[int]] = {}
    for node in sorted(free):
        leaves.setdefault(tree.leaf(node), []).append(node)
    taken: list[int] = []
    while rest := size - len(taken):
        under = dict.fromkeys(map(tree.spine, leaves), 0)
        for leaf, nodes in leaves.items():
            under[tree.spine(leaf)] += len(nodes)
        used = set(map(tree.leaf, taken))
        ranked = []
        for leaf, nodes in leaves.items():
            distance, above = sum(tree.spine(leaf) != tree.spine(other) for other in used), under[tree.spine(leaf)]
            fit = (0, len(nodes), 0) if len(nodes) >= rest else (1, above, -len(nodes))
            ranked.append((distance, fit if above >= rest else (2, -above, -len(nodes)), leaf))
        taken += leaves.pop(min(ranked)[-1])[:rest]
    return taken


class Fleet:
    """The controller's own scheduler, with nodes that obey at once."""

    def __init__(self, tree: Tree, shape: str = "nvswitch-8", per_domain: int | None = None) -> None:
        self._core = Core(State(0.0, 0.0), lambda _: Verdict(None, 0), "cluster", 30.0, Random(0))
        # It plans before each flush, in place of the core's own, so that starting an attempt is left out of the time.
        self._planner = Planner(self._core.context, self._start)
        self._placed_at: float | None = None
        self._keys = count()
        topology = load_shape(shape)
        for node in range(tree.nodes):
            inventory = Inventory(
                topology=topology,
                slots=GPUS,
                protocol=PROTOCOL,
                network=f"dc/spine{tree.spine(tree.leaf(node))}/leaf{tree.leaf(node)}",
                nvlink_domain=f"rack.{node // per_domain}" if per_domain else None,
            )
            beat = Heartbeat(incarnation="1", session="1", sequence=0, inventory_digest="1", inventory=inventory)
            self._core.hear_beat(str(node), beat)
        self._core.flush()

    def submit(self, **options: object) -> tuple[int, float]:
        """The job's id, and the seconds of CPU until it was placed, or else had its reservation."""
        core, self._placed_at = self._core, None
        spec = load_job({"command": "true"}, options)
        submitted = submissions.draft(core.context, str(next(self._keys)), spec, Origin(owner="bench"))
        core.submit(submitted)
        began = time.process_time()
        self._planner.plan(0.0)
        seconds = (self._placed_at or time.process_time()) - began
        core.flush()
        return submitted.id, seconds

    def _start(self, job: Job, placement: Placement) -> None:
        self._placed_at = time.process_time()
        attempts.start(self._core.context, job, placement)

    def nodes_of(self, job: int) -> list[int]:
        attempt = self._core.state.jobs[job].attempt
        return [int(share.node) for share in attempt.record.nodes] if attempt else []

    def end(self, job: int) -> None:
        if attempt := self._core.state.jobs[job].attempt:
            for share in attempt.record.nodes:
                self._core.rank_ended(share.node, Exit(token=attempt.token))
        else:
            self._core.cancel([(job, job)], "bench")
        self._planner.plan(0.0)
        self._core.flush()


def make_schedule(seed: int, jobs: int, nodes: int, load: float) -> list[Start]:
    """First come, first served. When a job starts depends only on how many nodes are free, so on no policy."""
    chance, schedule = Random(seed), []
    rate = load * nodes / sum(size * share for size, share in SIZES.items())
    running: list[tuple[float, int]] = []
    arrival = now = 0.0
    free = nodes
    for size in chance.choices(list(SIZES), list(SIZES.values()), k=jobs):
        arrival += chance.expovariate(rate)
        now = max(now, arrival)
        while running and (running[0][0] <= now or free < size):
            until, freed = heapq.heappop(running)
            now, free = max(now, until), free + freed
        schedule.append(Start(now, now + chance.expovariate(1), size))
        heapq.heappush(running, (schedule[-1].until, size))
        free -= size
    return schedule


def utilisation(schedule: list[Start], nodes: int) -> float:
    """Until the last job starts."""
    last = schedule[-1].at
    return sum((min(job.until, last) - job.at) * job.size for job in schedule) / (last * nodes)


def _steps(schedule: list[Start]) -> Iterator[tuple[list[int], int]]:
    """For each start: the positions of the jobs that have ended before it, and its size."""
    running: list[tuple[float, int]] = []
    for position, job in enumerate(schedule):
        ended = []
        while running and running[0][0] <= job.at:
            ended.append(heapq.heappop(running)[1])
        heapq.heappush(running, (job.until, position))
        yield ended, job.size


def replay_model(tree: Tree, policy: Policy, schedule: list[Start]) -> list[list[int]]:
    free, placed = set(range(tree.nodes)), list[list[int]]()
    for ended, size in _steps(schedule):
        free.update(*(placed[position] for position in ended))
        placed.append(policy(tree, free, size))
        free.difference_update(placed[-1])
    return placed


def replay_benchfleet(tree: Tree, schedule: list[Start]) -> list[list[int]]:
    fleet, ids, placed = Fleet(tree), list[int](), []
    for ended, size in _steps(schedule):
        for position in ended:
            fleet.end(ids[position])
        ids.append(fleet.submit(nodes=size, gpus=GPUS)[0])
        placed.append(fleet.nodes_of(ids[-1]))
        assert len(placed[-1]) == size, "a job waited, so utilisation would not be equal"
    return placed


def closeness(tree: Tree, placed: list[list[int]]) -> tuple[float, float]:
    """The share under one leaf of the gangs that a leaf could hold, and the share of all gangs under one spine."""
    gangs = [(len(nodes), set(map(tree.leaf, nodes))) for nodes in placed if len(nodes) > 1]
    return (
        fmean(len(leaves) == 1 for size, leaves in gangs if size <= tree.per_leaf),
        fmean(len(set(map(tree.spine, leaves))) == 1 for _, leaves in gangs),
    )


def compare_policies(jobs: int, seeds: int) -> None:
    rows = []
    for tree in (Tree(128, 8, 4), Tree(256, 16, 4)):
        for load in LOADS:
            schedules = [make_schedule(seed, jobs, tree.nodes, load) for seed in range(seeds)]
            used = fmean(utilisation(schedule, tree.nodes) for schedule in schedules)
            ours = [closeness(tree, replay_benchfleet(tree, schedule)) for schedule in schedules]
            fleet = f"{tree.nodes} nodes, {tree.per_leaf} a leaf"
            rows.append([fleet, f"{used:.0%}", "benchfleet", *(f"{fmean(one):.1%}" for one in zip(*ours, strict=True))])
            for name, policy in {"Slurm's tree (model)": slurm_tree, "first fit": first_fit}.items():
                theirs = [closeness(tree, replay_model(tree, policy, schedule)) for schedule in schedules]
                columns = zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True)
                rows.append([fleet, f"{used:.0%}", name, *(f"{fmean(b):.1%} ({lead(a, b)})" for a, b in columns)])
    print(
        f"{seeds} seeds of {jobs} jobs; nodes a job: " + ", ".join(f"{n} ({share:.0%})" for n, share in SIZES.items())
    )
    print("every policy starts the same jobs at the same times; one switch: of the gangs that a leaf could hold")
    print("in brackets: benchfleet's lead in points, ± two standard errors over the seeds\n")
    print(format_table(["fleet", "utilisation", "policy", "one switch", "one spine"], rows))


def time_placing(rounds: int) -> None:
    rows = []
    for name, fleet, busy_gpus, jobs in (
        ("idle, 16 a leaf", Fleet(Tree(1000, 16, 8)), GPUS, 0),
        ("idle, 8 a leaf, 18 a domain", Fleet(Tree(1000, 8, 8), per_domain=18), GPUS, 0),
        ("half the nodes busy", Fleet(Tree(1000, 16, 8)), GPUS, 1000),
        ("half the GPUs busy, cube mesh", Fleet(Tree(1000, 16, 8), "mesh-8"), 2, 4000),
    ):
        ids = [fleet.submit(gpus=busy_gpus)[0] for _ in range(jobs)]
        for job in Random(0).sample(ids, jobs // 2):
            fleet.end(job)
        gc.collect()
        gc.freeze()
        for size, near in ((1, False), (4, False), (16, True), (64, False), (256, False)):
            times = []
            for _ in range(rounds):
                job, seconds = fleet.submit(nodes=size, gpus=busy_gpus, near=near)
                outcome = "placed" if fleet.nodes_of(job) else "reserved"
                times.append(seconds * 1000)
                fleet.end(job)
            p99 = sorted(times)[len(times) * 99 // 100]
            verdict = f"{TARGET_MS} ({'met' if p99 < TARGET_MS else 'MISSED'})"
            rows.append([name, f"{size}{', near' * near}", outcome, f"{median(times):.2f}", f"{p99:.2f}", verdict])
    print(format_table(["1,000 nodes", "gang", "outcome", "median ms", "p99", "target for p99"], rows))


def report(jobs: int, seeds: int, rounds: int) -> None:
    compare_policies(jobs, seeds)
    print()
    time_placing(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.placement.gangs", description=__doc__)
    parser.add_argument("--jobs", type=int, default=JOBS, help="in each replay")
    parser.add_argument("--seeds", type=int, default=SEEDS)
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="of each timing")
    args = parser.parse_args()
    if args.jobs < 100 or args.seeds < 2 or args.rounds < 1:
        parser.error("give at least 100 jobs, 2 seeds and 1 round")
    report(args.jobs, args.seeds, args.rounds)


if __name__ == "__main__":
    main()
