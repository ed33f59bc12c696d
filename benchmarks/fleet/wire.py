"""The least of a NATS client. A thousand of nats-py's would take more CPU than the controller that they are to load."""

import asyncio
from collections.abc import Callable, Mapping
from urllib.parse import urlsplit

from benchfleet_proto.connection import PING_SECONDS, RECONNECT_WAIT_SECONDS


class Wire(asyncio.Protocol):
    """It pings and reconnects as an agent's connection does."""

    def __init__(self, handlers: Mapping[str, Callable[[str, bytes], None]], on_connect: Callable[[], None]) -> None:
        """A handler is given the subject and the body."""
        self._subjects, self._handlers = list(handlers), list(handlers.values())
        self._on_connect = on_connect
        self._socket: asyncio.Transport | None = None
        self._unread = b""
        self._lost = asyncio.Event()

    async def run(self, url: str) -> None:
        address = urlsplit(url)
        while True:
            try:
                await asyncio.get_running_loop().create_connection(
                    lambda: self, address.hostname or "", address.port or 0
                )
                await self._lost.wait()
            except OSError:
                pass
            await asyncio.sleep(RECONNECT_WAIT_SECONDS)

    def publish(self, subject: str, body: bytes, reply: str = "") -> None:
        self._write(b"PUB %b %b %d\r\n%b\r\n" % (subject.encode(), reply.encode(), len(body), body))

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._socket, self._unread = transport, b""
        self._lost.clear()
        subscriptions = "".join(f"SUB {subject} {sid}\r\n" for sid, subject in enumerate(self._subjects))
        self._write(f'CONNECT {{"verbose": false}}\r\n{subscriptions}'.encode())
        self._ping(transport)
        self._on_connect()

    def connection_lost(self, error: Exception | None) -> None:
        self._socket = None
        self._lost.set()

    def data_received(self, data: bytes) -> None:
        data, position = self._unread + data, 0
        while (line_end := data.find(b"\r\n", position)) >= 0:
            words, end = data[position:line_end].split(), line_end + 2
            if words[0] == b"MSG":
                if (end := end + int(words[-1]) + 2) > len(data):
                    break
                self._handlers[int(words[2])](words[1].decode(), data[line_end + 2 : end - 2])
            elif words[0] == b"PING":
                self._write(b"PONG\r\n")
            position = end
        self._unread = data[position:]

    def _ping(self, socket: asyncio.Transport) -> None:
        if socket is self._socket:
            self._write(b"PING\r\n")
            asyncio.get_running_loop().call_later(PING_SECONDS, self._ping, socket)

    def _write(self, data: bytes) -> None:
        if self._socket and not self._socket.is_closing():
            self._socket.write(data)
