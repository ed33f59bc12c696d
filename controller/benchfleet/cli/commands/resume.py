"""`benchfleet resume`."""

import argparse
from typing import TYPE_CHECKING

from benchfleet.cli.cluster import with_client
from benchfleet.cli.targets import add_targets, print_target

if TYPE_CHECKING:
    from benchfleet import AsyncClient

EXAMPLES = ["benchfleet resume gpu-7        # the node and all its GPUs", "benchfleet resume gpu-7:3"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)


def main(args: argparse.Namespace) -> int:
    return with_client(args, _work)


async def _work(client: "AsyncClient", args: argparse.Namespace) -> int:
    for node, gpu in args.targets:
        print_target(await client.resume(node, gpu), gpu, args.json)
    return 0
