"""Erasing one deletion's messages from the streams.

A record is the only list of its job's logs, and a job file of its shipped files. So each goes after what it lists, and
work that is cut short at any point is finished by starting it again.
"""

import asyncio
import contextlib
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

import msgspec
from nats.aio.client import Client

from benchfleet.bus.erasing import AsOnlyWriter, Eraser
from benchfleet.bus.reader import Stored, StreamReader
from benchfleet.server.deletion.nodes import ITEMS_PER_ORDER, NodeErasures
from benchfleet.server.scheduler.facts import Submitted
from benchfleet.server.store.file_store import FileStore
from benchfleet.server.store.index import Index, unpack_submission
from benchfleet.server.store.recovery import Recovered
from benchfleet.server.store.revisions import Revisions
from benchfleet.text import ranges
from benchfleet_proto import subjects
from benchfleet_proto.deletions import Deletion
from benchfleet_proto.messages import MALFORMED
from benchfleet_proto.record import JobRecord
from benchfleet_proto.spec import ShippedFile
from benchfleet_proto.workspaces import has_workspace

MESSAGES_BETWEEN_PAUSES = 50


class _Id(msgspec.Struct):
    id: int


_decode_id = msgspec.json.Decoder(_Id).decode
_decode_record = msgspec.json.Decoder(JobRecord).decode


@dataclass
class Stores:
    """What holds jobs during a term."""

    recovered: Recovered
    index: Index
    revisions: Revisions
    files: FileStore


