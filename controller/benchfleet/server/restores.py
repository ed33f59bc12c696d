"""The controller's part in a restore: keeping away from the streams while they fill, and choosing the next id."""

import asyncio
from collections.abc import Callable

import msgspec
from msgspec.structs import replace
from nats.aio.client import Client
from nats.aio.msg import Msg

from benchfleet.bus.restore_mark import RestoreMark, read_mark, write_mark
from benchfleet_proto import api, subjects
from benchfleet_proto.logins import Caller

POLL_SECONDS = 0.25
ROUND_IDS = 1000


async def wait_for_restore(nats: Client, complain: Callable[[str], None]) -> RestoreMark | None:
    """Return the latest restore once it is complete, or None if there was none. Clients are told why they must wait."""

    async def refuse(message: Msg) -> None:
        # A client that comes just after the restore's end gets no answer, and so asks again.
        mark = await read_mark(nats)
        if mark and not mark.is_filled and message.reply.startswith(f"{Caller.of_request(message.subject).inbox}."):
            await nats.publish(message.reply, msgspec.json.encode(api.Reply(error=RestoreMark.UNFINISHED)))

    if (mark := await read_mark(nats)) is None or mark.is_filled:
        return mark
    complain(mark.UNFINISHED)
    requests = await nats.subscribe(f"{subjects.API}.>", cb=refuse)
    while (mark := await read_mark(nats)) and not mark.is_filled:
        await asyncio.sleep(POLL_SECONDS)
    await requests.unsubscribe()
    return mark


async def restore_with_first_id(nats: Client, next_id: int) -> RestoreMark | None:
    """The latest restore, with the id at which jobs went on after it. That is stored, so every later term agrees."""
    if (mark := await read_mark(nats)) and mark.first_id is None:
        mark = replace(mark, first_id=(next_id + mark.skipped_ids) // ROUND_IDS * ROUND_IDS + ROUND_IDS + 1)
        await write_mark(nats, mark)
    return mark
