"""What `pause`, `unpause` and `change` print."""

import argparse
from typing import TYPE_CHECKING

from benchfleet.text import ranges
from benchfleet.text.terminal import print_json, say
from benchfleet.text.wording import counted, first_few
from benchfleet_proto.changes import Changed

if TYPE_CHECKING:
    from benchfleet import AsyncClient

MAX_RANGES_SHOWN = 10


async def report(client: "AsyncClient", args: argparse.Namespace, changed: Changed, verb: str, outcome: str) -> int:
    from benchfleet.client.selectors import resolved

    if not (changed.jobs or changed.experiments):
        say(f"nothing to {verb}: it has ended already" + " (or is in a trial that has begun)" * (verb == "pause"))
    elif args.json:
        async for record in client.iter_jobs(resolved(changed.jobs)):
            print_json(record)
    elif changed.experiments:
        print(f"experiment {', '.join(f'@{number}' for number in changed.experiments)}  {outcome}")
    if changed.jobs and not args.json:
        ids = first_few([ranges.format_ranges([one]) for one in changed.jobs], MAX_RANGES_SHOWN, ",")
        print(f"{'job' if ranges.count(changed.jobs) == 1 else 'jobs'} {ids}  {outcome}", flush=True)
    if changed.running and verb == "pause":
        say(f"{counted(changed.running, 'running job')} will go on to the end; `benchfleet cancel` stops jobs")
    return 0
