"""`benchfleet check`."""

import argparse
import asyncio
from collections import Counter
from typing import TYPE_CHECKING

from benchfleet.cli import interrupts
from benchfleet.cli.cluster import add_cluster_arguments, with_client
from benchfleet.cli.job_flags import assignment
from benchfleet.plumbing.tasks import stop_tasks
from benchfleet.text.terminal import print_json, say

if TYPE_CHECKING:
    from benchfleet import AsyncClient

EXAMPLES = [
    "benchfleet check",
    "benchfleet check --on 'gpu-*' --drain",
    "benchfleet check --on gpu-7 --on-drained --image docker.io/pytorch/pytorch",
    "benchfleet check --setup 'python3 -m venv venv && venv/bin/pip install torch'",
]
EXIT_STATUSES = {"ok": 0, "failed": 1, "incomplete": 4}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--on", action="append", default=[], metavar="NODE", help="names or patterns, with commas (default: every node)"
    )
    add("--on-drained", action="store_true", help="also check drained nodes and GPUs")
    add("--drain", action="store_true", help="drain the GPUs and nodes that fail or are slow")
    add("--accept", action="store_true", help="hold later checks to this one's figures, even where they have fallen")
    add("--wait", default="1m", metavar="TIME", help="how long to wait for busy nodes (default: 1m)")
    add("--all", action="store_true", help="list every GPU and link, also in a large fleet")
    add = parser.add_argument_group("where PyTorch is").add_argument
    add("--python", metavar="PATH", help="a Python on the nodes that has PyTorch (default: python3)")
    add("--image", metavar="IMAGE", help="a container image that has it")
    add("--setup", metavar="COMMAND", help="a command that installs it, once on each node, into a folder named venv")
    add("--env", action="append", default=[], metavar="K=V", help="set a variable, such as NCCL_SOCKET_IFNAME")
    add_cluster_arguments(parser)


def main(args: argparse.Namespace) -> int:
    return with_client(args, _work)


async def _work(client: "AsyncClient", args: argparse.Namespace) -> int:
    from benchfleet.check.view import report_table

    flags = {key: getattr(args, key) for key in ("on_drained", "drain", "accept", "wait", "python", "image", "setup")}
    env = dict(assignment("--env", text, "NAME=VALUE") for text in args.env)
    with interrupts.catching_signals() as signals:
        checking = asyncio.ensure_future(client.check(args.on, env=env, **flags))
        if (number := await interrupts.signal_or_end(signals, checking)) is not None:
            say("interrupted; cancelling the check's jobs")
            await stop_tasks(checking)
            return 128 + number
    report = checking.result()
    if args.json:
        for part in report.parts:
            print_json(part)
        counts = Counter(part.verdict for part in report.parts)
        print_json({"type": "summary", "verdict": report.verdict, "counts": counts, "notes": report.notes})
        for note in report.notes:
            say(note)
    else:
        print(report_table(report, args.all).text())
    return EXIT_STATUSES[report.verdict]
