"""`benchfleet change`."""

import argparse
from typing import TYPE_CHECKING

from benchfleet.cli.changing import report
from benchfleet.cli.cluster import add_cluster_arguments, add_selectors, with_client

if TYPE_CHECKING:
    from benchfleet import AsyncClient

EXAMPLES = ["benchfleet change nightly --max-parallel 2", "benchfleet change 17-40 --priority 5"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selectors(parser)
    parser.add_argument("--priority", metavar="N", type=int, help="higher goes first")
    parser.add_argument("--max-parallel", metavar="N", type=int, help="how many of the whole sweep may run at once")
    add_cluster_arguments(parser)


def main(args: argparse.Namespace) -> int:
    return with_client(args, _work)


async def _work(client: "AsyncClient", args: argparse.Namespace) -> int:
    changed = await client.change(args.selectors, priority=args.priority, max_parallel=args.max_parallel)
    settings = {"priority": args.priority, "the sweep's max_parallel": args.max_parallel}
    outcome = ", ".join(f"{name} is now {value}" for name, value in settings.items() if value is not None)
    return await report(client, args, changed, "change", outcome)
