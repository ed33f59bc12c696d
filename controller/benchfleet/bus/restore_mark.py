"""What `restore` tells the controllers. It is the description of an empty stream, so each change of it is one step."""

from typing import ClassVar

import msgspec
from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.jetstream import JetStreamError
from benchfleet.bus.stream_settings import NO_LIMIT, create_stream
from benchfleet_proto import subjects


class RestoreMark(msgspec.Struct, frozen=True, kw_only=True):
    """It stays on the broker for good, so that a standby that was away also learns that its index is stale."""

    UNFINISHED: ClassVar = "a restore is under way, or was cut short; if none runs, run `benchfleet restore` again"

    id: str
    backup: str
    saved_at: float
    skipped_ids: int
    """How many ids to leave out after the backup's last."""
    last_spec: int | None = None
    """The last sequence of the specs stream, once every stream is whole."""
    first_id: int | None = None
    """The first new job's id. The first controller to lead sets it."""

    @property
    def is_filled(self) -> bool:
        return self.last_spec is not None


async def read_mark(nats: Client) -> RestoreMark | None:
    """The mark of the latest restore. None if the cluster has had none."""
    try:
        info = await jetstream.stream_info(nats, subjects.RESTORE_STREAM)
    except JetStreamError as error:
        if error.code != jetstream.NO_STREAM:
            raise
        return None
    return msgspec.json.decode(info.config["description"], type=RestoreMark)


async def write_mark(nats: Client, mark: RestoreMark, reserving: int = NO_LIMIT) -> None:
    name = subjects.RESTORE_STREAM
    settings = {"description": msgspec.json.encode(mark).decode(), "max_bytes": reserving}
    if await read_mark(nats) is None:
        await create_stream(nats, name, settings, None)
    else:
        await jetstream.call(nats, f"STREAM.UPDATE.{name}", (await jetstream.stream_info(nats, name)).config | settings)


async def remove_mark(nats: Client) -> None:
    await jetstream.call(nats, f"STREAM.DELETE.{subjects.RESTORE_STREAM}")
