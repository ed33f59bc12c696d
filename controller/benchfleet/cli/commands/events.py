"""`benchfleet events`."""

import argparse
from typing import TYPE_CHECKING

from benchfleet.cli.cluster import add_cluster_arguments, with_client
from benchfleet.text import ranges
from benchfleet.text.terminal import print_json, printable
from benchfleet_proto.api import Event

if TYPE_CHECKING:
    from benchfleet import AsyncClient

EXAMPLES = ["benchfleet events", "benchfleet events --json | jq 'select(.event == \"node.lost\")'"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cluster_arguments(parser)


def main(args: argparse.Namespace) -> int:
    return with_client(args, _work)


async def _work(client: "AsyncClient", args: argparse.Namespace) -> int:
    async for event in client.events():
        if args.json:
            print_json(event)
        else:
            print(printable(_line(event)), flush=True)
    return 0


def _line(event: Event) -> str:
    names: tuple[str, ...] = ("job", "submission", "name", "owner", "count", "attempt", "state", "category", "node")
    names += ("succeeded", "failed", "cancelled", "reused", "sweep")
    details = [f"{name}={value}" for name in names if (value := getattr(event, name)) is not None]
    details += [f"gpus={','.join(map(str, event.gpus))}"] if event.gpus else []
    details += [f"jobs={ranges.format_ranges(event.jobs)}"] if event.jobs else []
    details += ["logs_only"] if event.logs_only else []
    return f"{event.time}  {event.event}  {' '.join(details)}" + (f"  {event.reason.text}" if event.reason else "")
