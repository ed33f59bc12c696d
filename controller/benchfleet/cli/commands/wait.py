"""`benchfleet wait`."""

import argparse
from typing import TYPE_CHECKING

from benchfleet.cli import outcome
from benchfleet.cli.cluster import add_cluster_arguments, add_selectors, with_client

if TYPE_CHECKING:
    from benchfleet import AsyncClient

EXAMPLES = ["benchfleet wait 17", "benchfleet wait nightly --json"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selectors(parser)
    add_cluster_arguments(parser)


def main(args: argparse.Namespace) -> int:
    return with_client(args, _work)


async def _work(client: "AsyncClient", args: argparse.Namespace) -> int:
    from benchfleet.cli.progress import SweepView

    return outcome.report(await SweepView(client, args.selectors).wait(), args.json)
