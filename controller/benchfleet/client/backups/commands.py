"""`backup` and `restore` from start to end, with the broker's errors put in the user's terms."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from benchfleet.bus.jetstream import JetStreamError
from benchfleet.client.backups.file import Backup, check, find_backup, place_for_backup
from benchfleet.client.backups.restoring import restore
from benchfleet.client.backups.saving import save
from benchfleet.client.channel import Channel
from benchfleet.local.cluster import LocalCluster
from benchfleet_proto.connection import BUS_ERRORS
from benchfleet_proto.errors import BenchfleetError, UnreachableError


async def back_up(channel: Channel, path: str | Path) -> Backup:
    file = place_for_backup(path)
    await channel.check_is_admin("back the cluster up")
    with _explaining_broker_errors(channel, "nothing was saved; run `backup` again"):
        return await save(await channel.nats(), file)


async def restore_from(channel: Channel, path: str | Path, is_local: bool, notice: Callable[[str], None]) -> Backup:
    head, backup = await asyncio.to_thread(check, find_backup(path))
    local = LocalCluster()
    if was_down := is_local and local.url_and_creds() is None:
        await asyncio.to_thread(local.up_broker)
    try:
        await channel.check_is_admin("restore a backup")
        with _explaining_broker_errors(channel, "run `restore` again to complete it"):
            await restore(channel, head, backup, notice)
    except BenchfleetError:
        if was_down:
            await asyncio.to_thread(local.down)
        raise
    if is_local and await asyncio.to_thread(local.up):
        notice(f"started a local cluster in {local.home}; `benchfleet down` stops it")
    return backup


@contextlib.contextmanager
def _explaining_broker_errors(channel: Channel, outcome: str) -> Iterator[None]:
    try:
        yield
    except (*BUS_ERRORS, JetStreamError) as error:
        channel.check_access()
        raise UnreachableError(f"the broker failed ({str(error) or 'no answer'}); {outcome}") from error
