"""The controller process: connect, stand by, lead, and start over whenever a term ends."""

import asyncio
import contextlib
import fcntl
import os
import signal
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from benchfleet.bus.jetstream import NO_ROOM, JetStreamError
from benchfleet.bus.restore_mark import read_mark
from benchfleet.diagnosis import RuleBook
from benchfleet.plumbing.tasks import run_until_one_ends
from benchfleet.server.restores import wait_for_restore
from benchfleet.server.scheduler.context import Effects
from benchfleet.server.settings import Settings
from benchfleet.server.store.index import Index
from benchfleet.server.store.lease import Lease
from benchfleet.server.store.recovery import Recovered, recover
from benchfleet.server.store.streams import ensure_streams
from benchfleet.server.term import Term
from benchfleet_proto import notify, subjects
from benchfleet_proto.connection import BUS_ERRORS, Connection
from benchfleet_proto.credentials import Credentials
from benchfleet_proto.errors import AccessError, InputError, UnreachableError
from benchfleet_proto.hosts import boot_id

if TYPE_CHECKING:
    from benchfleet.server.monitoring.exporter import Monitor
    from benchfleet.server.monitoring.webhook import Webhook

RETRY_SECONDS = 0.25
RELEASE_SECONDS = 1.0

log = structlog.get_logger()


class Controller:
    def __init__(
        self,
        servers: str,
        credentials: Credentials | None,
        settings: Settings,
        book: RuleBook,
        monitor: "Monitor | None" = None,
        webhook: "Webhook | None" = None,
    ) -> None:
        self._servers, self._credentials, self._settings, self._book = servers, credentials, settings, book
        self._monitor, self._webhook = monitor, webhook
        self._connection: Connection | None = None
        self._previous: Recovered | None = None
        self._restore_id: str | None = None
        """The latest restore. What was in memory before it must not mend the store."""
        self._last_complaint = ""

    async def run(self) -> None:
        """Serve until SIGTERM or SIGINT."""
        stop = asyncio.Event()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
        with (
            _own_folder(self._settings.state_dir) as holder,
            contextlib.closing(Index(self._settings.state_dir)) as index,
        ):
            lease = Lease(holder)
            notify.ready()
            try:
                monitoring = [self._monitor.serve()] if self._monitor else []
                monitoring += [self._webhook.run()] if self._webhook else []
                await run_until_one_ends(
                    *monitoring, self._serve(index, lease), index.keep_rewriting(), notify.watchdog(), self._until(stop)
                )
            finally:
                if self._connection:
                    with contextlib.suppress(*BUS_ERRORS, JetStreamError):
                        await asyncio.wait_for(lease.release(self._connection.nats), RELEASE_SECONDS)
                    await self._connection.close()

    async def _until(self, stop: asyncio.Event) -> None:
        await stop.wait()
        if self._webhook:
            await self._webhook.finish()

    def _note_stored(self, effects: Effects) -> None:
        if self._monitor:
            self._monitor.count(effects)

    async def _serve(self, index: Index, lease: Lease) -> None:
        while True:
            try:
                await self._take_turn(index, lease)
            except Exception as error:
                self._absorb(error, index)
            await asyncio.sleep(RETRY_SECONDS)

    async def _take_turn(self, index: Index, lease: Lease) -> None:
        connection = await self._connect()
        nats = connection.nats
        restore = await wait_for_restore(nats, lambda why: self._complain("standing_by", why))
        if restore and not index.belongs_to(restore.id):
            index.reset_for(restore.id)
        if (restore_id := restore.id if restore else None) != self._restore_id:
            self._previous, self._restore_id = None, restore_id
        await ensure_streams(nats, self._settings)
        lease.listen_afresh()
        while True:
            # A standby keeps its index warm, so that a takeover does not wait for it.
            await index.catch_up(nats)
            if await lease.try_to_take(nats):
                break
            if self._previous and lease.rival_is_alive:
                log.info("deposed", epoch=self._previous.journal.epoch)
                self._previous = None  # It grows stale, and must never be used to mend a lost store.
                if self._webhook:
                    self._webhook.take_over(())
            self._complain("standing_by", "another controller is active")
            if self._monitor:
                self._monitor.note_standby()
            await asyncio.sleep(RETRY_SECONDS)
        await run_until_one_ends(lease.keep(nats), self._lead(connection, index, lease))

    async def _lead(self, connection: Connection, index: Index, lease: Lease) -> None:
        restore = await read_mark(connection.nats)
        if (restore.id if restore else None) != self._restore_id:
            raise ConnectionError("a restore has begun")
        self._previous = await recover(connection.nats, index, self._previous)
        self._last_complaint = ""
        monitor, state = self._monitor, self._previous.state
        with monitor.term(state, lambda: lease.is_fresh) if monitor else contextlib.nullcontext():
            inflow = await self._open()
            try:
                await Term(
                    connection,
                    inflow,
                    self._settings,
                    self._book,
                    index,
                    lease,
                    self._previous,
                    self._note_stored,
                    self._open,
                    self._webhook,
                ).run()
            finally:
                inflow.nats.drop_socket()
                await inflow.close()

    async def _connect(self) -> Connection:
        """Open a new connection for a term. The old one may still hold writes that it buffered during an outage."""
        if self._connection:
            await self._connection.close()
        self._connection = None
        self._connection = await self._open()
        return self._connection

    async def _open(self) -> Connection:
        connection = Connection(
            self._servers, self._credentials, name="benchfleet controller", inbox_prefix=subjects.CONTROLLER_INBOX
        )
        await connection.open()
        return connection

    def _absorb(self, error: BaseException, index: Index) -> None:
        if self._connection and self._connection.denied:
            raise AccessError(f"these credentials are not a controller's ({self._connection.denied}); check --creds")
        if isinstance(error, AccessError | InputError):
            raise error
        if isinstance(error, sqlite3.DatabaseError):
            self._complain("index_failed", f"{error}; it is rebuilt from the streams")
            with contextlib.suppress(OSError, sqlite3.Error):
                index.reset()
        elif isinstance(error, JetStreamError) and error.code in NO_ROOM:
            self._complain("interrupted", f"the broker's storage is full; raise its max_file_store ({error})")
        elif isinstance(error, (*BUS_ERRORS, JetStreamError, UnreachableError)):
            self._complain("interrupted", str(error) or type(error).__name__)
        else:
            log.error("bug", exc_info=error)

    def _complain(self, event: str, why: str) -> None:
        if why != self._last_complaint:
            log.warning(event, why=why)
        self._last_complaint = why
        if self._monitor:
            self._monitor.note_trouble(why)


@contextlib.contextmanager
def _own_folder(folder: Path) -> Iterator[str]:
    """Lock the state folder. Yields a lease holder's name that only a restart on this folder shares."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("a")
    except OSError as error:
        raise InputError(f"cannot use {folder} as the state folder: {error.strerror}") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another controller uses {folder}; give each its own --state-dir") from None
        boot = boot_id()
        stat = os.fstat(lock.fileno())
        yield f"{os.uname().nodename} {boot} {stat.st_dev}:{stat.st_ino}"
