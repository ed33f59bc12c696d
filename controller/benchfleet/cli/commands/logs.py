"""`benchfleet logs`."""

import argparse
import sys
from typing import TYPE_CHECKING

from benchfleet.cli.cluster import add_cluster_arguments, with_client

if TYPE_CHECKING:
    from benchfleet import AsyncClient

EXAMPLES = ["benchfleet logs -f 17", "benchfleet logs 17 --attempt 1 --tail 20"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help="an id, or a name or submission that has one job")
    parser.add_argument("-f", "--follow", action="store_true", help="go on, through any retries, until the job ends")
    parser.add_argument("--attempt", type=int, metavar="N", help="default: the last")
    parser.add_argument("--rank", type=int, default=0, metavar="N", help="of a gang (default: 0)")
    parser.add_argument("--step", metavar="NAME", help="default: every step")
    parser.add_argument("--tail", type=int, metavar="N", help="only the last N lines")
    add_cluster_arguments(parser, json=False)


def main(args: argparse.Namespace) -> int:
    return with_client(args, _work)


async def _work(client: "AsyncClient", args: argparse.Namespace) -> int:
    pieces = client.iter_logs(
        args.job, follow=args.follow, attempt=args.attempt, rank=args.rank, step=args.step, tail=args.tail
    )
    async for data in pieces:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    return 0
