"""Calls to the JetStream API."""

from collections.abc import AsyncIterator
from typing import Any

import msgspec
from nats.aio.client import Client

CALL_SECONDS = 5.0
SLOW_CALL_SECONDS = 60.0
"""The timeout for a call that makes the server go through a whole stream."""
SUBJECTS_PER_PAGE = 100_000

NO_PEERS = 10005
NO_MESSAGE = 10037
NO_ROOM = (10023, 10047)
NAME_IN_USE = 10058
NO_STREAM = 10059
NOT_ENABLED = (10039, 10076)
NOT_CLUSTERED = 10074
OVER_STREAM_LIMIT = 10122
WRONG_SEQUENCE = (10071, 10164)


class JetStreamError(Exception):
    def __init__(self, code: int, description: str) -> None:
        super().__init__(f"JetStream: {description} ({code})")
        self.code = code


class StreamState(msgspec.Struct):
    bytes: int
    first_seq: int
    last_seq: int
    messages: int


class StreamInfo(msgspec.Struct):
    config: dict[str, Any]
    created: str
    state: StreamState


class StoredMessage(msgspec.Struct):
    subject: str
    seq: int
    data: bytes = b""


async def call(nats: Client, method: str, body: object = None, timeout: float = CALL_SECONDS) -> dict[str, Any]:
    reply = await nats.request(f"$JS.API.{method}", b"" if body is None else msgspec.json.encode(body), timeout=timeout)
    return checked(reply.data)


async def append(
    nats: Client, subject: str, data: bytes, headers: dict[str, str], timeout: float = CALL_SECONDS
) -> int:
    """Store one message, and return its sequence number in the stream."""
    reply = await nats.request(subject, data, timeout=timeout, headers=headers)
    return int(checked(reply.data)["seq"])


async def stream_info(nats: Client, stream: str) -> StreamInfo:
    return msgspec.convert(await call(nats, f"STREAM.INFO.{stream}"), StreamInfo)


async def subject_counts(nats: Client, stream: str) -> AsyncIterator[dict[str, int]]:
    """How many messages each subject has, a page at a time. Subjects that come meanwhile can make pages overlap."""
    offset = 0
    while True:
        query = {"subjects_filter": ">", "offset": offset}
        page = (await call(nats, f"STREAM.INFO.{stream}", query, SLOW_CALL_SECONDS))["state"].get("subjects") or {}
        yield page
        if len(page) < SUBJECTS_PER_PAGE:
            return
        offset += len(page)


def lacks_room(error: JetStreamError) -> bool:
    """True if the broker refused for lack of storage. A NATS cluster has no code for that, so the text is read."""
    return error.code in NO_ROOM or error.code == OVER_STREAM_LIMIT or "storage" in str(error)


async def get_message(nats: Client, stream: str, **query: object) -> StoredMessage | None:
    try:
        return msgspec.convert((await call(nats, f"STREAM.MSG.GET.{stream}", query))["message"], StoredMessage)
    except JetStreamError as error:
        if error.code == NO_MESSAGE:
            return None
        raise


def checked(data: bytes) -> dict[str, Any]:
    reply: dict[str, Any] = msgspec.json.decode(data)
    if error := reply.get("error"):
        raise JetStreamError(error.get("err_code", 0), error.get("description", ""))
    return reply
