"""`benchfleet add`."""

import argparse
import shlex
from typing import TYPE_CHECKING

from benchfleet.cli.cluster import add_fleet_arguments, with_client
from benchfleet.text.terminal import print_json, printable, say
from benchfleet.text.wording import counted

if TYPE_CHECKING:
    from benchfleet import AsyncClient
    from benchfleet.client.hosts.reports import Added

EXAMPLES = [
    "benchfleet add gpu1 me@gpu2",
    "benchfleet add gpu3 --fleet /etc/benchfleet/fleet",
    "benchfleet add big=ubuntu@10.0.0.5:2222 --full --agent-flags '--gpus 0,1 --label rack=a'",
    "benchfleet add --all                     # upgrade every host, under its running jobs",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, either = parser.add_argument, argparse.BooleanOptionalAction
    add("hosts", nargs="*", metavar="HOST", help="what ssh takes, such as me@gpu2. NAME=HOST chooses the node's name")
    add("--all", action="store_true", help="also every host that was added before")
    add("--full", action=either, help="carry all of benchfleet, for jobs that call it, and not only the agent")
    add("--tunnel", action=either, help="tunnel through ssh even where the host could reach the broker")
    add("--python", metavar="PATH", help="the host's Python, 3.11 or later (default: from its PATH)")
    add("--dir", metavar="DIR", help="the host's folder for it all (default: ~/.local/state/benchfleet-agents)")
    add("--agent-flags", type=_words, metavar="FLAGS", help="for benchfleet-agent, such as '--gpus 0,1 --slots 4'")
    add_fleet_arguments(parser)


def main(args: argparse.Namespace) -> int:
    return with_client(args, _work)


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).lower()) from error


async def _work(client: "AsyncClient", args: argparse.Namespace) -> int:
    reports = await client.add(
        *args.hosts,
        all=args.all,
        fleet=args.fleet,
        on_host=print_json if args.json else _print,
        full=args.full,
        tunnel=args.tunnel,
        python=args.python,
        folder=args.dir,
        agent_flags=args.agent_flags,
    )
    if failed := [report for report in reports if not report.ok]:
        say(f"benchfleet: {len(failed)} of {counted(len(reports), 'host')} failed")
    return 1 if failed else 0


def _print(report: "Added") -> None:
    if report.ok:
        details = [counted(report.gpus, "GPU"), "user unit" if report.user_unit else "detached"]
        details += ["through a tunnel"] * report.tunnel + ["upgraded"] * report.upgraded
        text = f"{report.state} ({', '.join(details)})"
    else:
        text = f"failed: {report.error}"
    print(printable("; ".join([f"{report.node}: {text}", *report.notes])), flush=True)
