"""`benchfleet up`."""

import argparse
import contextlib

from benchfleet.client.cluster_address import named_cluster
from benchfleet.local.cluster import LocalCluster
from benchfleet.text.terminal import print_json, printable, say
from benchfleet.text.wording import counted
from benchfleet_proto.errors import InputError

EXAMPLES = [
    "benchfleet up",
    "benchfleet up --slots 4",
    "benchfleet up --simulate nvswitch-8 --simulate pcie-8",
    "benchfleet up --reset",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--simulate",
        action="append",
        default=[],
        metavar="SHAPE",
        help="simulate a GPU host: a preset, a saved `nvidia-smi topo -m` or a line of `nodes --json`. "
        "Repeat it for several hosts. It is remembered",
    )
    parser.add_argument("--slots", type=int, metavar="N", help="jobs at once on each host. It is remembered")
    parser.add_argument("--reset", action="store_true", help="forget the earlier --simulate and --slots")
    parser.add_argument("--json", action="store_true", help="print the server, credentials and nodes as JSON")


def main(args: argparse.Namespace) -> int:
    cluster = LocalCluster()
    started = cluster.up(args.simulate, args.slots, reset=args.reset)
    plan = cluster.plan()
    assert plan
    if args.json:
        creds = {"creds": cluster.credentials("operator"), "subscriber_creds": cluster.credentials("subscriber")}
        paths = {key: str(path) for key, path in {"home": cluster.home, **creds}.items()}
        print_json({"server": plan.url, **paths, "nodes": list(plan.hosts), "started": started})
    else:
        nodes = ", ".join(f"{node} (simulating {shape})" if shape else node for node, shape in plan.hosts.items())
        nodes = nodes or "no node on this host"
        nodes += f", and {counted(len(guests), 'added node')}" if (guests := cluster.guests()) else ""
        print(printable(f"the local cluster {'is up' if started else 'was already up'} at {plan.url}, with {nodes}"))
        print(printable(f"its logs and credentials are in {cluster.home}; `benchfleet down` stops it"))
    if plan.simulate and not args.simulate:
        say("the GPUs are simulated, as last time; `benchfleet up --reset` uses the real ones")
    # Credentials that cannot be read are the next command's problem: this one has done its work.
    with contextlib.suppress(InputError):
        if (named := named_cluster(None, None)) and named.servers != plan.url:
            say("BENCHFLEET_SERVER or BENCHFLEET_CREDS names another cluster, so other commands go there")
    return 0
