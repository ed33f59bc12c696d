"""`benchfleet show`."""

import argparse
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from benchfleet.cli.cluster import add_cluster_arguments, add_selectors, with_client
from benchfleet.text import job_text
from benchfleet.text.terminal import format_table, print_json, printable
from benchfleet_proto.errors import InputError
from benchfleet_proto.record import JobRecord
from benchfleet_proto.spec import param_text
from benchfleet_proto.text import as_text
from benchfleet_proto.units import format_duration, format_size

if TYPE_CHECKING:
    from benchfleet import AsyncClient

EXAMPLES = ["benchfleet show 17", "benchfleet show @17 --json", "benchfleet show 17 --script > again.sh"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selectors(parser)
    parser.add_argument("--script", action="store_true", help="print a script that repeats the attempt on its node")
    parser.add_argument("--attempt", type=int, metavar="N", help="for --script (default: the last)")
    parser.add_argument("--rank", type=int, metavar="N", help="for --script, of a gang (default: 0)")
    add_cluster_arguments(parser)


def main(args: argparse.Namespace) -> int:
    if not args.script and (args.attempt, args.rank) != (None, None):
        raise InputError("--attempt and --rank go with --script")
    return with_client(args, _print_script if args.script else _work)


async def _print_script(client: "AsyncClient", args: argparse.Namespace) -> int:
    job = await client.show(",".join(args.selectors))
    script = await client.script(job, attempt=args.attempt, rank=args.rank or 0)
    if args.json:
        print_json({"job": job.id, "script": as_text(script)})
    elif sys.stdout.isatty():
        print("\n".join(map(printable, script.split("\n"))), end="")
    else:
        sys.stdout.buffer.write(os.fsencode(script))
    return 0


async def _work(client: "AsyncClient", args: argparse.Namespace) -> int:
    separator = ""
    async for record in client.iter_jobs(args.selectors):
        if args.json:
            print_json(record)
        else:
            print(separator + "\n".join(map(printable, _lines(record))))
            separator = "\n"
    return 0


def _lines(record: JobRecord) -> Iterator[str]:
    yield f"job {record.id}  {record.name}  {record.state}" + (f": {record.reason.text}" if record.reason else "")
    retry = f", as a retry of job {record.retry_of}" if record.retry_of else ""
    yield f"submitted:  by {record.owner} at {record.submitted_at} in @{record.submission}{retry}"
    if record.imported_from:
        yield f"imported:   from {record.imported_from}"
    if record.reparsed:
        yield f"reparsed:   at {record.reparsed.at}"
    if record.command:
        yield f"command:    {job_text.command_text(record.command)}"
    if record.params:
        yield "parameters: " + " ".join(f"{key}={param_text(value)}" for key, value in record.params.items())
    for attempt in record.attempts:
        gang, steps = len(attempt.nodes) > 1, len(record.step_names) > 1
        yield job_text.attempt_text(attempt)
        yield from (f"  {line}" for line in job_text.setup_lines(attempt))
        if attempt.workdir:
            yield f"  folder:    {attempt.workdir}"
        yield from (f"  kept:      {job_text.kept_text(kept)}" for kept in attempt.kept)
        if attempt.diagnosis:
            yield from (f"  {line}" for line in job_text.diagnosis_lines(attempt.diagnosis, gang, steps))
        if attempt.steps and (gang or steps):
            rows = [
                [step.rank if gang else None, step.name, step.state, step.exit_code, format_duration(step.seconds)]
                for step in attempt.steps
            ]
            yield from _indented(["RANK", "STEP", "STATE", "EXIT", "TIME"], rows)
        if attempt.artifacts:
            rows = [[file.rank if gang else None, file.path, format_size(file.size)] for file in attempt.artifacts]
            yield from _indented(["RANK", "ARTIFACT", "SIZE"], rows)
    if record.metrics:
        yield "metrics" + (" (partial: the attempt did not succeed)" if record.state != "succeeded" else "")
        rows = [
            [
                m.step if len(record.step_names) > 1 else None,
                m.name,
                job_text.value_text(m) + " (no sample)" * (m.partial and record.state == "succeeded"),
                job_text.labels_text(m),
            ]
            for m in record.metrics
        ]
        yield from _indented(["STEP", "NAME", "VALUE", "LABELS"], rows)
    if record.environment:
        yield "environment"
        yield from (f"  {key}: {value}" for key, value in record.environment.items())
    yield from (f"warning: {warning}" for warning in record.warnings)


def _indented(header: list[str], rows: list[list[str | int | None]]) -> Iterator[str]:
    return (f"  {line}" for line in format_table(header, rows).split("\n"))