class Traces:
    def __init__(
        self, nats: Client, stores: Stores, nodes: NodeErasures, deletion: Deletion, was_cut_short: bool
    ) -> None:
        self._nats, self._stores, self._nodes, self._deletion = nats, stores, nodes, deletion
        self._state, self._index = stores.recovered.state, stores.index
        self._was_cut_short = was_cut_short
        self._erasers: list[Eraser] = []
        self._for_nodes: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        self._setups: dict[str, str] = {}
        """The node of each set-up that the jobs used, by its token."""

    @property
    def messages_left(self) -> int:
        return sum(eraser.left for eraser in self._erasers)

    async def erase(self, only_name: str | None) -> None:
        """`only_name`, if all the jobs are known to have it, saves reading other names' results."""
        recovered = self._stores.recovered
        with self._eraser(subjects.RESULTS_STREAM, recovered.results.paused) as results:
            subject = subjects.result(only_name, "*") if only_name else f"{subjects.RESULTS}.>"
            await self._erase_output(self._of_deleted_jobs(subjects.RESULTS_STREAM, subject), results)
            if self._deletion.logs_only:
                return
            # The new snapshot counts these results as published, so no controller misses them in their stream.
            await recovered.journal.shed_past()
            await results.erase()
        with self._eraser(subjects.REVISIONS_STREAM, lambda: self._stores.revisions.turn) as revisions:
            async for message in self._of_deleted_jobs(subjects.REVISIONS_STREAM, f"{subjects.REVISIONS}.>"):
                revisions.add(message)
            await revisions.erase()
        if self._deletion.submissions:
            await self._erase_submissions()

    async def _erase_output(self, records: AsyncIterator[Stored], results: Eraser) -> None:
        with self._eraser(subjects.LOGS_STREAM) as logs, self._eraser(subjects.ARTIFACTS_STREAM) as artifacts:
            async for message in records:
                if not self._deletion.logs_only:
                    results.add(message)
                with contextlib.suppress(*MALFORMED):
                    await self._collect(_decode_record(message.data), logs, artifacts)
            await self._spare_shared_setups()
            # A job that runs now has no record yet of which workspace it uses. Its node knows.
            running = (attempt for attempt in self._state.attempts.values() if has_workspace(attempt.job.spec))
            busy = {share.node for attempt in running for share in attempt.record.nodes}
            for token, node in self._setups.items():
                await self._tell(node, "setups", token)
                if node not in busy:
                    await logs.add_subject(subjects.log(node, token))
            for (node, field), items in self._for_nodes.items():
                await self._nodes.store(node, field, items)
            await logs.erase()
            await artifacts.erase()

    async def _collect(self, record: JobRecord, logs: Eraser, artifacts: Eraser) -> None:
        for attempt in record.attempts:
            if record.imported_from and not self._deletion.logs_only and self._index.has_import(attempt.token):
                continue  # The same log has been imported again.
            self._setups |= {setup.token: setup.node for setup in attempt.setups}
            for kept in attempt.kept:
                await self._tell(kept.node, "kept", attempt.token)
            for rank, share in enumerate(attempt.nodes):
                if is_lost := rank in attempt.lost_ranks:
                    await self._tell(share.node, "lost", attempt.token)
                if not attempt.failed_in_setup:
                    await logs.add_subject(subjects.log(share.node, attempt.token))
                # An upload that was given up is in no record, apart from a warning.
                if attempt.artifacts or is_lost or record.warnings or attempt.diagnosis:
                    await artifacts.add_subject(subjects.artifacts(share.node, attempt.token))

    async def _tell(self, node: str, field: str, token: str) -> None:
        self._for_nodes[node, field].append(token)
        if len(self._for_nodes[node, field]) == ITEMS_PER_ORDER:
            await self._nodes.store(node, field, self._for_nodes.pop((node, field)))

    async def _spare_shared_setups(self) -> None:
        if not self._setups:
            return
        others = ranges.minus([(1, 2**53)], self._index.deleted.logs)
        unfinished = (attempt for job in self._state.retried.values() for attempt in job.earlier)
        for attempt in (*unfinished, *(one for record in self._state.results.items for one in record.attempts)):
            for setup in attempt.setups:
                self._setups.pop(setup.token, None)
        async for rows in self._index.pages(others):
            for body in (body for _, body in rows if b'"setups":[{' in body):
                for setup in (setup for attempt in _decode_record(body).attempts for setup in attempt.setups):
                    self._setups.pop(setup.token, None)
            if not self._setups:
                return

    async def _erase_submissions(self) -> None:
        names: set[str] = set()
        files: dict[str, str] = {}
        manifests: set[ShippedFile] = set()
        with self._eraser(subjects.SPECS_STREAM, self._stores.recovered.specs.paused) as specs:
            async for message, submitted in self._submissions(deleted=True):
                specs.add(message)
                names.add(submitted.spec.name)
                own = {commit.manifest for commit in submitted.spec.commits.values()}
                for digest in await self._stores.files.digests_of([submitted.spec]):
                    files[digest] = max(files.get(digest, ""), submitted.at)
                manifests |= own
            if files:
                await self._erase_files(files, {manifest.sha256 for manifest in manifests})
            with self._eraser(subjects.ACCEPTED_STREAM) as accepted:
                for name in names:
                    if not self._index.submission_ids(name, with_retries=True):
                        await accepted.add_subject(subjects.accepted(name))
                await accepted.erase()
            await specs.erase()

    async def _erase_files(self, last_used: dict[str, str], manifests: set[str]) -> None:
        """Erase the files that no other submission ships, and that nobody is about to submit."""
        store, unused, seen = self._stores.files, set(last_used), set[object]()
        async for _, other in self._submissions(deleted=False):
            if (files := (*other.spec.shipped, *other.spec.commits.values())) and hash(files) not in seen:
                seen.add(hash(files))
                unused -= await store.digests_of([other.spec])
        async with store.turn:
            unused = {digest for digest in unused if not store.was_reserved_after(digest, last_used[digest])}
            unused -= await store.needed()
            for node in list(self._state.fleet.nodes):
                await self._nodes.store(node, "files", sorted(unused))
            # A manifest is the only list of its packs.
            for digests in (unused - manifests, unused & manifests):
                with self._eraser(subjects.FILES_STREAM) as eraser:
                    for digest in digests:
                        await eraser.add_subject(f"{subjects.FILES}.{digest}.*")
                    await eraser.erase()

    async def _submissions(self, *, deleted: bool) -> AsyncIterator[tuple[Stored, Submitted]]:
        """The submissions that this deletion removes, or else those that none does."""
        spans = self._deletion.submissions if deleted else self._index.deleted.submissions
        async for message in self._messages(subjects.SPECS_STREAM, f"{subjects.SPECS}.>"):
            try:
                if ranges.contains(spans, int(message.subject.rpartition(".")[2])) != deleted:
                    continue
                submitted = unpack_submission(message.data)
            except (*MALFORMED, ValueError, zlib.error):
                continue
            yield message, submitted

    async def _of_deleted_jobs(self, stream: str, subject: str) -> AsyncIterator[Stored]:
        async for message in self._messages(stream, subject):
            try:
                job = _decode_id(message.data).id
            except MALFORMED:
                continue
            if ranges.contains(self._deletion.jobs, job):
                yield message

    async def _messages(self, stream: str, subject: str) -> AsyncIterator[Stored]:
        async with StreamReader(self._nats, stream, subject) as reader:
            async for message in reader.backlog():
                yield message
                if not message.seq % MESSAGES_BETWEEN_PAUSES:
                    await asyncio.sleep(0)

    @contextlib.contextmanager
    def _eraser(self, stream: str, as_only_writer: AsOnlyWriter = contextlib.nullcontext) -> Iterator[Eraser]:
        with Eraser(self._nats, stream, as_only_writer, was_cut_short=self._was_cut_short) as eraser:
            self._erasers.append(eraser)
            yield eraser
