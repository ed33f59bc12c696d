"""`benchfleet retry`."""

import argparse
from typing import TYPE_CHECKING

from benchfleet.cli.cluster import add_cluster_arguments, add_selectors, with_client
from benchfleet.terminal import print_json, say
from benchfleet_proto.errors import InputError
from benchfleet_proto.record import FINAL_STATES

if TYPE_CHECKING:
    from benchfleet import AsyncClient

EXAMPLES = ["benchfleet retry 17", "benchfleet retry nightly        # those of its jobs that did not succeed"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selectors(parser)
    parser.add_argument("--all", action="store_true", help="also the successes of a range, a submission or a name")
    add_cluster_arguments(parser)


def main(args: argparse.Namespace) -> int:
    return with_client(args, _work)


async def _work(client: "AsyncClient", args: argparse.Namespace) -> int:
    records = await client.jobs(args.selectors)
    words = set(" ".join(args.selectors).replace(",", " ").split())
    by_id = {record.id for record in records if str(record.id) in words or len(records) == 1}
    if unfinished := [record for record in records if record.id in by_id and record.state not in FINAL_STATES]:
        raise InputError(f"job {unfinished[0].id} has not ended; wait for it, or cancel it first")
    states = FINAL_STATES if args.all else ("failed", "cancelled")
    chosen = [record for record in records if record.id in by_id or record.state in states]
    if not chosen:
        say("nothing to retry: none of these jobs failed or was cancelled; --all runs successes again")
    for record in chosen:
        receipt = await client.retry(record.id)
        if args.json:
            print_json(await client.show(receipt))
        else:
            print(f"job {receipt.submission}  queued, as a retry of job {record.id}")
    return 0
