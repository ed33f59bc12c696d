"""nats-py's client, changed where it hangs or is slow. No other module touches its private parts."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Callable, Iterable

import nats.aio.client
import nats.errors
from nats.aio.client import Client
from nats.protocol.parser import AWAITING_CONTROL_LINE, Parser

from benchfleet_proto.mailbox import Mailbox, Message

SMALL_READ_BYTES = 128 * 1024
"""After a larger read, more is probably waiting."""

_MESSAGE_HEAD = re.compile(rb"MSG (\S+) (\d+) (?:(\S*) )?(\d+)\r\n")

# With its own 32 KiB, nats-py stops and restarts reading the socket four times for each chunk of a log.
nats.aio.client.DEFAULT_BUFFER_SIZE = 512 * 1024
# Freeing one large block tells glibc to keep blocks up to that size, rather than map fresh pages for every chunk.
bytes(4 * 2**20)

# The way that nats-py starts TLS draws this harmless warning onto stderr whenever such a connection ends.
logging.getLogger("asyncio").addFilter(lambda record: "returning true from eof_received()" not in str(record.msg))


class NatsClient(Client):
    """Fills a `Mailbox` straight from the socket, without a queue and a task in between."""

    def __init__(self) -> None:
        super().__init__()
        self.gather_seconds: Callable[[int], float] | None = None
        """How long the socket is left alone after a small read of that many, so that the next brings a batch."""
        self._ps = _Parser(self)

    def drop_socket(self) -> None:
        if socket := self._socket():
            socket.abort()

    async def _attempt_reconnect(self) -> None:
        # nats-py closes a socket politely first. With a frozen or powered-off server and bytes unsent, that lasts
        # until TCP gives up, many minutes later, and no other server is tried meanwhile.
        self.drop_socket()
        await super()._attempt_reconnect()

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        if mailbox := self._mailbox(sid):
            parsed = await self._process_headers(headers)
            mailbox.put(Message(subject.decode(errors="replace"), reply.decode(errors="replace"), data, parsed))
        else:
            await super()._process_msg(sid, subject, reply, data, headers)

    def _mailbox(self, sid: int) -> Mailbox | None:
        subscription = self._subs.get(sid)
        owner = getattr(subscription._cb, "__self__", None) if subscription else None
        return owner if isinstance(owner, Mailbox) else None

    def _socket(self) -> asyncio.Transport | None:
        writer = getattr(self._transport, "_io_writer", None)
        return writer.transport if writer else None

    async def _gather(self, data: bytes) -> None:
        if self.gather_seconds is None or len(data) >= SMALL_READ_BYTES:
            return
        seconds = self.gather_seconds(data.count(b"MSG "))  # Near enough, though a body may hold the word too.
        if seconds and (socket := self._socket()) and not socket.is_closing():
            socket.pause_reading()
            try:
                await asyncio.sleep(seconds)
            finally:
                with contextlib.suppress(RuntimeError, AttributeError):  # It was closed meanwhile.
                    socket.resume_reading()


class _Parser(Parser):
    nc: NatsClient

    async def parse(self, data: bytes = b"") -> None:
        is_between_messages = not self.buf and self.state == AWAITING_CONTROL_LINE
        if rest := data[self._fill_mailboxes(data) :] if is_between_messages else data:
            await super().parse(rest)
        await self.nc._gather(data)

    def _fill_mailboxes(self, data: bytes) -> int:
        """With the whole, plain messages at the start of the data. Returns where they end."""
        position = 0
        mailboxes: dict[bytes, Mailbox | None] = {}
        while head := _MESSAGE_HEAD.match(data, position):
            subject, sid, reply, size = head.groups(b"")
            start = head.end()
            end = start + int(size)
            if sid not in mailboxes:
                mailboxes[sid] = self.nc._mailbox(int(sid))
            if (mailbox := mailboxes[sid]) is None or end + 2 > len(data):
                break
            mailbox.put(Message(subject.decode("utf-8", "replace"), reply.decode("utf-8", "replace"), data[start:end]))
            position = end + 2
        return position


def is_clustered(client: Client) -> bool:
    return bool(client._server_info.get("cluster"))


async def publish_all(client: Client, messages: Iterable[tuple[str, bytes]]) -> None:
    """Subjects and bodies, in one write. Any that is too large is left out: the server would hang up over it."""
    limit = client.max_payload
    frames = [b"PUB %b %d\r\n%b\r\n" % (to.encode(), len(body), body) for to, body in messages if len(body) <= limit]
    await _write(client, frames)


async def request_all(client: Client, messages: Iterable[tuple[str, bytes, str]], inbox: str) -> None:
    """Subjects, bodies and headers, in one write. The headers are as on the wire: `Name: value`, CRLF between."""
    frames: list[bytes] = []
    limit = client.max_payload
    for subject, body, headers in messages:
        head = f"NATS/1.0\r\n{headers}\r\n\r\n".encode()
        if (size := len(head) + len(body)) > limit:
            raise nats.errors.MaxPayloadError
        frames += f"HPUB {subject} {inbox} {len(head)} {size}\r\n".encode(), head, body, b"\r\n"
    await _write(client, frames)


async def _write(client: Client, frames: list[bytes]) -> None:
    if not client.is_connected:
        raise nats.errors.ConnectionClosedError
    if frames:
        await client._send_command(b"".join(frames))
        await client._flush_pending()
