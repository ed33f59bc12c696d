"""Asking the controller to delete jobs, and waiting until it has."""

import asyncio
import math
import time
from collections.abc import Callable

from benchfleet.client.channel import Channel
from benchfleet.text.wording import first_few
from benchfleet_proto import api
from benchfleet_proto.deletions import DeletionPlan, DeletionProgress

PLAN_PATIENCE_SECONDS = 600.0
"""A plan reads the record of every job in it."""
POLL_SECONDS = (0.02, 0.5)
NOTICE_SECONDS = 10.0
MAX_NODES_SHOWN = 10


async def carry_out(channel: Channel, plan: DeletionPlan, owner: str, notice: Callable[[str], None]) -> None:
    """Delete what the plan lists. It also waits for earlier deletions, so a command that is run again finishes."""
    request = api.Delete(
        ranges=plan.jobs, submissions=plan.submissions, names=plan.names, logs_only=plan.logs_only, owner=owner
    )
    progress = await channel.call(request, DeletionProgress, math.inf)
    awaited, (pause, longest), noticed = set(progress.pending), POLL_SECONDS, time.monotonic()
    while awaited.intersection(progress.pending):
        if time.monotonic() > noticed + NOTICE_SECONDS:
            noticed = time.monotonic()
            left = f": {progress.messages_left:,} messages are left" if progress.messages_left else ""
            state = f"the erasing is held up ({progress.problem})" if progress.problem else f"erasing{left}"
            notice(f"{state}; the controller goes on if you interrupt this")
        await asyncio.sleep(pause := min(pause * 1.2, longest))
        progress = await channel.call(api.AskDeletions(), DeletionProgress, math.inf)
    if progress.nodes:
        nodes = first_few(progress.nodes, MAX_NODES_SHOWN)
        notice(f"these nodes have not answered, and delete their copies when they are back: {nodes}")
