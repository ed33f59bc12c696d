"""Making a stream, and telling a size that benchfleet chose from one that an operator did."""

from typing import Any

from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.jetstream import JetStreamError
from benchfleet_proto.nats_client import is_clustered

NO_LIMIT = -1


async def create_stream(nats: Client, name: str, config: dict[str, Any], replicas: int | None) -> dict[str, Any]:
    """Make a stream on disk, by default with three replicas on a NATS cluster. Returns its settings."""
    config = {"name": name, "storage": "file", "num_replicas": replicas or (3 if is_clustered(nats) else 1)} | config
    try:
        made = await jetstream.call(nats, f"STREAM.CREATE.{name}", config)
    except JetStreamError as error:
        # A lone leaf node has a cluster name too.
        if error.code != jetstream.NOT_CLUSTERED or replicas:
            raise
        made = await jetstream.call(nats, f"STREAM.CREATE.{name}", config | {"num_replicas": 1})
    return dict(made["config"])


def sized(max_bytes: int) -> dict[str, Any]:
    """Settings for a limit that the controller has set. The description tells it from one that an operator sets."""
    return {"max_bytes": max_bytes, "description": f"benchfleet adjusts max_bytes while it is {max_bytes}"}
