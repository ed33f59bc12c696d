"""`benchfleet backup`."""

import argparse
from typing import TYPE_CHECKING

import msgspec

from benchfleet.cli.cluster import add_cluster_arguments, with_client
from benchfleet.text.terminal import print_json, printable
from benchfleet.text.wording import counted
from benchfleet_proto.units import format_size

if TYPE_CHECKING:
    from benchfleet import AsyncClient

EXAMPLES = [
    "benchfleet backup before-upgrade.backup",
    "benchfleet backup /mnt/backups/        # a new file in that folder, named by the time",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a new file, or a folder to put one in")
    add_cluster_arguments(parser)


def main(args: argparse.Namespace) -> int:
    return with_client(args, _work)


async def _work(client: "AsyncClient", args: argparse.Namespace) -> int:
    backup = await client.backup(args.path)
    if args.json:
        print_json(msgspec.structs.asdict(backup))
    else:
        print(
            printable(f"saved {counted(backup.results, 'result')} in {backup.path} ({format_size(backup.file_bytes)})")
        )
    return 0
