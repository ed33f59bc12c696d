"""Connecting to NATS, with the defaults of nats-py mended and its errors translated."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable
from urllib.parse import urlsplit

import nats.errors
from nats.aio.client import Client

from benchfleet_proto.credentials import Credentials
from benchfleet_proto.errors import AccessError, InputError, UnreachableError

CONNECT_SECONDS = 4.0
RECONNECT_WAIT_SECONDS = 0.25
PING_SECONDS = 5

BUS_ERRORS = (nats.errors.Error, TimeoutError, OSError)
"""What any call on a connection may raise. The outcome is then unknown."""


def server_urls(servers: str) -> list[str]:
    """The URLs in a comma-separated list. A bare host means `nats://host:4222`."""
    urls = []
    for text in filter(None, map(str.strip, servers.split(","))):
        try:
            url = urlsplit(text if "://" in text else f"nats://{text}")
            port = url.port
        except ValueError as error:
            raise InputError(f"the server URL is not valid ({error}); write it like nats://host:4222") from error
        if url.scheme not in ("nats", "tls") or not url.hostname:
            raise InputError(f"{without_password(text)!r} is no NATS URL; write it like nats://host:4222")
        urls.append(f"{url.scheme}://{url.netloc}{'' if port else ':4222'}")
    if not urls:
        raise InputError("the server URL is empty; write it like nats://host:4222")
    return urls


def without_password(url: str) -> str:
    scheme, separator, rest = url.rpartition("://")
    return scheme + separator + rest.rpartition("@")[2]


class Connection:
    """A NATS client that reconnects for ever, unless the server closes it for good: then `closed` is set."""

    def __init__(self, servers: str, credentials: Credentials | None, *, name: str, inbox_prefix: str) -> None:
        self.nats = Client()
        self.closed = asyncio.Event()
        self.denied: str | None = None
        """The last permission violation. The call that caused it sees only a timeout."""
        self.on_reconnect: Callable[[], None] = lambda: None
        self.on_error: Callable[[Exception], None] = lambda error: None
        self._urls = server_urls(servers)
        self._credentials = credentials or Credentials()
        self._name = name
        self._inbox_prefix = inbox_prefix
        self._failures: list[Exception] = []
        self._every_server_failed = asyncio.Event()

    @property
    def address(self) -> str:
        return ",".join(map(without_password, self._urls))

    async def open(self) -> None:
        """Try each server once. Raises `UnreachableError`, or its subclass `AccessError`, within seconds."""
        options = self._credentials.connect_options()
        connecting = asyncio.ensure_future(
            self.nats.connect(
                self._urls,
                name=self._name,
                inbox_prefix=self._inbox_prefix,
                max_reconnect_attempts=-1,
                reconnect_time_wait=RECONNECT_WAIT_SECONDS,  # type: ignore[arg-type]
                ping_interval=PING_SECONDS,
                error_cb=self._note_error,
                reconnected_cb=self._note_reconnect,
                closed_cb=self._note_close,
                **options,
            )
        )
        # The first connect shares the endless reconnect loop, so it has to be cut short from outside.
        failed = asyncio.ensure_future(self._every_server_failed.wait())
        try:
            timeout = CONNECT_SECONDS * len(self._urls)
            await asyncio.wait([connecting, failed], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            connecting.cancel()
            failed.cancel()
        (outcome,) = await asyncio.gather(connecting, return_exceptions=True)
        if outcome is not None:
            await self.close()
            raise self._explain(outcome if isinstance(outcome, Exception) else next(reversed(self._failures), None))

    async def close(self) -> None:
        with contextlib.suppress(*BUS_ERRORS, RuntimeError):
            await asyncio.wait_for(self.nats.close(), 2)

    async def send(self, subject: str, payload: bytes) -> bool:
        """Publish, unless the broker is away: a message held back until it returns would only be stale."""
        if not self.nats.is_connected:
            return False
        try:
            await self.nats.publish(subject, payload)
        except BUS_ERRORS as error:
            self.on_error(error)
            return False
        return True

    def _explain(self, error: Exception | None) -> UnreachableError:
        if "authorization" in str(error).lower() or "authentication" in str(error).lower():
            return AccessError(f"{self.address} refused the credentials; check --creds or BENCHFLEET_CREDS")
        if isinstance(error, ssl.SSLError):
            return AccessError(f"TLS with {self.address} failed ({error}); check its host name and the CA in --creds")
        cause = "connection refused" if isinstance(error, ConnectionRefusedError) else str(error or "") or "no answer"
        return UnreachableError(f"cannot reach {self.address} ({cause}); check that nats-server runs there")

    async def _note_error(self, error: Exception) -> None:
        if "permissions violation" in str(error).lower():
            self.denied = str(error)
        if not self._every_server_failed.is_set():
            self._failures.append(error)
            if len(self._failures) >= len(self._urls):
                self._every_server_failed.set()
        # An exception here would end the client's read loop without a reconnect.
        with contextlib.suppress(Exception):
            self.on_error(error)

    async def _note_reconnect(self) -> None:
        self.on_reconnect()

    async def _note_close(self) -> None:
        self.closed.set()
