"""Replays a seeded mix of jobs, first come first served. A job takes as long on bad links as on good ones."""

import heapq
import random
from collections.abc import Iterable, Sequence
from itertools import combinations
from statistics import fmean, stdev
from typing import NamedTuple

from benchfleet_proto.topology import Topology, link_rank
from benchmarks.placement.policies import Gpus, Policy

MIX = {1: 0.45, 2: 0.3, 4: 0.2, 8: 0.05}
"""The share of jobs of each size."""


class Job(NamedTuple):
    arrival: float
    gpus: int
    duration: float


class Outcome(NamedTuple):
    best_link_share: float
    """Of the jobs of 2 and 4 GPUs. The others get their host's best under any policy."""
    utilisation: float
    mean_wait: float
    """In mean job durations."""


def make_jobs(seed: int, number: int, fleet_gpus: int, load: float) -> list[Job]:
    """`load` is the share of the fleet that the arrivals ask for; above 1 the queue never empties."""
    chance, now, jobs = random.Random(seed), 0.0, []
    rate = load * fleet_gpus / sum(size * share for size, share in MIX.items())
    for size in chance.choices(list(MIX), list(MIX.values()), k=number):
        now += chance.expovariate(rate)
        jobs.append(Job(now, size, chance.expovariate(1)))
    return jobs


def replay(host: Topology, hosts: int, policy: Policy, jobs: list[Job]) -> Outcome:
    def worst_link(gpus: Iterable[int]) -> int:
        return min(link_rank(host.links[a][b]) for a, b in combinations(gpus, 2))

    everything = range(len(host.gpus))
    best = {size: max(map(worst_link, combinations(everything, size))) for size in (2, 4)}
    fleet = [frozenset(everything)] * hosts
    running: list[tuple[float, int, Gpus]] = []
    now, waited, got_best = 0.0, 0.0, []
    for job in jobs:
        now = max(now, job.arrival)
        while (running and running[0][0] <= now) or (placed := policy(fleet, job.gpus)) is None:
            end, position, gpus = heapq.heappop(running)
            now = max(now, end)
            fleet[position] = fleet[position].union(gpus)
        position, gpus = placed
        if len(fleet[position].intersection(gpus)) != job.gpus:
            raise RuntimeError(f"a job of {job.gpus} was given {gpus}, with {sorted(fleet[position])} free")
        fleet[position] = fleet[position].difference(gpus)
        heapq.heappush(running, (now + job.duration, position, gpus))
        waited += now - job.arrival
        if job.gpus in best:
            got_best.append(worst_link(gpus) == best[job.gpus])
    used = sum(job.gpus * job.duration for job in jobs)
    return Outcome(
        sum(got_best) / len(got_best), used / (max(running)[0] * hosts * len(everything)), waited / len(jobs)
    )


def lead(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """How far one share is ahead of another, in points, ± two standard errors over the seeds."""
    leads = [100 * (a - b) for a, b in zip(ours, theirs, strict=True)]
    return f"{fmean(leads):+.1f} ± {2 * stdev(leads) / len(leads) ** 0.5:.1f}"
