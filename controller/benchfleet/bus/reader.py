"""Reading a stream in order. nats-py's `fetch` holds messages back, and its ordered consumers can skip or rewind."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any, Self

import msgspec
from nats.aio.client import Client
from nats.aio.subscription import Subscription

from benchfleet.bus import jetstream
from benchfleet_proto.connection import BUS_ERRORS
from benchfleet_proto.mailbox import Mailbox, Message
from benchfleet_proto.nats_client import is_clustered

BATCH_MESSAGES = 48
"""How many messages one pull asks for. At 1 MiB each, that is under the 64 MiB at which a client is cut off."""
SMALL_BATCH_MESSAGES = 500
SMALL_MESSAGE_BYTES = 16 * 1024
"""After a full batch of messages this small, more are asked for at once, with a limit on their bytes."""
PULL_SECONDS = 2.0
LATE_SECONDS = 3.0
CONSUMER_IDLE_SECONDS = 60
CLUSTERED_CREATE_SECONDS = (0.5,) * 6 + (1.0, 2.0, jetstream.CALL_SECONDS)
"""Timeouts for tries to make a consumer. The first are short, as a cluster may put it on a server that is dead."""


class Stored(msgspec.Struct, gc=False):
    subject: str
    data: bytes
    seq: int
    time: float
    """When the message was stored, by the broker's clock."""
    headers: dict[str, str] | None = None


def delivery_numbers(reply: str) -> list[int]:
    """From a delivery's reply subject: its number in the stream and in the consumer, its time, and how many follow."""
    tokens = reply.split(".")
    return list(map(int, tokens[5:9] if len(tokens) == 9 else tokens[7:11]))


class StreamReader:
    """Reads a stream in order. When in doubt it makes a new consumer, which starts after the last message read."""

    def __init__(self, nats: Client, stream: str, subject: str, start: int = 1, *, headers_only: bool = False) -> None:
        self.next_seq = start
        self.caught_up = False
        self._nats = nats
        self._stream = stream
        self._subject = subject
        self._headers_only = headers_only
        self._consumer = ""
        self._inbox: Subscription | None = None
        self._mailbox = Mailbox()
        self._delivered = 0
        self._asked = self._batch = 0
        self._largest_batch = SMALL_BATCH_MESSAGES
        self._small_in_a_row = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def backlog(self) -> AsyncIterator[Stored]:
        """Yield what the stream holds now. On a NATS cluster this needs the controller's permissions."""
        async for messages in self.backlog_batches():
            for message in messages:
                yield message

    async def backlog_batches(self) -> AsyncIterator[list[Stored]]:
        end = 0
        if is_clustered(self._nats):
            end = (await jetstream.stream_info(self._nats, self._stream)).state.last_seq
        await self.open()
        while not self.caught_up or await self._has_unread_through(end):
            yield await self.read()

    async def _has_unread_through(self, end: int) -> bool:
        """True if messages up to `end` are unread. It asks the stream's leader, as a replica may be behind."""
        if self.next_seq > end:
            return False
        found = await jetstream.get_message(self._nats, self._stream, seq=self.next_seq, next_by_subj=self._subject)
        return found is not None and found.seq <= end

    async def read(self) -> list[Stored]:
        """Return what has arrived, waiting a few seconds at most. May raise `BUS_ERRORS` or `JetStreamError`."""
        inbox = await self.open()
        if not self._asked:
            await self._pull(inbox.subject)
        try:
            async with asyncio.timeout(PULL_SECONDS + LATE_SECONDS):
                arrived = await self._mailbox.take()
        except TimeoutError:
            await self.close()
            return []
        messages: list[Stored] = []
        for message in arrived:
            if not self._accept(message, messages):
                await self.close()
                break
        return messages

    async def _pull(self, inbox: str) -> None:
        request = {"batch": BATCH_MESSAGES, "expires": int(PULL_SECONDS * 1e9)}
        if self._small_in_a_row >= BATCH_MESSAGES:
            request |= {"batch": SMALL_BATCH_MESSAGES, "max_bytes": 2 * SMALL_BATCH_MESSAGES * SMALL_MESSAGE_BYTES}
        request["batch"] = min(request["batch"], self._largest_batch)
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{self._consumer}"
        await self._nats.publish(subject, msgspec.json.encode(request), inbox)
        self._asked = self._batch = request["batch"]

    def _accept(self, message: Message, messages: list[Stored]) -> bool:
        if not message.reply:
            return self._accept_status(message.headers or {})
        seq, delivered, nanoseconds, pending = delivery_numbers(message.reply)
        if delivered != self._delivered + 1:
            return False
        self._delivered, self._asked = delivered, self._asked and self._asked - 1
        self.next_seq, self.caught_up = seq + 1, not pending
        self._small_in_a_row = self._small_in_a_row + 1 if len(message.data) <= SMALL_MESSAGE_BYTES else 0
        messages.append(Stored(message.subject, message.data, seq, nanoseconds / 1e9, message.headers))
        return True

    def _accept_status(self, headers: dict[str, str]) -> bool:
        """Handle a status message. False if the consumer may be gone; 409 means that, or an ordinary end of a pull."""
        status = headers.get("Status"), headers.get("Description", "").lower()
        if status == ("409", "batch completed"):
            return True  # The count of messages has shown that already, and the next pull may be under way.
        if status == ("409", "message size exceeds maxbytes"):
            self._small_in_a_row = 0  # The next pull then has no limit on bytes, so any message fits.
        elif status[0] == "408":
            self.caught_up |= self._asked == self._batch
        else:
            return False
        self._asked = 0
        return True

    async def open(self) -> Subscription:
        if self._inbox:
            return self._inbox
        *quick, last = CLUSTERED_CREATE_SECONDS
        for seconds in quick if is_clustered(self._nats) else ():
            with contextlib.suppress(TimeoutError):
                info = await self._create(seconds)
                break
        else:
            info = await self._create(last)
        self._mailbox, self._delivered, self._asked = Mailbox(), 0, 0
        self.caught_up = not info["num_pending"]
        # A server with `max_request_batch` refuses a larger pull.
        self._largest_batch = info["config"].get("max_batch") or SMALL_BATCH_MESSAGES
        self._inbox = await self._nats.subscribe(self._nats.new_inbox(), cb=self._mailbox.receive)
        return self._inbox

    async def _create(self, timeout: float) -> dict[str, Any]:
        name = self._consumer = f"reader-{os.urandom(8).hex()}"
        config = {
            "name": name,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": self.next_seq,
            "ack_policy": "none",
            "filter_subject": self._subject,
            "headers_only": self._headers_only,
            "inactive_threshold": CONSUMER_IDLE_SECONDS * 10**9,
            "mem_storage": True,
            "num_replicas": 1,
        }
        method = f"CONSUMER.CREATE.{self._stream}.{name}.{self._subject}"
        return await jetstream.call(self._nats, method, {"stream_name": self._stream, "config": config}, timeout)

    async def close(self) -> None:
        """Delete the consumer. A later read makes another, and goes on where this one stopped."""
        inbox, name = self._inbox, self._consumer
        self._inbox, self._consumer, self.caught_up = None, "", False
        if inbox:
            with contextlib.suppress(*BUS_ERRORS):
                await inbox.unsubscribe()
                if self._nats.is_connected:
                    # The server ignores API calls that have no reply subject.
                    await self._nats.publish(f"$JS.API.CONSUMER.DELETE.{self._stream}.{name}", reply=inbox.subject)
