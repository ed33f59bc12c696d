"""`benchfleet remove`."""

import argparse
from typing import TYPE_CHECKING

from benchfleet.cli.cluster import add_fleet_arguments, with_client
from benchfleet.text.ranges import format_ranges, ranges_of
from benchfleet.text.terminal import print_json, printable

if TYPE_CHECKING:
    from benchfleet import AsyncClient
    from benchfleet.client.hosts.reports import Removed

EXAMPLES = ["benchfleet remove gpu1", "benchfleet remove gpu1 gpu2 --now", "benchfleet remove gpu3 --fleet fleet"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "nodes", nargs="+", metavar="NODE", help="a node, however it was added, or a pattern such as 'slurm-*'"
    )
    parser.add_argument("--now", action="store_true", help="move its running jobs elsewhere, rather than wait for them")
    add_fleet_arguments(parser)


def main(args: argparse.Namespace) -> int:
    return with_client(args, _work)


async def _work(client: "AsyncClient", args: argparse.Namespace) -> int:
    reports = await client.remove(
        *args.nodes, now=args.now, fleet=args.fleet, on_node=print_json if args.json else _print
    )
    return 0 if all(report.ok for report in reports) else 1


def _print(report: "Removed") -> None:
    parts = [f"{report.node}: removed"]
    if report.moved:
        parts.append(f"moved to other nodes: job {format_ranges(ranges_of(report.moved))}")
    if report.cancelled:
        parts.append(f"cancelled, as no other node fits: job {format_ranges(report.cancelled)}")
    print(printable("; ".join([*parts, *report.notes])), flush=True)
