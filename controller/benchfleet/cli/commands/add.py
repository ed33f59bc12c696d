"""`benchfleet add`."""

import argparse
import os
import shlex
from typing import TYPE_CHECKING

from benchfleet.cli.cluster import add_fleet_arguments, with_client
from benchfleet.text.terminal import print_json, printable, say
from benchfleet.text.wording import counted
from benchfleet_proto.errors import InputError
from benchfleet_proto.units import format_duration

if TYPE_CHECKING:
    from benchfleet import AsyncClient
    from benchfleet.client.hosts.reports import Added

EXAMPLES = [
    "benchfleet add gpu1 me@gpu2",
    "benchfleet add gpu3 --fleet /etc/benchfleet/fleet",
    "benchfleet add big=ubuntu@10.0.0.5:2222 --full --agent-flags '--gpus 0,1 --label rack=a'",
    "benchfleet add --all                     # upgrade every host, under its running jobs",
    "benchfleet add --slurm '-p gpu --gres=gpu:8 -t 4:00:00' --count 2",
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
    add("--slurm", metavar="OPTIONS", help="in place of hosts, start agents as batch jobs with these options of sbatch")
    add("--count", type=int, metavar="N", help="with --slurm: how many allocations (default: 1)")
    add(
        "--idle-exit", metavar="SPAN", help="with --slurm: how long a node stays without a job, or never (default: 10m)"
    )
    parser.set_defaults(take_flags=("--slurm", "--agent-flags"))
    add_fleet_arguments(parser)


def main(args: argparse.Namespace) -> int:
    if args.slurm is None:
        if args.count is not None or args.idle_exit is not None:
            raise InputError("--count and --idle-exit go with --slurm")
        return with_client(args, _work)
    if args.hosts:
        raise InputError(f"--slurm takes no host, such as {args.hosts[0]!r}; quote all of sbatch's options as one word")
    if given := [name for name in ("all", "full", "tunnel", "python", "dir") if getattr(args, name)]:
        raise InputError(f"--{given[0]} is for hosts that are added over ssh, and not for --slurm")
    return with_client(args, _work_with_slurm)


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
    _say_how_to_submit(args, reports)
    return _status(reports, "host")


async def _work_with_slurm(client: "AsyncClient", args: argparse.Namespace) -> int:
    given = {
        name: value for name in ("count", "idle_exit", "agent_flags") if (value := getattr(args, name)) is not None
    }
    reports = await client.add_slurm(args.slurm, fleet=args.fleet, on_node=print_json if args.json else _print, **given)
    _say_how_to_submit(args, reports)
    return _status(reports, "allocation")


def _say_how_to_submit(args: argparse.Namespace, reports: "list[Added]") -> None:
    """The next `run` would go to the local cluster, and wait there for a node that never comes."""
    is_named = args.creds or os.environ.get("BENCHFLEET_CREDS")
    if args.fleet and not is_named and any(report.ok and not report.upgraded for report in reports):
        creds = os.path.abspath(os.path.expanduser(f"{args.fleet}/credentials/operator.toml"))
        say(f"for other commands to use this fleet: export BENCHFLEET_CREDS={shlex.quote(creds)}")


def _status(reports: "list[Added]", kind: str) -> int:
    if failed := [report for report in reports if not report.ok]:
        say(f"benchfleet: {len(failed)} of {counted(len(reports), kind)} failed")
    return 1 if failed else 0


def _print(report: "Added") -> None:
    if report.pending:
        text = f"pending ({report.pending}); it joins when Slurm starts it"
    elif report.ok and report.allocation:
        left = "" if report.seconds_left is None else f", leaves in {format_duration(report.seconds_left)}"
        text = f"{report.state} ({counted(report.gpus, 'GPU')} on {report.host}{left})"
        text = text if report.state else "it has joined, and has already left"
    elif report.ok:
        details = [counted(report.gpus, "GPU"), "user unit" if report.user_unit else "detached"]
        details += ["through a tunnel"] * report.tunnel + ["upgraded"] * report.upgraded
        text = f"{report.state} ({', '.join(details)})"
    else:
        text = f"failed: {report.error}"
    print(printable("; ".join([f"{report.node}: {text}", *report.notes])), flush=True)
