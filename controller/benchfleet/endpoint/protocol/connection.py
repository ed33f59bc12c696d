"""A lean HTTP/1.1 client that stamps bytes in the socket's own callback.

A general client hands a response to a task through a queue, and starts its clock before it has a connection. With
hundreds of streams, both would be measured as the server's latency.
"""

import asyncio
import contextlib
import errno
import os
import socket
import ssl
import time
from typing import Protocol, cast

import httptools

from benchfleet.endpoint.address import Address
from benchfleet.endpoint.plan import Headers
from benchfleet.endpoint.protocol.backlog import Backlog
from benchfleet_proto import __version__
from benchfleet_proto.units import MIB, format_duration

CONNECT_SECONDS = 30.0
LINGER_SECONDS = 1.0  # for the end of a response whose last event has come
MAX_HEADER_BYTES = MIB
MAX_BODY_BYTES = 16 * MIB  # of a response that is kept whole
ACCEPTED = "application/json, text/event-stream"


class RequestError(Exception):
    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


class Reader(Protocol):
    def feed(self, data: bytes, now: float) -> bool:
        """Take part of a body, and say whether it is whole."""


class Exchange:
    """One request and its response. A successful body goes to `reader`, if there is one, and any other to `body`."""

    def __init__(self, request: bytes, reader: Reader | None = None) -> None:
        self.request = request
        self.reader = reader
        self.sent_at: float | None = None
        self.resent = False
        self.status = 0
        self.body = bytearray()


class _Connection(asyncio.Protocol):
    def __init__(self, backlog: Backlog | None) -> None:
        self._backlog = backlog
        self.reusable = False
        self.received = 0
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        self._parser = httptools.HttpResponseParser(self)
        self._done: asyncio.Future[None] | None = None

    @property
    def is_ready(self) -> bool:
        return self.reusable and not self.transport.is_closing()

    async def perform(self, exchange: Exchange, timeout: float) -> None:
        self._exchange = exchange
        self.received = 0
        self.reusable = self._framed = self._complete = self._whole = False
        loop = asyncio.get_running_loop()
        self._done = loop.create_future()
        late = RequestError("timeout", f"no whole answer within {format_duration(timeout)}")
        self._timer = loop.call_later(timeout, self._finish, late)
        try:
            if self.transport.is_closing():
                raise RequestError("cut_off", "the server closed the connection without an answer")
            exchange.sent_at = exchange.sent_at or time.perf_counter()
            self.transport.write(exchange.request)
            await self._done
        finally:
            self._timer.cancel()
            self._done = None
            if not self.reusable:
                self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._backlog:
            self._backlog.add(self._parse, data, time.perf_counter())
        else:
            self._parse(data, time.perf_counter())

    def connection_lost(self, error: Exception | None) -> None:
        if self._backlog:
            self._backlog.add(lambda *_: self._end(error), b"", 0)
        else:
            self._end(error)

    def _parse(self, data: bytes, now: float) -> None:
        if self._done is None or self._done.done():
            self.reusable = False
            self.transport.abort()
            return
        self.received += len(data)
        try:
            self._parser.feed_data(data)
            if self._parts:
                self._deliver(now)
            elif not self._exchange.status and self.received > MAX_HEADER_BYTES:
                raise RequestError("protocol", "the answer's headers are over 1 MiB")
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._finish(RequestError("protocol", f"the answer is not HTTP/1 ({error}); check the scheme and port"))
        except RequestError as error:
            self._finish(error)
        if self._complete:
            self._finish()

    def _end(self, error: Exception | None) -> None:
        self.reusable = False
        if self._done is None:
            return
        if self._whole or (self._exchange.status and not self._framed and error is None):
            self._finish()
        else:
            when = "in mid-answer" if self.received else "without an answer"
            self._finish(RequestError("cut_off", f"the server closed the connection {when}"))

    def on_header(self, name: bytes, value: bytes) -> None:
        self._framed |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self._exchange.status = status

    def on_message_complete(self) -> None:
        if self._exchange.status:
            self._complete = True
            self.reusable = self._parser.should_keep_alive()

    def _deliver(self, now: float) -> None:
        data, exchange = b"".join(self._parts), self._exchange
        self._parts.clear()
        if exchange.reader is None or exchange.status != 200:
            exchange.body += data
            if len(exchange.body) > MAX_BODY_BYTES:
                raise RequestError("protocol", "the answer is over 16 MiB")
        elif exchange.reader.feed(data, now) and not self._whole and not self._complete:
            self._whole = True
            self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(LINGER_SECONDS, self._finish)

    def _finish(self, error: RequestError | None = None) -> None:
        if self._done is None or self._done.done():
            return
        if error:
            self.reusable = False
            self._done.set_exception(error)
        else:
            self._done.set_result(None)


