"""Finished jobs and past submissions, in SQLite. The streams are the truth: this file can be deleted at any time.

Damage shows as `sqlite3.DatabaseError`, on which the controller resets the index and fills it again. SQLite does not
notice damage inside a value, so each stored body has a checksum.
"""

import asyncio
import contextlib
import os
import sqlite3
import threading
import time
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from pathlib import Path

import msgspec
import structlog
from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.reader import StreamReader
from benchfleet.server.scheduler.facts import Submitted
from benchfleet.server.store.deleted import Deleted
from benchfleet.server.store.index_copy import write_copy
from benchfleet.server.store.old_results import OldResults
from benchfleet.text import ranges
from benchfleet_proto import FORMAT_VERSION, subjects
from benchfleet_proto.api import IdRange
from benchfleet_proto.deletions import Deletion
from benchfleet_proto.errors import InputError
from benchfleet_proto.record import JobRecord
from benchfleet_proto.units import MIB

FILE_NAME = "index-3.sqlite"
"""A release that changes the tables changes this name, and so rebuilds."""
FILE_SUFFIXES = ("", "-wal", "-shm")
ROWS_PER_BATCH = 2000
ROWS_BETWEEN_PAUSES = 200
COMMITS_PER_CHECKPOINT = 50
ROWS_PER_CHECKPOINT = 2000
MAX_BYTES_CHECKED_AT_START = 64 * MIB
"""A larger file would delay the start. Its damage is found when it is read."""
PUT_OFF_SECONDS = 2.0
"""How long a commit may wait under load. Jobs end out of order, so each dirties a page unless many share one."""
PAUSE_SECONDS = 0.001
REWRITE_AGAIN_SECONDS = 5.0

_TABLES = """
PRAGMA page_size = 16384;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA cache_size = -16384;
PRAGMA wal_autocheckpoint = 0;
CREATE TABLE IF NOT EXISTS jobs (id INTEGER PRIMARY KEY, name TEXT, ended_at TEXT, body BLOB, crc INTEGER);
CREATE INDEX IF NOT EXISTS jobs_by_end ON jobs (ended_at);
CREATE INDEX IF NOT EXISTS jobs_by_name ON jobs (name);
CREATE TABLE IF NOT EXISTS submissions (id INTEGER PRIMARY KEY, name TEXT, owner TEXT, body BLOB, crc INTEGER);
CREATE INDEX IF NOT EXISTS submissions_by_name ON submissions (name);
CREATE TABLE IF NOT EXISTS retries (id INTEGER PRIMARY KEY, retry_of INTEGER);
CREATE INDEX IF NOT EXISTS retries_by_job ON retries (retry_of);
CREATE TABLE IF NOT EXISTS trials (id INTEGER PRIMARY KEY, last INTEGER, experiment INTEGER);
CREATE INDEX IF NOT EXISTS trials_by_experiment ON trials (experiment);
CREATE TABLE IF NOT EXISTS imports (id INTEGER PRIMARY KEY, name TEXT, source TEXT, token TEXT);
CREATE INDEX IF NOT EXISTS imports_by_name ON imports (name);
CREATE INDEX IF NOT EXISTS imports_by_token ON imports (token);
CREATE TABLE IF NOT EXISTS deletions (id INTEGER PRIMARY KEY, key TEXT UNIQUE, body BLOB, has_rows, is_done);
CREATE TABLE IF NOT EXISTS residue (id INTEGER PRIMARY KEY);
CREATE TABLE IF NOT EXISTS positions (stream TEXT PRIMARY KEY, created TEXT, seq INTEGER);
"""
"""`residue` has a row while the file may hold the bytes of deleted rows."""
_IS_NO_RETRY = "id NOT IN (SELECT id FROM retries) AND id NOT IN (SELECT id FROM trials)"

log = structlog.get_logger()


class _JobKey(msgspec.Struct):
    id: int
    name: str
    ended_at: str | None = None
    imported_from: str | None = None


class _DeletionKey(msgspec.Struct):
    key: str
    by: str | None = None
    """None in the mark that it is done."""


class _StoredSpec(msgspec.Struct):
    version: int
    submitted: Submitted


_decode_key = msgspec.json.Decoder(_JobKey).decode


def pack_submission(submitted: Submitted) -> bytes:
    """The submission in the form that the specs stream stores."""
    return zlib.compress(msgspec.msgpack.encode(_StoredSpec(FORMAT_VERSION, submitted)), 1)


def unpack_submission(body: bytes) -> Submitted:
    return msgspec.msgpack.decode(zlib.decompress(body), type=_StoredSpec).submitted


