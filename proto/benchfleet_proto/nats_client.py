"""nats-py's client, changed where it hangs or is slow. No other module touches its private parts."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import ParseResult

import nats.errors
from nats.aio.client import Client
from nats.aio.transport import TcpTransport, Transport
from nats.protocol.parser import AWAITING_CONTROL_LINE, Parser

from benchfleet_proto.mailbox import Mailbox, Message

READ_BYTES = 512 * 1024
"""The most that one read takes. With nats-py's 32 KiB, reading stops and restarts four times for each log chunk."""
SMALL_READ_BYTES = 128 * 1024
"""A read of less than this is small. After a larger one, more is probably waiting, so there is no pause."""

_MESSAGE_HEAD = re.compile(rb"MSG (\S+) (\d+) (?:(\S*) )?(\d+)\r\n")


class _Transport(TcpTransport):
    async def connect(self, uri: ParseResult, buffer_size: int, connect_timeout: int) -> None:
        await super().connect(uri, READ_BYTES, connect_timeout)

    async def connect_tls(self, *arguments: Any, **named: Any) -> None:
        await super().connect_tls(*arguments, **named)
        # nats-py does not tell asyncio's protocol that it now runs over TLS, so asyncio would warn when that ends.
        self._io_writer._protocol._over_ssl = True  # type: ignore[union-attr]

    async def read(self, buffer_size: int) -> bytes:
        data: bytes = await super().read(READ_BYTES)
        return data


class NatsClient(Client):
    """Fills a `Mailbox` straight from the socket, without a queue and a task in between."""

    def __init__(self) -> None:
        super().__init__()
        self.gather_seconds: Callable[[int], float] | None = None
        """Given the number of messages in a small read, how long to wait so that the next read brings a batch."""
        self.route: Callable[[str], str] | None = None
        """Given a subject, the one to publish on in its place."""
        self._ps = _Parser(self)

    @property
    def _transport(self) -> Transport | None:
        return self._own_transport

    @_transport.setter
    def _transport(self, made: Transport | None) -> None:
        """nats-py makes a transport for each connection, and offers no other place to put ours in."""
        self._own_transport = _Transport() if type(made) is TcpTransport else made  # type: ignore[no-untyped-call]

    async def publish(self, subject: str, *arguments: Any, **named: Any) -> None:
        await super().publish(self.route(subject) if self.route else subject, *arguments, **named)

    def time_out_requests(self) -> None:
        """End the wait of every request now. One that the server has denied would get no answer."""
        for answer in list(self._resp_map.values()):
            if not answer.done():
                answer.set_exception(TimeoutError())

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
        """Deliver the complete, headerless messages at the start of the data. Returns the offset after them."""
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
    """Publish (subject, body) pairs in one write. An oversized one is left out, as the server would hang up."""
    limit = client.max_payload
    frames = [b"PUB %b %d\r\n%b\r\n" % (to.encode(), len(body), body) for to, body in messages if len(body) <= limit]
    await _write(client, frames)


async def request_all(client: Client, messages: Iterable[tuple[str, bytes, str]], inbox: str) -> None:
    """Send (subject, body, headers) requests in one write. Headers are `Name: value` lines, joined by CRLF."""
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
