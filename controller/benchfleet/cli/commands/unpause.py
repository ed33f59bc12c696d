"""`benchfleet unpause`."""

import argparse
from typing import TYPE_CHECKING

from benchfleet.cli.changing import report
from benchfleet.cli.cluster import add_cluster_arguments, add_selectors, with_client

if TYPE_CHECKING:
    from benchfleet import AsyncClient

EXAMPLES = ["benchfleet unpause nightly", "benchfleet unpause 120-200"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selectors(parser)
    add_cluster_arguments(parser)


def main(args: argparse.Namespace) -> int:
    return with_client(args, _work)


async def _work(client: "AsyncClient", args: argparse.Namespace) -> int:
    return await report(client, args, await client.unpause(args.selectors), "unpause", "unpaused")
