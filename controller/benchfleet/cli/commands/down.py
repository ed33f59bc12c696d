"""`benchfleet down`."""

import argparse
import contextlib

from benchfleet.local.cluster import LocalCluster
from benchfleet.text.terminal import print_json
from benchfleet.text.wording import counted

EXAMPLES = ["benchfleet down"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print what was stopped as JSON")


def main(args: argparse.Namespace) -> int:
    cluster = LocalCluster()
    guests = cluster.guests()
    running = _jobs_here(cluster) if guests else cluster.running_jobs()
    stopped = cluster.down()
    if args.json:
        print_json({"stopped": stopped, "interrupted_jobs": running if stopped else 0})
    elif not stopped:
        print("the local cluster is not running")
    else:
        print("the local cluster is down; its jobs and results are kept")
        if running != 0:
            jobs = "any running job" if running is None else counted(running, "running job")
            print(f"{jobs} had to be stopped; each counts as lost, and runs again after `benchfleet up`")
        if guests:
            print("the agents on added hosts stay, and so do their jobs, whose results come after `benchfleet up`")
    return 0


def _jobs_here(cluster: LocalCluster) -> int | None:
    """How many jobs run on the cluster's own nodes. None if the controller cannot say."""
    from benchfleet import BenchfleetError, Client

    plan, access = cluster.plan(), cluster.url_and_creds()
    if not (plan and access and cluster.running_jobs() is not None):
        return None
    with contextlib.suppress(BenchfleetError), Client(*access) as client:
        return len({job for node in client.nodes() if node.name in plan.hosts for job in node.jobs})
    return None