def _decode_deletion(body: bytes) -> Deletion:
    try:
        return msgspec.json.decode(body, type=Deletion)
    except (msgspec.MsgspecError, UnicodeError, TypeError) as error:
        raise sqlite3.DatabaseError("a deletion's row is damaged") from error


class Index:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._checkpointing = threading.Lock()
        self._connections = contextlib.ExitStack()
        self._commit_due = 0.0
        self._commits = self._rows = 0
        """How many commits and rows there have been since the last checkpoint."""
        self.deleted = Deleted()
        self.rewrite_problem: str | None = None
        self._deleting = asyncio.Lock()
        self._may_need_rewriting = asyncio.Event()
        self._added: list[tuple[str, Sequence[bytes], int]] | None = None
        """What has been added since the rewriting began. None if there is none, or if its copy is out of date."""
        for outdated in folder.glob("index-[12].sqlite*"):
            outdated.unlink()
        try:
            self._open()
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:  # SQLite's message may quote the damaged bytes.
            log.warning("index_failed", why=f"{error}; it is rebuilt from the streams")
            self.reset()

    def reset(self) -> None:
        """Start again with an empty file, for `catch_up` to fill."""
        self._added = None
        self.close()
        for suffix in FILE_SUFFIXES:
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._open()

    def close(self) -> None:
        with self._checkpointing, contextlib.suppress(sqlite3.Error):
            self._connections.close()

    def belongs_to(self, restore: str) -> bool:
        """Whether the index was filled after this restore."""
        query = "SELECT seq FROM positions WHERE stream = ? AND created = ?"
        return bool(self._column(query, subjects.RESTORE_STREAM, restore))

    def reset_for(self, restore: str) -> None:
        self.reset()
        self._db.execute("REPLACE INTO positions VALUES (?, ?, 0)", [subjects.RESTORE_STREAM, restore])
        self._db.commit()

    async def catch_up(self, nats: Client) -> None:
        old_results = OldResults(self.submission_at_or_before)
        await self.catch_up_on_deletions(nats)
        await self._read_stream(nats, subjects.SPECS_STREAM, subjects.SPECS)
        await self._read_stream(nats, subjects.RESULTS_STREAM, subjects.RESULTS, old_results.masked)
        await self.catch_up_on_revisions(nats)

    async def catch_up_on_revisions(self, nats: Client) -> int:
        """Returns the last sequence of their stream."""
        return await self._read_stream(nats, subjects.REVISIONS_STREAM, subjects.REVISIONS)

    async def catch_up_on_deletions(self, nats: Client) -> None:
        """Learn of new deletions, and remove their rows. `keep_rewriting` then rids the file of their bytes."""
        async with self._deleting:
            await self._read_stream(nats, subjects.DELETIONS_STREAM, subjects.DELETIONS, depth="*")
            for number, body in list(self._db.execute("SELECT id, body FROM deletions WHERE has_rows")):
                deletion = _decode_deletion(body)
                for table in () if deletion.logs_only else ("jobs", "imports"):
                    await self._remove_rows(table, deletion.jobs)
                for table in ("submissions", "retries", "trials"):
                    await self._remove_rows(table, deletion.submissions)
                self._db.execute("UPDATE deletions SET has_rows = 0 WHERE id = ?", [number])
                self._db.commit()
                self._added = None
                self._may_need_rewriting.set()

    async def _remove_rows(self, table: str, spans: list[IdRange]) -> None:
        some = f"SELECT id FROM {table} WHERE id BETWEEN ? AND ? LIMIT {ROWS_BETWEEN_PAUSES}"
        for span in spans:
            while count := self._db.execute(f"DELETE FROM {table} WHERE id IN ({some})", span).rowcount:
                self._db.execute("REPLACE INTO residue VALUES (1)")
                self._rows += count
                await self.save(may_put_off=self._rows < ROWS_PER_CHECKPOINT)
                await asyncio.sleep(PAUSE_SECONDS if count == ROWS_BETWEEN_PAUSES else 0)

    async def keep_rewriting(self) -> None:
        """Write the file anew whenever rows have been deleted. It is in use meanwhile."""
        while True:
            self._may_need_rewriting.clear()
            try:
                if self._column("SELECT id FROM residue"):
                    await self._rewrite()
                    self.rewrite_problem = None
                else:
                    await self._may_need_rewriting.wait()
            except (OSError, sqlite3.Error) as error:
                self._added, self.rewrite_problem = None, f"the controller cannot rewrite its index: {error}"
                log.warning("index_not_rewritten", why=str(error))
                await asyncio.sleep(REWRITE_AGAIN_SECONDS)

    async def until_rewritten(self) -> None:
        while self._column("SELECT id FROM residue"):
            await asyncio.sleep(10 * PAUSE_SECONDS)

    async def _rewrite(self) -> None:
        copy = self._path.with_suffix(".new")
        async with self._deleting:
            self._db.commit()
            self._added = []
        await asyncio.to_thread(write_copy, self._path, copy)
        async with self._deleting:
            if (added := self._added) is None:
                return
            positions, self._added = list(self._db.execute("SELECT * FROM positions")), None
            # While it is open, the old file is not freed. That takes long enough to be left to a thread.
            old = os.open(self._path, os.O_PATH)
            self.close()
            try:
                for suffix in FILE_SUFFIXES[1:]:
                    Path(f"{self._path}{suffix}").unlink(missing_ok=True)
                copy.replace(self._path)
            finally:
                self._open(check=False)
            for batch in added:
                self.add(*batch)
            self._db.executemany("REPLACE INTO positions VALUES (?, ?, ?)", positions)
            self._db.execute("DELETE FROM residue")
            self._db.commit()
        await asyncio.to_thread(os.close, old)

    async def _read_stream(
        self, nats: Client, stream: str, subject: str, prepare: Callable[[bytes], bytes] = bytes, depth: str = ">"
    ) -> int:
        info = await jetstream.stream_info(nats, stream)
        known = "SELECT seq FROM positions WHERE stream = ? AND created = ? AND seq BETWEEN 0 AND ?"
        if not (seq := max(self._column(known, stream, info.created, info.state.last_seq), default=0)):
            self._db.execute("REPLACE INTO positions VALUES (?, ?, 0)", [stream, info.created])
            if stream == subjects.RESULTS_STREAM:
                # The results are about to overwrite their revisions.
                self._db.execute("DELETE FROM positions WHERE stream = ?", [subjects.REVISIONS_STREAM])
            self._db.commit()
        if seq == info.state.last_seq:
            return seq
        async with StreamReader(nats, stream, f"{subject}.{depth}", seq + 1) as reader:
            bodies = []
            async for message in reader.backlog():
                if subjects.NUMBER_HEADER in (message.headers or {}):
                    bodies.append(prepare(message.data))
                if len(bodies) == ROWS_PER_BATCH:
                    self.add(stream, bodies, message.seq)
                    await self.save()
                    bodies = []
            # The stream's last messages may have been deleted.
            seq = max(info.state.last_seq, reader.next_seq - 1)
            self.add(stream, bodies, seq)
            await self.save()
        return seq

    def add(self, stream: str, bodies: Sequence[bytes], last_seq: int) -> None:
        """Index a stream's messages. They are seen at once, and after a crash before `save` they are read again."""
        add_row = {
            subjects.RESULTS_STREAM: self._add_job,
            subjects.SPECS_STREAM: self._add_submission,
            subjects.REVISIONS_STREAM: self._revise_job,
            subjects.DELETIONS_STREAM: self._add_deletion,
        }[stream]
        for body in bodies:
            try:
                add_row(body)
            except (msgspec.MsgspecError, zlib.error, OverflowError) as error:
                log.warning("stored_message_skipped", stream=stream, error=str(error))
        self._db.execute("UPDATE positions SET seq = ? WHERE stream = ?", [last_seq, stream])
        self._rows += len(bodies)
        if self._added is not None:
            self._added.append((stream, bodies, last_seq))
        if stream == subjects.DELETIONS_STREAM and bodies:
            self._load_deleted()

    async def save(self, *, may_put_off: bool = False) -> None:
        if may_put_off and time.monotonic() < self._commit_due:
            return
        self._db.commit()
        self._commit_due, self._commits = time.monotonic() + PUT_OFF_SECONDS, self._commits + 1
        if self._commits >= COMMITS_PER_CHECKPOINT or self._rows >= ROWS_PER_CHECKPOINT:
            self._commits = self._rows = 0
            # SQLite's own would hold up the controller while it waits for the disk.
            await asyncio.to_thread(self._checkpoint)

    def _checkpoint(self) -> None:
        with self._checkpointing:
            self._checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _add_job(self, body: bytes) -> None:
        key = _decode_key(body)
        if ranges.contains(self.deleted.jobs, key.id):
            return
        row = key.id, key.name, key.ended_at, body, zlib.crc32(body, key.id)
        self._db.execute("REPLACE INTO jobs VALUES (?, ?, ?, ?, ?)", row)
        for attempt in msgspec.json.decode(body, type=JobRecord).attempts if key.imported_from else ():
            source = [key.id, key.name, key.imported_from, attempt.token]
            self._db.execute("REPLACE INTO imports VALUES (?, ?, ?, ?)", source)

    def _revise_job(self, body: bytes) -> None:
        """The time is compared too, since a cluster that has lost its results may give an id out again."""
        key = _decode_key(body)
        row = body, zlib.crc32(body, key.id), key.id, key.ended_at
        self._db.execute("UPDATE jobs SET body = ?, crc = ? WHERE id = ? AND ended_at IS ?", row)

    def _add_submission(self, body: bytes) -> None:
        found = unpack_submission(body)
        if ranges.contains(self.deleted.submissions, found.id):
            return
        row = found.id, found.spec.name, found.origin.owner, body, zlib.crc32(body, found.id)
        self._db.execute("REPLACE INTO submissions VALUES (?, ?, ?, ?, ?)", row)
        if found.launches:
            self._db.execute(
                "REPLACE INTO trials VALUES (?, ?, ?)", [found.id, found.id + found.count - 1, found.sweep]
            )
        if retries := found.retries:
            self._db.executemany("REPLACE INTO retries VALUES (?, ?)", retries)

    def _add_deletion(self, body: bytes) -> None:
        entry = msgspec.json.decode(body, type=_DeletionKey)
        if entry.by is None:
            self._db.execute("UPDATE deletions SET is_done = 1 WHERE key = ?", [entry.key])
        else:
            key = msgspec.json.decode(body, type=Deletion).key
            self._db.execute("INSERT OR IGNORE INTO deletions VALUES (NULL, ?, ?, 1, 0)", [key, body])

    def _load_deleted(self) -> None:
        rows = self._db.execute("SELECT body, is_done FROM deletions ORDER BY id")
        self.deleted = Deleted([(_decode_deletion(body), is_done) for body, is_done in rows])

    def highest_id(self) -> int:
        last = self._submission("TRUE")
        jobs = [job for job, _ in self._bodies("jobs ORDER BY id DESC LIMIT 1")]
        return max([*jobs, self.deleted.highest_id, last.id + max(last.count, 1) - 1 if last else 0])

    def record(self, job: int) -> JobRecord | None:
        return next((msgspec.json.decode(body, type=JobRecord) for _, body in self.between(job, job)), None)

    def between(self, first: int, last: int) -> Iterator[tuple[int, bytes]]:
        return self._bodies("jobs WHERE id BETWEEN ? AND ? ORDER BY id", first, last)

    async def pages(self, spans: Sequence[IdRange], table: str = "jobs") -> AsyncIterator[list[tuple[int, bytes]]]:
        """The rows in these ranges of ids, in batches between which the controller does its other work."""
        source = f"{table} WHERE id BETWEEN ? AND ? ORDER BY id LIMIT {ROWS_BETWEEN_PAUSES}"
        for first, last in spans:
            while rows := list(self._bodies(source, first, last)):
                first = rows[-1][0] + 1
                yield rows
                await asyncio.sleep(PAUSE_SECONDS if len(rows) == ROWS_BETWEEN_PAUSES else 0)

    async def newest_first(self) -> AsyncIterator[list[JobRecord]]:
        """Every record, in batches between which the controller does its other work."""
        below = self.highest_id() + 1
        while rows := list(self._bodies("jobs WHERE id < ? ORDER BY id DESC LIMIT ?", below, ROWS_BETWEEN_PAUSES)):
            below, records = rows[-1][0], []
            for _, body in rows:
                with contextlib.suppress(msgspec.MsgspecError):
                    records.append(msgspec.json.decode(body, type=JobRecord))
            if records:
                yield records
            await asyncio.sleep(0)

    def named(self, name: str) -> Iterator[bytes]:
        """The records of every submission of that name, oldest first."""
        return (body for _, body in self._bodies("jobs WHERE name = ? ORDER BY id", name))

    def has_import(self, token: str) -> bool:
        return bool(self._column("SELECT id FROM imports WHERE token = ?", token))

    def import_sources(self, name: str) -> dict[str, int]:
        """The latest job of each file that was imported under the name."""
        return dict(self._db.execute("SELECT source, id FROM imports WHERE name = ? ORDER BY id", [name]))

    def submission_ids(self, name: str, *, with_retries: bool) -> list[int]:
        return self._column(f"SELECT id FROM submissions WHERE name = ? AND (? OR {_IS_NO_RETRY})", name, with_retries)

    def retries_of(self, first: int, last: int) -> list[tuple[int, int]]:
        """Each retry of a job in the range, with that job."""
        return list(self._db.execute("SELECT id, retry_of FROM retries WHERE retry_of BETWEEN ? AND ?", [first, last]))

    def trials_of(self, experiment: int) -> list[tuple[int, int]]:
        """The first and the last job of each of the experiment's trials."""
        return list(self._db.execute("SELECT id, last FROM trials WHERE experiment = ?", [experiment]))

    def ids_named(self, name: str, first: int, limit: int) -> list[int]:
        return self._column("SELECT id FROM jobs WHERE name = ? AND id >= ? ORDER BY id LIMIT ?", name, first, limit)

    def first_ended_since(self, since: str) -> int | None:
        query = "SELECT ifnull(min(id), 0) FROM jobs INDEXED BY jobs_by_end WHERE ended_at >= ?"
        return self._column(query, since)[0] or None

    def latest_ids(self, limit: int) -> list[int]:
        return self._column("SELECT id FROM jobs ORDER BY id DESC LIMIT ?", limit)

    def submission_at_or_before(self, job: int) -> Submitted | None:
        return self._submission("id <= ?", job)

    def sweep_before(self, number: int) -> Submitted | None:
        return self._submission(f"id < ? AND {_IS_NO_RETRY}", number)

    def latest_between(self, after: int, before: int) -> Submitted | None:
        """The latest submission between two ids. Of an experiment's trials, only the last counts."""
        later = "trials AS own JOIN trials AS other ON other.experiment = own.experiment AND other.id > own.id"
        is_last = f"NOT EXISTS (SELECT 1 FROM {later} WHERE own.id = submissions.id)"
        return self._submission(f"id > ? AND id < ? AND {is_last}", after, before)

    def latest_submission(self, name: str, owner: str | None) -> Submitted | None:
        return self._submission(f"name = ? AND owner = coalesce(?, owner) AND {_IS_NO_RETRY}", name, owner)

    def submission_of_another(self, owner: str, first: int, last: int) -> Submitted | None:
        return self._submission("id BETWEEN ? AND ? AND owner != ?", first, last, owner)

    def _submission(self, condition: str, *values: object) -> Submitted | None:
        rows = list(self._bodies(f"submissions WHERE {condition} ORDER BY id DESC LIMIT 1", *values))
        return unpack_submission(rows[0][1]) if rows else None

    def _bodies(self, source: str, *values: object) -> Iterator[tuple[int, bytes]]:
        for number, body, crc in self._db.execute(f"SELECT id, body, crc FROM {source}", values):
            if not (isinstance(number, int) and isinstance(body, bytes) and zlib.crc32(body, number) == crc):
                raise sqlite3.DatabaseError(f"the row of {number} is damaged")
            yield number, body

    def _column(self, query: str, *values: object) -> list[int]:
        numbers = [number for (number,) in self._db.execute(query, values)]
        if not all(isinstance(number, int) for number in numbers):
            raise sqlite3.DatabaseError("a number is damaged")
        return numbers

    def _make_private(self) -> None:
        """Close the files to others, since they hold every command and `env`. SQLite gives new ones the same mode."""
        try:
            # Closing a file drops this process's locks on it, so one that is there is not opened.
            with contextlib.suppress(FileExistsError):
                self._path.touch(mode=0o600, exist_ok=False)
            for suffix in FILE_SUFFIXES:
                with contextlib.suppress(FileNotFoundError):
                    Path(f"{self._path}{suffix}").chmod(0o600)
        except PermissionError as error:
            fix = "run the controller as its owner, or name another --state-dir"
            raise InputError(f"cannot keep {error.filename} private: {error.strerror}; {fix}") from error

    def _open(self, *, check: bool = True) -> None:
        self._make_private()
        self._db = self._connections.enter_context(contextlib.closing(sqlite3.connect(self._path)))
        # Opened now, since the file may be deleted under us.
        self._checkpointer = sqlite3.connect(self._path, check_same_thread=False)
        self._connections.callback(self._checkpointer.close)
        self._connections.callback(self._db.commit)
        self._db.executescript(_TABLES)
        self._checkpoint()
        self._load_deleted()
        is_small = check and self._path.stat().st_size <= MAX_BYTES_CHECKED_AT_START
        if is_small and self._db.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
            raise sqlite3.DatabaseError("the index fails its integrity check")
