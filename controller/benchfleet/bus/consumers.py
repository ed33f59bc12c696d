"""Durable consumers of results. A consumer's description says whose it is, and which name it follows."""

import msgspec
from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.jetstream import JetStreamError
from benchfleet_proto.subjects import RESULTS_STREAM

NO_CONSUMER = 10014


class Purpose(msgspec.Struct, frozen=True, omit_defaults=True):
    """What `subscribe` writes into a consumer's description, as JSON."""

    name: str | None = None
    """The exact name of the jobs. The consumer's filter cannot tell `a.b` from `a_b`."""
    user: str | None = None


class ConsumerConfig(msgspec.Struct):
    description: str = ""
    ack_policy: str = ""
    deliver_subject: str = ""
    filter_subject: str = ""
    filter_subjects: list[str] = []
    max_batch: int = 0


class Position(msgspec.Struct):
    consumer_seq: int
    stream_seq: int


class ConsumerInfo(msgspec.Struct):
    created: str
    config: ConsumerConfig
    delivered: Position
    ack_floor: Position
    num_ack_pending: int
    num_pending: int

    @property
    def purpose(self) -> Purpose:
        try:
            return msgspec.json.decode(self.config.description, type=Purpose)
        except msgspec.DecodeError:
            return Purpose()  # Another program made the consumer.


async def find_consumer(nats: Client, consumer: str) -> ConsumerInfo | None:
    try:
        return msgspec.convert(await jetstream.call(nats, f"CONSUMER.INFO.{RESULTS_STREAM}.{consumer}"), ConsumerInfo)
    except JetStreamError as error:
        if error.code == NO_CONSUMER:
            return None
        raise
