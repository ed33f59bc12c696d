"""One spell as the active controller. Any doubt ends it with an exception, and the next one starts from the journal."""

from collections.abc import Awaitable, Callable
from random import Random
from typing import TYPE_CHECKING

import structlog

from benchfleet.bus import jetstream
from benchfleet.diagnosis import RuleBook
from benchfleet.plumbing.tasks import run_until_one_ends
from benchfleet.server.api.access import Access
from benchfleet.server.api.importing import Imports
from benchfleet.server.api.intake import RequestIntake
from benchfleet.server.api.overview import Overviews
from benchfleet.server.api.reparsing import Reparser
from benchfleet.server.api.requests import Requests
from benchfleet.server.api.slow_requests import SlowRequests
from benchfleet.server.committer import Committer
from benchfleet.server.deletion.traces import Stores
from benchfleet.server.gate import Gate
from benchfleet.server.gathering import Gathering
from benchfleet.server.logs.intake import LogIntake, LogWatches
from benchfleet.server.logs.kept_lines import words_to_keep
from benchfleet.server.node_intake import NodeIntake
from benchfleet.server.restores import restore_with_first_id
from benchfleet.server.retention.purging import Retention
from benchfleet.server.scheduler import facts
from benchfleet.server.scheduler.context import Effects
from benchfleet.server.scheduler.core import Core
from benchfleet.server.settings import Settings
from benchfleet.server.store.file_store import FileStore, ensure_file_streams
from benchfleet.server.store.history import History
from benchfleet.server.store.index import Index
from benchfleet.server.store.lease import Lease
from benchfleet.server.store.recovery import Recovered
from benchfleet.server.store.revisions import Revisions
from benchfleet_proto import subjects
from benchfleet_proto.connection import Connection
from benchfleet_proto.record import JobRecord

if TYPE_CHECKING:
    from benchfleet.server.monitoring.webhook import Webhook

log = structlog.get_logger()


class Term:
    def __init__(
        self,
        connection: Connection,
        inflow: Connection,
        settings: Settings,
        book: RuleBook,
        index: Index,
        lease: Lease,
        recovered: Recovered,
        on_stored: Callable[[Effects], None],
        connect: Callable[[], Awaitable[Connection]],
        webhook: "Webhook | None",
    ) -> None:
        """What agents send comes in on `inflow`, so that no flood of it holds up the journal, the lease or clients."""
        self._connection, self._inflow, self._index = connection, inflow, index
        self._recovered, self._on_stored, self._webhook = recovered, on_stored, webhook
        state, journal = recovered.state, recovered.journal
        self._watches = LogWatches(book)
        core = Core(
            state,
            self._watches.judge,
            journal.cluster,
            settings.node_timeout,
            Random(),
            words_to_keep,
            settings.max_gpus_per_owner,
            webhook.EVENTS if webhook else (),
        )
        self._gate = gate = Gate(core)
        history = History(state, index)
        self._overviews = Overviews(state, index, history)
        quick = Requests(core, history, Imports(core, index), self._overviews, book, journal, lambda: gate.dropped)
        revisions = Revisions(connection.nats, index, gate.fail, self._overviews.note_results)
        reparser = Reparser(inflow.nats, state, history, revisions, book)
        stores = Stores(recovered, index, revisions, FileStore(connection.nats, state))
        slow = SlowRequests(connection.nats, gate, stores, history, quick, reparser, connect)
        self._requests = RequestIntake(gate, lease, Access(state, history), quick, slow)
        self._logs = LogIntake(inflow.nats, gate, self._watches)
        self._nodes = NodeIntake(gate, journal, history, book, self._logs, slow.questions)
        self._gathering = Gathering(state.attempts, lambda: self._logs.is_caught_up)
        self._committer = Committer(connection, gate, recovered, self._gathering)
        self._retention = Retention(connection.nats, settings, state, index, self._watches)

    async def run(self) -> None:
        gate, nats, journal = self._gate, self._connection.nats, self._recovered.journal
        logs = await jetstream.stream_info(nats, subjects.LOGS_STREAM)
        await ensure_file_streams(nats, logs.config["num_replicas"])
        await self._retention.size_streams()
        for connection in (self._connection, self._inflow):
            connection.on_reconnect = lambda: gate.fail(ConnectionError("the broker was away"))
        restore = await restore_with_first_id(nats, gate.core.state.next_id)
        gate.touch()
        if self._webhook:
            self._webhook.take_over(gate.core.state.notices)
        else:
            gate.core.close_notices(gate.core.state.notices)
        gate.core.skip_old_finishes()
        if restore and restore.first_id:
            gate.core.go_on_from_backup(restore.first_id, restore.saved_at)
        gate.core.skip_ids_through(self._index.highest_id())
        gate.core.liveness.listen_afresh()
        await self._nodes.listen(self._inflow)
        await self._requests.listen(nats)
        self._inflow.nats.gather_seconds = self._gathering.after_batch
        log.info("active", cluster=journal.cluster, epoch=journal.epoch, jobs=len(gate.core.state.jobs))
        try:
            await run_until_one_ends(
                self._committer.run(self._note_stored),
                self._logs.run(logs.state.last_seq + 1),
                self._nodes.run(self._connection, self._inflow),
                self._requests.run(),
                self._recovered.results.run(self._announce_results),
                self._recovered.specs.run(lambda stored: None),
                self._retention.run(lambda: self._logs.bytes_read),
                gate.until_failure(),
                *([self._close_notices(self._webhook)] if self._webhook else []),
            )
        finally:
            gate.fail(ConnectionError("the term is over"))

    async def _close_notices(self, webhook: "Webhook") -> None:
        while True:
            self._gate.touch()
            self._gate.core.close_notices(webhook.done)
            await webhook.until_more_are_done()

    def _note_stored(self, effects: Effects) -> None:
        self._on_stored(effects)
        for fact in effects.facts:
            if isinstance(fact, facts.AttemptEnded):
                self._watches.forget(fact.record.token)
            elif isinstance(fact, facts.SetupEnded):
                self._watches.forget(fact.token)
            elif self._webhook and isinstance(fact, facts.NoticeDue):
                self._webhook.note([fact.event])
            elif self._webhook and isinstance(fact, facts.NoticeDone):
                self._webhook.forget(fact.event)

    def _announce_results(self, records: list[JobRecord]) -> None:
        self._gate.touch()
        self._overviews.note_results(records)
        announce = self._gate.core.context.announce
        for record in records:
            announce("job.finished", job=record.id, submission=record.submission, name=record.name, state=record.state)