class Pool:
    """Keeps connections for reuse, and opens another rather than make a request wait for one."""

    def __init__(self, address: Address, api_key: str, headers: Headers, accept: str = ACCEPTED) -> None:
        self._address = address
        self._idle: list[_Connection] = []
        self._tls = ssl.create_default_context() if address.tls else None
        self._peer = address.host
        self.opened = 0
        self.backlog: Backlog | None = None
        """Where new connections put what they read. Without one, it is parsed at once."""
        self.reuse_after_streams = True
        usual = {"Host": address.authority, "User-Agent": f"benchfleet/{__version__}", "Accept": accept}
        usual |= {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
        self._get_headers = _header_lines(usual, headers)
        self._post_headers = _header_lines(usual | {"Content-Type": "application/json"}, headers)

    def request(self, path: str, body: bytes | None = None) -> bytes:
        target = f"{path}?{self._address.query}" if self._address.query else path
        if body is None:
            return f"GET {target} HTTP/1.1\r\n{self._get_headers}\r\n".encode()
        return f"POST {target} HTTP/1.1\r\n{self._post_headers}Content-Length: {len(body)}\r\n\r\n".encode() + body

    async def perform(self, exchange: Exchange, timeout: float) -> None:
        while self._idle and not self._idle[-1].is_ready:
            self._idle.pop()
        if self._idle:
            connection = self._idle.pop()
            try:
                return await self._perform_on(connection, exchange, timeout)
            except RequestError as error:
                # A server may close a kept connection just as we write to it.
                if connection.received or error.kind != "cut_off":
                    raise
                exchange.resent = True
        return await self._perform_on(await self._connect(min(timeout, CONNECT_SECONDS)), exchange, timeout)

    async def open_ahead(self, count: int) -> None:
        """Have connections ready for a level's first requests, as the later ones find kept connections too."""
        with contextlib.suppress(RequestError):  # those requests will meet it again, and report it
            for _ in range(count - len(self._idle) if self.reuse_after_streams else 0):
                connection = await self._connect(CONNECT_SECONDS)
                connection.reusable = True
                self._idle.append(connection)

    def close_idle(self) -> None:
        while self._idle:
            self._idle.pop().transport.abort()
        self._peer = self._address.host

    async def _perform_on(self, connection: _Connection, exchange: Exchange, timeout: float) -> None:
        await connection.perform(exchange, timeout)
        if connection.reusable and (self.reuse_after_streams or exchange.reader is None):
            self._idle.append(connection)
        else:
            connection.transport.abort()

    async def _connect(self, timeout: float) -> _Connection:
        name = self._address.host if self._tls else None
        try:
            async with asyncio.timeout(timeout):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: _Connection(self.backlog),
                    self._peer,
                    self._address.port,
                    ssl=self._tls,
                    server_hostname=name,
                )
        except OSError as error:
            ours = error.errno in (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)
            raise RequestError("client_limit" if ours else "connect", _reason(error, timeout)) from None
        self.opened += 1
        # localhost is often tried as ::1 first. Any other name is looked up each time, as it may balance the load.
        if self._peer == "localhost" and (peer := connection.transport.get_extra_info("peername")):
            self._peer = peer[0]
        return connection


def _header_lines(usual: dict[str, str], given: Headers) -> str:
    """The user's headers, which replace the usual ones of the same names."""
    replaced = {name.lower() for name, _ in given}
    kept = [(name, value) for name, value in usual.items() if name.lower() not in replaced]
    return "".join(f"{name}: {value}\r\n" for name, value in [*kept, *given])


def _reason(error: OSError, timeout: float) -> str:
    match error:
        case TimeoutError():
            return f"no connection within {format_duration(timeout)}"
        case ssl.SSLCertVerificationError():
            return f"its certificate is not trusted ({error.verify_message}); name its CA in SSL_CERT_FILE"
        case ssl.SSLError():
            return f"TLS failed ({error.reason}); is it plain http?"
        case socket.gaierror():
            return "its host name is not known"
    if error.errno:
        return os.strerror(error.errno).lower()
    return "connection refused" if "refused" in str(error) else str(error) or "the connection was closed"
