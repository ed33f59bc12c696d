"""`benchfleet subscribe`."""

import argparse
import signal
from typing import TYPE_CHECKING

from benchfleet.cli.cluster import add_cluster_arguments, with_client
from benchfleet.text import ranges
from benchfleet.text.job_text import headline, params_text
from benchfleet.text.terminal import print_json, printable, say
from benchfleet.text.wording import counted
from benchfleet_proto.deletions import Deletion
from benchfleet_proto.record import JobRecord

if TYPE_CHECKING:
    from benchfleet import AsyncClient

EXAMPLES = [
    "benchfleet subscribe archive --json >> results.jsonl",
    "benchfleet subscribe nightly-bot --name nightly",
    "benchfleet subscribe grafana --create-only      # for another program to read",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("consumer", metavar="CONSUMER", help="a name under which the cluster remembers how far you are")
    parser.add_argument("--name", help="only the results of jobs of this name")
    parser.add_argument("--create-only", action="store_true", help="make the consumer, and read nothing")
    parser.add_argument("--deletions", action="store_true", help="print deletions among the results, not on stderr")
    add_cluster_arguments(parser)


def main(args: argparse.Namespace) -> int:
    return with_client(args, _create if args.create_only else _follow)


async def _create(client: "AsyncClient", args: argparse.Namespace) -> int:
    made = await client.create_consumer(args.consumer, args.name)
    if args.json:
        print_json(made)
    else:
        print(f"{'made' if made.is_new else 'kept'} the consumer {made.consumer} of {made.stream}, for {made.subject}")
        print(f"it has {counted(made.waiting, 'result')} to deliver")
    return 0


async def _follow(client: "AsyncClient", args: argparse.Namespace) -> int:
    import asyncio

    from benchfleet.plumbing.tasks import run_until_one_ends

    def print_deletion(deletion: Deletion) -> None:
        jobs = f"{'job' if ranges.count(deletion.jobs) == 1 else 'jobs'} {ranges.format_ranges(deletion.jobs)}"
        text = f"{jobs}  {'logs ' * deletion.logs_only}deleted by {deletion.by}"
        if not args.deletions:
            say(text)
        elif args.json:
            print_json(
                {"type": "deletion"} | {key: getattr(deletion, key) for key in ("jobs", "logs_only", "by", "at")}
            )
        else:
            print(printable(text), flush=True)

    async def print_results() -> None:
        async for record in client.subscribe(args.consumer, args.name, print_deletion):
            if args.json:
                print_json(record)
            else:
                print(printable(_line(record)), flush=True)

    # In the loop, a signal cannot come between the printing of a result and the note that it was printed.
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    received = asyncio.ensure_future(signals.get())
    await run_until_one_ends(print_results(), asyncio.wait([received]))
    return 128 + received.result()


def _line(record: JobRecord) -> str:
    parts = f"job {record.id}", record.name, params_text(record.params), record.state, headline(record)
    return "  ".join(filter(None, parts))
