"""A client's line to the controller: requests that are sent again until they are answered."""

import asyncio
import contextlib
import math
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from pathlib import Path
from typing import TypeVar

import msgspec
import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from benchfleet.client.cluster_address import ClusterAddress, find_cluster
from benchfleet.client.login import Login
from benchfleet.local.cluster import LocalCluster
from benchfleet_proto import api
from benchfleet_proto.connection import BUS_ERRORS, Connection
from benchfleet_proto.errors import AccessError, InputError, UnreachableError
from benchfleet_proto.record import JobRecord
from benchfleet_proto.units import format_size

NO_CONTROLLER_SECONDS = 6.0
"""How long a request waits while no controller listens. It is long enough for a standby to take over."""
NO_ANSWER_SECONDS = 15.0
FIRST_TIMEOUT_SECONDS = 2.0
MAX_TIMEOUT_SECONDS = 8.0
RETRY_SECONDS = 0.1
NOTICE_AFTER_SECONDS = 5.0
LARGE_REQUEST_SECONDS = 120.0
CHECK_SECONDS = 0.5
MAX_QUEUED_MESSAGES = 100_000

T = TypeVar("T")


class Channel:
    def __init__(self, server: str | None, creds: str | Path | None, notice: Callable[[str], None]) -> None:
        self._server, self._creds = server, creds
        self._notice = notice
        self._connection: Connection | None = None
        self._connecting = asyncio.Lock()
        self._closing: asyncio.Future[None] | None = None
        self.cluster: ClusterAddress | None = None
        self.login = Login(None)

    async def connect(self) -> Connection:
        async with self._connecting:
            if self._connection is None or self._connection.closed.is_set():
                self.cluster = cluster = find_cluster(self._server, self._creds)
                if cluster.local and LocalCluster().is_outdated():
                    self._notice("restarting the local cluster as this release of benchfleet; its jobs go on")
                    await asyncio.to_thread(LocalCluster().up)
                self.login = Login(cluster.credentials)
                connection = Connection(
                    cluster.servers,
                    cluster.credentials,
                    name="benchfleet client",
                    inbox_prefix=self.login.caller.inbox,
                )
                connection.nats.route = self.login.route
                connection.on_error = self._note_error
                await connection.open()
                self._connection = connection
            return self._connection

    @property
    def is_connected(self) -> bool:
        return self._connection is not None and self._connection.nats.is_connected

    async def nats(self) -> Client:
        return (await self.connect()).nats

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()
        self._connection = None

    async def call(self, request: api.Request, answer: type[T], patience: float = NO_ANSWER_SECONDS) -> T:
        """Send a request until it is answered, for `patience` seconds. `math.inf` waits out any outage."""
        try:
            body = msgspec.json.encode(request)
        except UnicodeEncodeError as error:
            raise InputError(f"{error.object[:100]!r} holds bytes that are not UTF-8; remove them") from None
        started, timeout, noticed = time.monotonic(), FIRST_TIMEOUT_SECONDS, False
        maybe_received = False
        while True:
            connection = await self._connect_again_if_closed()
            if len(body) > connection.nats.max_payload - 1024:
                raise InputError(f"the request takes {format_size(len(body))}, more than a message holds; split it")
            try:
                if connection.nats.is_connected:
                    message = await connection.nats.request(self.login.caller.requests, body, timeout=timeout)
                    self.login.note_answer()
                    break
            except nats.errors.NoRespondersError:
                pass
            except BUS_ERRORS:
                maybe_received, timeout = True, min(2 * timeout, MAX_TIMEOUT_SECONDS)
            self.check_access()
            waited = time.monotonic() - started
            if patience < math.inf and waited > (patience if maybe_received else NO_CONTROLLER_SECONDS):
                raise self._unanswered(connection, request, maybe_received)
            if patience == math.inf and waited > NOTICE_AFTER_SECONDS and not noticed:
                noticed = True
                self._notice(f"the cluster at {connection.address} does not answer; waiting for it")
            await asyncio.sleep(RETRY_SECONDS)
        if noticed:
            self._notice("the cluster is back")
        return api.read_reply(message.data, answer)

    async def _connect_again_if_closed(self) -> Connection:
        """Return the connection. Once there has been one, an absent broker is an outage to wait out, not an error."""
        try:
            return await self.connect()
        except UnreachableError as error:
            if self._connection is None or isinstance(error, AccessError):
                raise
            return self._connection

    def check_access(self) -> None:
        """Raise `AccessError` if the broker has since refused the login, or something that it was used for."""
        if self._connection and self._connection.refusal:
            raise self._connection.refusal
        if self._connection and (denied := self._connection.denied):
            self._connection.denied = None
            raise self.login.refusal(denied)

    async def check_is_admin(self, action: str) -> None:
        """Raise `AccessError` unless the login is an admin's. The broker tells, so no controller need run."""
        nats, tried = await self.nats(), None
        while self.login.caller.name and tried != self.login.caller:
            tried = self.login.caller
            with contextlib.suppress(*BUS_ERRORS):
                await nats.request(tried.requests, msgspec.json.encode(api.GetStatus()), FIRST_TIMEOUT_SECONDS)
            self.check_access()
        self.login.caller.check_role("admin", action)

    def _note_error(self, error: Exception) -> None:
        """The broker answers a denied request only with an error on the connection, so stop waiting for more."""
        if (connection := self._connection) and connection.denied == str(error):
            if self.login.tries_another_role(connection.denied):
                connection.denied = None
            connection.nats.time_out_requests()
        elif connection and isinstance(error, ssl.SSLCertVerificationError) and self._has_new_credentials():
            # The first `add` turns on the local cluster's TLS under its clients. The next call connects anew.
            connection.closed.set()
            self._closing = asyncio.ensure_future(connection.close())

    def _has_new_credentials(self) -> bool:
        return self.cluster != find_cluster(self._server, self._creds)

    @contextlib.asynccontextmanager
    async def listening(self, subject: str, receive: Callable[[Msg], None]) -> AsyncIterator[None]:
        async def deliver(message: Msg) -> None:
            receive(message)

        subscription = await (await self.nats()).subscribe(subject, cb=deliver)
        try:
            yield
        finally:
            with contextlib.suppress(*BUS_ERRORS):
                await subscription.unsubscribe()

    async def messages(self, subject: str, on_listening: Callable[[], None]) -> AsyncIterator[bytes]:
        """Yield what is published on a subject, for ever. An outage is noticed, and a revoked login raises."""
        queue: asyncio.Queue[bytes] = asyncio.Queue(MAX_QUEUED_MESSAGES)

        def receive(message: Msg) -> None:
            with contextlib.suppress(asyncio.QueueFull):
                queue.put_nowait(message.data)

        while True:
            connection = await self.connect()
            async with self.listening(subject, receive):
                with contextlib.suppress(*BUS_ERRORS):
                    await connection.nats.flush()
                self.check_access()
                on_listening()
                was_connected = True
                while not (connection.closed.is_set() and queue.empty()):
                    try:
                        async with asyncio.timeout(CHECK_SECONDS):
                            body = await queue.get()
                    except TimeoutError:
                        self.check_access()
                        if was_connected != self.is_connected:
                            was_connected = self.is_connected
                            self._notice("the cluster is back" if was_connected else "the connection is lost")
                    else:
                        yield body

    def _unanswered(self, connection: Connection, request: api.Request, maybe_received: bool) -> UnreachableError:
        local = self.cluster and self.cluster.local
        fix = "`benchfleet up` starts it" if local else "check that `benchfleet controller` runs"
        problem = f"no controller answers at {connection.address}; {fix}"
        if not connection.nats.is_connected:
            problem = f"the connection to {connection.address} is lost; check that nats-server runs there"
        if maybe_received and isinstance(request, api.Submit | api.Retry):
            problem += "\nthe jobs may have been accepted: look at `benchfleet jobs` before you submit them again"
        return UnreachableError(problem)


async def list_jobs(
    channel: Channel, request: api.ListJobs, patience: float = NO_ANSWER_SECONDS
) -> AsyncGenerator[JobRecord, None]:
    while True:
        page = await channel.call(request, api.JobPage, patience)
        for record in page.records:
            yield record
        if not page.more:
            return
        request = msgspec.structs.replace(request, after=page.records[-1].id)
