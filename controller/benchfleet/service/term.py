"""One spell as the active controller. Any doubt ends it with an exception, and the next one starts from the journal."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from random import Random

import msgspec
import structlog
from nats.aio.msg import Msg

from benchfleet.bus import jetstream
from benchfleet.diagnosis import RuleBook
from benchfleet.scheduler import facts
from benchfleet.scheduler.context import Effects
from benchfleet.scheduler.core import Core
from benchfleet.scheduler.snapshot import replay_is_slow, snapshot
from benchfleet.service import validation
from benchfleet.service.file_store import ensure_file_streams
from benchfleet.service.history import History
from benchfleet.service.importing import Imports
from benchfleet.service.index import Index
from benchfleet.service.lease import Lease
from benchfleet.service.log_intake import LogIntake, LogWatches
from benchfleet.service.overview import Overviews
from benchfleet.service.recovery import Recovered
from benchfleet.service.requests import Requests, check_spec
from benchfleet.service.retention import Retention
from benchfleet.service.settings import Settings
from benchfleet.service.slow_requests import SlowRequests
from benchfleet.tasks import Pace, run_until_one_ends
from benchfleet_proto import api, subjects
from benchfleet_proto.connection import Connection
from benchfleet_proto.errors import InputError
from benchfleet_proto.messages import Assign, Exit, GlobResult, Heartbeat, Order, Orders, Probe, Report, Welcome
from benchfleet_proto.record import JobRecord
from benchfleet_proto.units import KIB

MAX_ORDERS_BYTES = 900 * KIB
MAX_DROPS_LOGGED = 100
MAX_SLEEP_SECONDS = 60.0
BUSY_ATTEMPTS = 200
BUSY_BATCH_SECONDS = 0.01
"""With that many attempts running, decisions are gathered for this long, and share one write."""

_decode_beat = msgspec.msgpack.Decoder(Heartbeat).decode
_decode_report = msgspec.msgpack.Decoder(Report).decode
_decode_request = msgspec.json.Decoder(api.AnyRequest).decode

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
    ) -> None:
        """What agents send comes in on `inflow`, so that no flood of it holds up the journal, the lease or clients."""
        self._inflow = inflow
        self._connection, self._book, self._index, self._lease = connection, book, index, lease
        self._recovered, self._journal = recovered, recovered.journal
        self._watches = LogWatches(book)
        self._core = Core(recovered.state, self._watches.judge, self._journal.cluster, settings.node_timeout, Random())
        self._history = History(recovered.state, index)
        imports = Imports(self._core, index)
        self._overviews, self._on_stored = Overviews(recovered.state, index), on_stored
        self._requests = Requests(
            self._core, self._history, imports, self._overviews, book, self._journal, lambda: self._dropped
        )
        self._slow = SlowRequests(connection.nats, self._core, index, self._requests, self._touch, self._reply)
        self._intake = LogIntake(inflow.nats, self._core, self._watches, self._touch, self._drop)
        self._replies: list[tuple[str, bytes]] = []
        self._dropped = 0
        self._echo_id = f"{self._journal.cluster}:{self._journal.epoch}:".encode()
        self._epoch_raised = False
        self._wake = asyncio.Event()
        self._failed = asyncio.Event()
        self._failure = Exception()

    async def run(self) -> None:
        nats = self._connection.nats
        logs = await jetstream.stream_info(nats, subjects.LOGS_STREAM)
        await ensure_file_streams(nats, logs.config["num_replicas"])
        retention = Retention(nats, logs.config["max_bytes"], self._core.state.attempts, self._watches)
        for connection in (self._connection, self._inflow):
            connection.on_reconnect = lambda: self._fail(ConnectionError("the broker was away"))
        self._touch()
        self._core.skip_ids_through(self._index.highest_id())
        self._core.liveness.listen_afresh()
        await self._inflow.nats.subscribe(f"{subjects.BEATS}.*", cb=self._guarded(self._hear_beat))
        await self._inflow.nats.subscribe(f"{subjects.REPORTS}.*", cb=self._guarded(self._hear_report))
        # Before any probe goes out on the other connection.
        await self._inflow.nats.flush(int(jetstream.CALL_SECONDS))
        await nats.subscribe(f"{subjects.FETCHES}.*", cb=self._slow.files.serve)
        await nats.subscribe(subjects.REQUESTS, cb=self._guarded(self._hear_request))
        log.info("active", cluster=self._journal.cluster, epoch=self._journal.epoch, jobs=len(self._core.state.jobs))
        try:
            await run_until_one_ends(
                self._commit_for_ever(retention),
                self._echo_for_ever(),
                self._intake.run(logs.state.last_seq + 1),
                self._recovered.results.run(self._announce_results),
                self._recovered.specs.run(lambda stored: None),
                retention.run(lambda: self._intake.bytes_read),
                self._slow.run(),
                self._until_failure(),
            )
        finally:
            self._fail(ConnectionError("the term is over"))

    async def _until_failure(self) -> None:
        await self._failed.wait()
        raise self._failure

    def _touch(self) -> None:
        """Before each event for the core."""
        self._core.advance(time.monotonic(), time.time())
        self._wake.set()

    def _fail(self, error: Exception) -> None:
        if not self._failed.is_set():
            self._failure = error
            self._failed.set()

    def _drop(self, subject: str, why: str) -> None:
        self._dropped += 1
        if self._dropped <= MAX_DROPS_LOGGED:
            log.warning("message_dropped", subject=subject, why=why[:300], dropped=self._dropped)

    def _guarded(self, handler: Callable[[Msg], None]) -> Callable[[Msg], Awaitable[None]]:
        pace = Pace()

        async def handle(message: Msg) -> None:
            if self._failed.is_set():
                return
            try:
                self._touch()
                handler(message)
            except (msgspec.MsgspecError, InputError, UnicodeError, RecursionError) as error:
                self._drop(message.subject, str(error))
            except Exception as error:
                # The state may be half changed. The journal's is whole.
                self._fail(error)
            await pace.keep()

        return handle

    def _hear_beat(self, message: Msg) -> None:
        if message.subject == subjects.ECHO:
            if message.data.startswith(self._echo_id):
                self._core.liveness.hear_echo(float(message.data.removeprefix(self._echo_id)))
            return
        beat = _decode_beat(message.data)
        validation.check_beat(beat)
        # The broker lost an epoch that this agent saw, or we are deposed. The fence tells which.
        if beat.cluster == self._journal.cluster and beat.epoch > self._journal.epoch:
            self._journal.epoch, self._epoch_raised = beat.epoch + 1, True
        self._core.hear_beat(subjects.check_node_name(subjects.sender(message.subject)), beat)

    def _hear_report(self, message: Msg) -> None:
        node, report = subjects.sender(message.subject), _decode_report(message.data)
        known = self._core.state.fleet.nodes.get(node)
        if known and known.session not in (None, report.session):
            return  # Not the agent that has the name. Should it win, it says all this again.
        self._core.hear_report(node, report.session, report.sequence)
        for item in report.items:
            if isinstance(item, GlobResult):
                self._slow.globs.hear(item)
                continue
            if not isinstance(item, Exit):
                self._adopt(node, item.assignment)
                continue
            if running := self._core.running(node, item.token):
                validation.check_exit(item, running[0])
            self._intake.hear_exit(node, item)

    def _adopt(self, node: str, offer: Assign) -> None:
        check_spec(offer.spec, self._book, offer.params)
        result = self._history.result(offer.job)
        has_result = result is not None and any(attempt.token == offer.token for attempt in result.attempts)
        self._core.adopt(node, offer, id_is_free=result is None, has_result=has_result)
        self._intake.reread(node, offer.token)

    def _hear_request(self, message: Msg) -> None:
        if not message.reply.startswith(f"{subjects.OPERATOR_INBOX}."):
            raise InputError("the reply subject is not under the operators' inbox")
        # A controller that was frozen would answer from an old state. The client asks again.
        if not self._lease.is_fresh:
            return
        reply: api.Reply[object]
        try:
            request = _decode_request(message.data)
            if isinstance(request, api.ReserveFiles | api.Glob) or (isinstance(request, api.Submit) and request.resume):
                self._slow.take(message.data, request, message.reply)
                return
            reply = api.Reply(value=self._requests.answer(request))
        except InputError as error:
            reply = api.Reply(error=str(error))
        except msgspec.MsgspecError as error:
            self._drop(message.subject, str(error))
            reply = api.Reply(error=f"the controller cannot read this request ({error}); is it an older release?")
        self._reply(message.reply, reply)

    def _reply(self, inbox: str, reply: api.Reply[object]) -> None:
        self._replies.append((inbox, msgspec.json.encode(reply)))
        self._wake.set()

    def _announce_results(self, records: list[JobRecord]) -> None:
        self._touch()
        self._overviews.note_results(records)
        for record in records:
            self._core.context.announce(
                "job.finished", job=record.id, submission=record.submission, name=record.name, state=record.state
            )

    async def _echo_for_ever(self) -> None:
        while not (self._connection.closed.is_set() or self._inflow.closed.is_set()):
            # A beat queues behind its agent's log chunks, so silence counts only while the log stream answers.
            if any(node.overdue and not node.lost for node in self._core.state.fleet.nodes.values()):
                await jetstream.stream_info(self._connection.nats, subjects.LOGS_STREAM)
            await self._inflow.send(subjects.ECHO, self._echo_id + repr(time.monotonic()).encode())
            await asyncio.sleep(self._core.liveness.echo_seconds)
        raise ConnectionError("the broker closed the connection")

    async def _commit_for_ever(self, retention: Retention) -> None:
        state, loop = self._core.state, asyncio.get_running_loop()
        while True:
            timer = loop.call_later(min(state.next_timer - time.monotonic(), MAX_SLEEP_SECONDS), self._wake.set)
            await self._wake.wait()
            timer.cancel()
            if len(state.attempts) >= BUSY_ATTEMPTS:
                await asyncio.sleep(BUSY_BATCH_SECONDS)
            if self._failed.is_set():
                raise self._failure
            self._touch()
            self._wake.clear()
            effects, replies, self._replies = self._core.flush(), self._replies, []
            decided = self._recovered.results.decided, self._recovered.specs.decided
            await self._store(effects)
            self._on_stored(effects)
            self._recovered.results.allow(decided[0])
            self._recovered.specs.allow(decided[1])
            for fact in effects.facts:
                if isinstance(fact, facts.AttemptEnded):
                    retention.note_end(fact.record, self._watches.forget(fact.record.token))
            await self._send(effects, replies)

    async def _store(self, effects: Effects) -> None:
        # Even with no new fact, an order that can end or start something waits for proof that we still lead.
        commanding = any(
            not isinstance(order, Welcome | Probe) for orders in effects.orders.values() for order in orders
        )
        state = self._core.state
        if not (effects.facts or commanding or self._epoch_raised or replay_is_slow(state)):
            return
        self._epoch_raised = False
        if self._journal.wants_snapshot or replay_is_slow(state):
            state.ended_since_snapshot = 0
            await self._journal.write_snapshot(snapshot(state))
        else:
            await self._journal.append(effects.facts)

    async def _send(self, effects: Effects, replies: list[tuple[str, bytes]]) -> None:
        send = self._connection.send
        for (node, session), orders in effects.orders.items():
            for body in self._encode_orders(session, orders):
                await send(subjects.orders(node), body)
        for subject, body in replies:
            await send(subject, body)
        for event in effects.events:
            await send(subjects.event(event.event, event.job), msgspec.json.encode(event))
            if event.job is None and event.submission is None:
                log.info(event.event, node=event.node, gpus=event.gpus, reason=event.reason and event.reason.text)

    def _encode_orders(self, session: str | None, orders: list[Order]) -> Iterator[bytes]:
        message = Orders(
            cluster=self._journal.cluster, epoch=self._journal.stored_epoch, session=session, orders=orders
        )
        body = msgspec.msgpack.encode(message)
        if len(body) <= MAX_ORDERS_BYTES or len(orders) == 1:
            yield body
        else:
            yield from self._encode_orders(session, orders[: len(orders) // 2])
            yield from self._encode_orders(session, orders[len(orders) // 2 :])
