"""The agent's connection to the broker, which it keeps trying to have."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

import nats.errors
import structlog

from benchfleet_agent.config import Config
from benchfleet_proto import subjects
from benchfleet_proto.connection import BUS_ERRORS, Connection, server_urls
from benchfleet_proto.errors import AccessError, UnreachableError

FIRST_RETRY_SECONDS = 0.1
LONGEST_RETRY_SECONDS = 2.0
ANSWER_SECONDS = 5.0
LONGEST_ANSWER_SECONDS = 60.0
MAX_COMPLAINTS = 100

log = structlog.get_logger()


class Link:
    def __init__(
        self, config: Config, on_open: Callable[[Connection], Awaitable[None]], on_reconnect: Callable[[], None]
    ) -> None:
        self._config = config
        self._on_open = on_open
        self._on_reconnect = on_reconnect
        self._connection: Connection | None = None
        self._complaints: set[str] = set()
        self.trouble = ""
        """What has last gone wrong with the broker, until it is connected again."""

    async def run(self) -> None:
        """Connect, and connect again after each failure, until the broker refuses the credentials."""
        node, pause = self._config.node, FIRST_RETRY_SECONDS
        while True:
            connection = self._connection = Connection(
                self._config.server,
                self._config.credentials,
                name=f"benchfleet-agent {node}",
                inbox_prefix=subjects.node_inbox(node),
            )
            try:
                await connection.open()
                connection.on_error, connection.on_reconnect = self._note_error, self._note_reconnect
                await self._on_open(connection)
                self._note_reconnect()
                pause = FIRST_RETRY_SECONDS
                await connection.closed.wait()
            except AccessError:
                raise
            except (UnreachableError, *BUS_ERRORS) as error:
                self._complain(error)
            finally:
                await connection.close()
            if connection.denied:
                raise AccessError(
                    f"the credentials do not let this agent be {node!r} ({connection.denied}); check --node"
                )
            await asyncio.sleep(pause)
            pause = min(pause * 2, LONGEST_RETRY_SECONDS)

    async def send(self, subject: str, payload: bytes) -> None:
        if self._connection:
            await self._connection.send(subject, payload)

    async def ask(self, subject: str, payload: bytes) -> bytes:
        """Repeat a request until it is answered, through any outage. Only a payload that is too large raises."""
        pause, timeout = FIRST_RETRY_SECONDS, ANSWER_SECONDS
        while True:
            try:
                if self._connection and self._connection.nats.is_connected:
                    return (await self._connection.nats.request(subject, payload, timeout)).data
            except nats.errors.MaxPayloadError:
                raise
            except TimeoutError:
                timeout = min(timeout * 2, LONGEST_ANSWER_SECONDS)
            except BUS_ERRORS:
                pass
            await asyncio.sleep(pause)
            pause = min(pause * 2, LONGEST_RETRY_SECONDS)

    def _note_reconnect(self) -> None:
        self.trouble = ""
        self._complaints.clear()
        log.info("connected", server=self._connection and self._connection.address, node=self._config.node)
        self._on_reconnect()

    def _note_error(self, error: Exception) -> None:
        self._complain(error)
        # nats-py would go on for ever with credentials that were revoked. A fresh connection says so.
        if self._connection and (self._connection.denied or "authorization violation" in str(error).lower()):
            self._connection.closed.set()

    def _complain(self, error: Exception) -> None:
        """Log each cause once in an outage. With several servers they would otherwise take turns, without end."""
        self.trouble = complaint = str(error) or type(error).__name__
        if complaint not in self._complaints:
            if len(self._complaints) >= MAX_COMPLAINTS:
                self._complaints.clear()
            self._complaints.add(complaint)
            log.warning("broker_trouble", cause=complaint)


def own_address(servers: str) -> str:
    """This host's address on the way to the broker. It may block on a name lookup, and sends no packet."""
    for url in map(urlsplit, server_urls(servers)):
        try:
            for family, kind, _, _, target in sorted(
                socket.getaddrinfo(url.hostname, url.port, type=socket.SOCK_DGRAM)
            ):
                with socket.socket(family, kind) as probe:
                    if probe.connect_ex(target) == 0:
                        return str(probe.getsockname()[0])
        except OSError:
            continue
    return socket.gethostname()
