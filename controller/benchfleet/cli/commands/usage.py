"""`benchfleet usage`."""

import argparse
from typing import TYPE_CHECKING, get_args

from benchfleet.cli.cluster import add_cluster_arguments, with_client
from benchfleet.text.terminal import format_table, print_json, say
from benchfleet_proto.usage import Grouping

if TYPE_CHECKING:
    from benchfleet import AsyncClient

EXAMPLES = ["benchfleet usage --since 30d", "benchfleet usage --by node --json"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--since", metavar="TIME", help="only the time since then: 30d, 2026-01-05 (default: all)")
    parser.add_argument("--by", type=str.lower, choices=get_args(Grouping), default="owner", help="(default: owner)")
    add_cluster_arguments(parser)


def main(args: argparse.Namespace) -> int:
    return with_client(args, _work)


async def _work(client: "AsyncClient", args: argparse.Namespace) -> int:
    lines = await client.usage(since=args.since, by=args.by)
    if args.json:
        for line in lines:
            print_json(line)
    elif not lines:
        say("no job has run" + " in that time" * bool(args.since))
    else:
        hours, lost = sum(line.gpu_hours for line in lines), sum(line.lost_gpu_hours for line in lines)
        rows = [
            [
                getattr(line, args.by),
                _hours(line.gpu_hours),
                f"{line.gpu_hours / hours:.0%}" if hours else None,
                _hours(line.lost_gpu_hours),
                *(line.jobs, line.attempts, line.failed_attempts),
            ]
            for line in lines
        ]
        header = [args.by.upper(), "GPU-HOURS", "SHARE", "LOST", "JOBS", "ATTEMPTS", "FAILED"]
        print(format_table(header, rows), flush=True)
        say(f"{_hours(hours)} GPU-hours in all, of which {_hours(lost)} were lost to failed attempts")
    return 0


def _hours(hours: float) -> str:
    return f"{hours:.1f}" if hours >= 10 else f"{hours:.2f}" if hours >= 0.1 else f"{hours:.4f}" if hours else "0"
