"""`benchfleet down`."""

import argparse
import contextlib

from benchfleet.local.cluster import LocalCluster
from benchfleet.text.terminal import print_json, say
from benchfleet.text.wording import counted

EXAMPLES = ["benchfleet down"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print what was stopped as JSON")


def main(args: argparse.Namespace) -> int:
    cluster = LocalCluster()
    guests = cluster.guests()
    cancelled, other_guests = _end_allocations(cluster, guests) if guests else ([], [])
    running = _jobs_here(cluster) if guests else cluster.running_jobs()
    stopped = cluster.down()
    if args.json:
        given_back = {"cancelled_allocations": cancelled} if cancelled else {}
        print_json({"stopped": stopped, "interrupted_jobs": running if stopped else 0} | given_back)
        return 0
    if cancelled:
        print(f"cancelled {counted(len(cancelled), 'Slurm allocation')}; jobs that ran there are queued again")
    if not stopped:
        print("the local cluster is not running")
    else:
        print("the local cluster is down; its jobs and results are kept")
        if running != 0:
            jobs = "any running job" if running is None else counted(running, "running job")
            print(f"{jobs} had to be stopped; each counts as lost, and runs again after `benchfleet up`")
        if other_guests:
            print("the agents on added hosts stay, and so do their jobs, whose results come after `benchfleet up`")
    return 0


def _end_allocations(cluster: LocalCluster, guests: list[str]) -> tuple[list[str], list[str]]:
    """Give Slurm back what would be charged for with no work to do. Returns those nodes, and the guests on hosts."""
    from benchfleet import BenchfleetError
    from benchfleet.client.hosts.slurm.allocations import give_back
    from benchfleet.client.hosts.slurm.folder import AllocationFolder

    folder = AllocationFolder(cluster.home, cluster.home)
    on_hosts = sorted(set(guests).difference(folder.nodes()))
    try:
        return give_back(folder, wait=cluster.running_jobs() is not None), on_hosts
    except BenchfleetError as error:
        say(f"Slurm's allocations may still run; `squeue --me` lists them, and `scancel` ends them: {error}")
        return [], on_hosts


def _jobs_here(cluster: LocalCluster) -> int | None:
    """How many jobs run on the cluster's own nodes. None if the controller cannot say."""
    from benchfleet import BenchfleetError, Client

    plan, access = cluster.plan(), cluster.url_and_creds()
    if not (plan and access and cluster.running_jobs() is not None):
        return None
    with contextlib.suppress(BenchfleetError), Client(*access) as client:
        return len({job for node in client.nodes() if node.name in plan.hosts for job in node.jobs})
    return None
