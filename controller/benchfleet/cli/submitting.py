"""What `run` and `submit` share."""

import argparse
from typing import TYPE_CHECKING

from benchfleet.cli.cluster import add_cluster_arguments
from benchfleet.cli.job_flags import add_job_arguments, job_from_arguments
from benchfleet.cli.job_text import command_text, params_text
from benchfleet.cli.output import format_table, print_json, say
from benchfleet_proto.api import Receipt

if TYPE_CHECKING:
    from benchfleet import AsyncClient


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the jobs that it would make, and make none")
    add_cluster_arguments(parser)


async def submit(client: "AsyncClient", args: argparse.Namespace) -> Receipt:
    source, overrides = job_from_arguments(args)
    receipt = await client.submit(source, **overrides)
    for warning in receipt.warnings:
        say(f"warning: no known node can run this: {warning}. It stays queued, since nodes may join")
    return receipt


def queued_text(receipt: Receipt) -> str:
    if receipt.count == 1:
        return f"job {receipt.submission}  queued"
    return f"jobs {receipt.ids[0]}-{receipt.ids[-1]}  queued as @{receipt.submission}"


async def dry_run(client: "AsyncClient", args: argparse.Namespace) -> int:
    source, overrides = job_from_arguments(args)
    records = await client.preview(source, **overrides)
    if args.json:
        for record in records:
            print_json(record)
    else:
        repeated = any(record.repeat > 1 for record in records)
        rows = [
            [
                r.name,
                params_text(r.params),
                r.repeat if repeated else "",
                command_text(r.command) or ", ".join(r.step_names),
            ]
            for r in records
        ]
        print(format_table(["NAME", "PARAMETERS", "REPEAT", "COMMAND"], rows), flush=True)
    say(f"{len(records)} job{'s' * (len(records) != 1)} would be queued")
    return 0
