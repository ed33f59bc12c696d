"""`benchfleet delete`."""

import argparse
import select
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from benchfleet.cli.cluster import add_cluster_arguments, add_selectors, with_client
from benchfleet.cli.outcome import ids_text
from benchfleet.text.terminal import print_json, printable, say
from benchfleet.text.wording import counted
from benchfleet_proto.errors import InputError
from benchfleet_proto.units import format_size

if TYPE_CHECKING:
    from benchfleet import AsyncClient
    from benchfleet_proto.deletions import DeletionPlan

EXAMPLES = [
    "benchfleet delete @17                  # shows what will go, and asks",
    "benchfleet delete 17-40 52 --yes",
    "benchfleet delete nightly --logs-only  # the records and metrics stay",
]
POLL_SECONDS = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selectors(parser)
    parser.add_argument("--logs-only", action="store_true", help="delete only logs, artifacts and kept folders")
    parser.add_argument("--yes", "-y", action="store_true", help="do not ask first")
    add_cluster_arguments(parser)


def main(args: argparse.Namespace) -> int:
    return with_client(args, _work)


async def _work(client: "AsyncClient", args: argparse.Namespace) -> int:
    plan = await client.plan_deletion(args.selectors, logs_only=args.logs_only)
    for line in _described(plan):
        say(line)
    if not (plan.is_empty or args.yes or _confirmed()):
        say("nothing was deleted")
        return 1
    await client.delete(plan)
    if args.json:
        print_json(plan)
    else:
        print("nothing more to delete" if plan.is_empty else printable(f"deleted {_subject(plan)}"))
    return 0


def _subject(plan: "DeletionPlan") -> str:
    if not plan.jobs:
        return f"{counted(plan.job_files, 'submission')} with no jobs ({ids_text(plan.submissions)})"
    jobs = f"job {plan.jobs[0][0]}" if plan.count == 1 else f"{counted(plan.count, 'job')} ({ids_text(plan.jobs)})"
    return f"the logs and artifacts of {jobs}" if plan.logs_only else jobs


def _described(plan: "DeletionPlan") -> Iterator[str]:
    if not plan.is_empty:
        yield f"this deletes {_subject(plan)}, for good:"
        for group in plan.by_name:
            yield f"  {group.name}, of {group.owner}: {counted(group.count, 'job')} ({ids_text(group.jobs)})"
        if others := plan.count - sum(group.count for group in plan.by_name):
            yield f"  and {counted(others, 'job')} of other names"
        parts = [
            (plan.log_bytes, f"{format_size(plan.log_bytes)} of logs"),
            (plan.artifacts, f"{counted(plan.artifacts, 'artifact')} ({format_size(plan.artifact_bytes)})"),
            (plan.kept_folders, f"{counted(plan.kept_folders, 'folder')} kept on nodes"),
            (plan.job_files, counted(plan.job_files, "stored job file")),
        ]
        if present := [text for amount, text in parts if amount]:
            yield f"  with {', '.join(present)}"
    yield from plan.notes


def _confirmed() -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError("there is no terminal to ask on, so nothing was deleted; say --yes to delete it")
    # asyncio's own handler would act on Ctrl-C only once the line has been read.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        print("delete? [y/N] ", end="", file=sys.stderr, flush=True)
        # A signal that comes just before a blocking read would be seen only after it.
        while not select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
            pass
        if not (answer := sys.stdin.buffer.readline()).endswith(b"\n"):
            print(file=sys.stderr)
        return answer.strip().lower() in (b"y", b"yes")
    finally:
        signal.signal(signal.SIGINT, earlier)
