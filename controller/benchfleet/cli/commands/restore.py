"""`benchfleet restore`."""

import argparse
from typing import TYPE_CHECKING

import msgspec

from benchfleet.cli.cluster import add_cluster_arguments, with_client
from benchfleet.text.terminal import print_json
from benchfleet.text.wording import counted

if TYPE_CHECKING:
    from benchfleet import AsyncClient

EXAMPLES = [
    "benchfleet restore fleet.backup --creds fleet/credentials/operator.toml",
    "BENCHFLEET_HOME=~/old-fleet benchfleet restore fleet.backup      # as a local cluster",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="the file that `backup` wrote")
    add_cluster_arguments(parser)


def main(args: argparse.Namespace) -> int:
    return with_client(args, _work)


async def _work(client: "AsyncClient", args: argparse.Namespace) -> int:
    backup = await client.restore(args.path)
    if args.json:
        print_json(msgspec.structs.asdict(backup))
    else:
        print(f"restored the cluster as it was at {backup.saved_at}, with {counted(backup.results, 'result')}")
        print("jobs that had not ended go on; new ids start far higher, so that none is given out twice")
    return 0
