"""The agent proper: it hears orders, and tells the controller what this node has and holds."""

import asyncio
import hashlib
import itertools
import os
import time
from typing import Annotated

import msgspec
import structlog
from nats.aio.msg import Msg

from benchfleet_agent import stored
from benchfleet_agent.attempts import Attempts
from benchfleet_agent.config import Config
from benchfleet_agent.erasing import erase
from benchfleet_agent.errand_runner import expand_glob
from benchfleet_agent.gpus import Monitor
from benchfleet_agent.health import Health
from benchfleet_agent.late_orders import LateOrders
from benchfleet_agent.link import Link, own_address
from benchfleet_agent.outbox import Outbox
from benchfleet_agent.planning import inherited_environment
from benchfleet_agent.state import StateFolder
from benchfleet_agent.stay import Left, Stay
from benchfleet_agent.submitters_folder import as_from_afar
from benchfleet_proto import FORMAT_VERSION, __version__, notify, subjects
from benchfleet_proto.connection import Connection
from benchfleet_proto.errors import InputError, UnreachableError
from benchfleet_proto.messages import (
    MALFORMED,
    Assign,
    Condition,
    Count,
    Erase,
    ExpandGlob,
    Heartbeat,
    Inventory,
    Order,
    Probe,
    Question,
    Refuse,
    Report,
    Welcome,
    WriteScript,
)
from benchfleet_proto.protocol import PROTOCOL
from benchfleet_proto.units import MIB

UNWELCOMED_BEAT_SECONDS = 1.0
SHORTEST_BEAT_SECONDS = 0.05
LONGEST_BEAT_SECONDS = 3600.0
MAX_ORDERS_BYTES = MIB
MAX_QUEUED_ORDERS_BYTES = 32 * MIB
COMPLAINT_SECONDS = 1.0
MAX_QUESTIONS = 4
NO_CONTROLLER = "no controller answered"

log = structlog.get_logger()


class RefusedError(InputError):
    """Another agent has this name, or the node was removed."""


class _Envelope(msgspec.Struct, kw_only=True):
    """`Orders`, read one order at a time, so that one that this version does not know costs only itself."""

    version: Annotated[int, msgspec.Meta(le=FORMAT_VERSION)] = FORMAT_VERSION
    cluster: Annotated[str, msgspec.Meta(max_length=128)]
    epoch: Count
    session: str | None
    orders: list[msgspec.Raw]


_ENVELOPES = msgspec.msgpack.Decoder(_Envelope)
_ORDERS: msgspec.msgpack.Decoder[Order] = msgspec.msgpack.Decoder(Order)


class Daemon:
    def __init__(
        self,
        config: Config,
        state: StateFolder,
        monitor: Monitor,
        stay: Stay,
        marks: set[int],
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._config = config
        self._state = state
        self._monitor = monitor
        self._stay = stay
        self._tasks = tasks
        self._session = os.urandom(8).hex()
        self._sequence = itertools.count(1)
        self._outbox = Outbox()
        environment = inherited_environment() | {"BENCHFLEET_NODE": config.node}
        self._health = Health(config.health, config.recover, environment, state.sick_file, self._outbox.beat)
        self._link = Link(config, self._subscribe, self._note_reconnect)
        self._attempts = Attempts(
            config,
            state,
            monitor=monitor,
            health=self._health,
            outbox=self._outbox,
            link=self._link,
            stay=stay,
            marks=marks,
            tasks=tasks,
        )
        self._late_orders = LateOrders()
        self._questions: set[str] = set()
        self._address = config.address or ""
        self._inventory, self._digest = Inventory(), ""
        self._welcome: Welcome | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._fatal: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._dropped = 0
        self._complained_at = 0.0

    async def run(self) -> None:
        """Adopt earlier attempts, then serve the controller until the node leaves or is refused."""
        await self._stay.ask_slurm()
        self._take_inventory()
        # Before their telemetry resumes, or an attempt's own container would be recorded as a foreign process.
        for token in stored.stored_tokens(self._state):
            if record := stored.read_record(self._state, token):
                self._monitor.resume(record.assignment.gpus, record.gpu_mark)
        await self._attempts.adopt()
        for work in (
            self._link.run(),
            self._send(),
            self._health.mend(),
            self._monitor.watch(self._take_inventory),
            self._attempts.observer.recorder.watch(),
            self._attempts.kept.watch(),
            self._attempts.engines.watch(self._take_inventory),
            self._stay.follow_allocation(),
            self._leave_in_the_end(),
            notify.watchdog(),
        ):
            self._tasks.create_task(work)
        log.info(
            "started", node=self._config.node, gpus=len(self._monitor.topology.gpus), adopted=len(self._attempts.held)
        )
        notify.ready()
        await self._fatal

    async def _leave_in_the_end(self) -> None:
        why = await self._stay.run(self._attempts.held, self._outbox.beat, self._attempts.cut_off)
        if not self._stay.has_joined:
            raise UnreachableError(
                f"the node left ({why}) without having joined: {self._link.trouble or NO_CONTROLLER}"
            )
        raise Left(why)

    async def _subscribe(self, connection: Connection) -> None:
        if not self._config.address:
            self._address = await asyncio.to_thread(own_address, self._config.server)
            self._take_inventory(announce=False)
        orders = subjects.orders(self._config.node)
        await connection.nats.subscribe(orders, cb=self._receive, pending_bytes_limit=MAX_QUEUED_ORDERS_BYTES)
        await self._attempts.shipper.attach(connection)

    def _note_reconnect(self) -> None:
        self._attempts.shipper.note_reconnect()
        self._introduce()

    def _introduce(self) -> None:
        self._welcome = None
        self._outbox.beat()

    def _take_inventory(self, *, announce: bool = True) -> None:
        self._inventory = Inventory(
            topology=self._monitor.topology,
            slots=self._config.slots or len(self._monitor.topology.gpus) or 1,
            labels=self._config.labels,
            address=self._address,
            network=self._config.network,
            nvlink_domain=self._monitor.nvlink_domain,
            driver_problem=self._monitor.driver_problem,
            engine=self._attempts.engines.name,
            engine_problem=self._attempts.engines.problem,
            start_drained=self._config.start_drained,
            is_temporary=self._stay.is_temporary,
            allocation=self._config.allocation,
            is_remote=self._config.remote,
            agent_version=__version__,
            protocol=PROTOCOL,
        )
        encoded = msgspec.msgpack.encode(self._inventory, order="deterministic")
        self._digest = hashlib.blake2b(encoded, digest_size=8).hexdigest()
        if announce:
            self._outbox.beat()

    async def _receive(self, message: Msg) -> None:
        try:
            self._read_orders(message.data)
        except Exception as error:
            # nats-py would only log it, and a half-obeyed order is worse than a restart.
            if not self._fatal.done():
                self._fatal.set_exception(error)

    def _read_orders(self, data: bytes) -> None:
        if self._fatal.done():
            return
        if len(data) > MAX_ORDERS_BYTES:
            self._drop(f"it has {len(data)} bytes")
            return
        try:
            envelope = _ENVELOPES.decode(data)
        except MALFORMED as error:
            self._drop(str(error))
            return
        memory = self._state.memory
        deposed = envelope.cluster == memory.cluster and envelope.epoch < memory.epoch
        if deposed or envelope.session not in (self._session, None):
            return
        if (envelope.cluster, envelope.epoch) != (memory.cluster, memory.epoch):
            memory.cluster, memory.epoch = envelope.cluster, envelope.epoch
            self._state.save_memory()
            self._introduce()
        highest_job = memory.highest_job
        for raw in envelope.orders:
            try:
                order = _ORDERS.decode(raw)
            except MALFORMED as error:
                self._drop(str(error))
                continue
            if envelope.session or isinstance(order, Probe):
                self._obey(order)
        # The keeper hears of new attempts only after this returns.
        if memory.highest_job != highest_job:
            self._state.save_memory()

    def _obey(self, order: Order) -> None:
        if isinstance(order, Welcome):
            self._stay.note_welcome()
            self._late_orders.heartbeat_seconds = max(order.heartbeat_seconds, SHORTEST_BEAT_SECONDS)
            if order.inventory_digest == self._digest and order != self._welcome and not self._outbox.beat_due:
                self._welcome = order
                self._schedule_beat()
        elif isinstance(order, Probe):
            self._introduce()
        elif isinstance(order, Refuse):
            if self._stay.leaving:
                raise Left(self._stay.leaving)
            raise RefusedError(f"the controller refused the node {self._config.node!r}: {order.reason}")
        elif isinstance(order, Assign) and (self._stay.is_over.is_set() or self._late_orders.is_late(order)):
            self._outbox.beat()
        elif not isinstance(order, Question):
            self._stay.note_work()
            self._attempts.obey(as_from_afar(order) if self._config.remote and isinstance(order, Assign) else order)
        elif order.token not in self._questions and len(self._questions) < MAX_QUESTIONS:
            self._questions.add(order.token)
            self._tasks.create_task(self._answer(order))

    async def _answer(self, order: Question) -> None:
        if isinstance(order, ExpandGlob):
            self._outbox.report(await expand_glob(self._attempts.planner, order))
        elif isinstance(order, Erase):
            self._outbox.report(await erase(self._attempts, self._state, order))
        elif isinstance(order, WriteScript):
            self._outbox.report(await self._attempts.scripts.answer(order))
        else:
            self._outbox.report(await self._attempts.surveyor.answer(order))
        self._questions.remove(order.token)

    def _drop(self, cause: str) -> None:
        self._dropped += 1
        if time.monotonic() - self._complained_at >= COMPLAINT_SECONDS:
            self._complained_at = time.monotonic()
            log.warning("message_dropped", cause=cause[:200], dropped=self._dropped)

    async def _send(self) -> None:
        """Send all beats and reports, so that sequence numbers leave in order, and a new condition before its exits."""
        outbox, node = self._outbox, self._config.node
        while True:
            await outbox.changed.wait()
            outbox.changed.clear()
            beat = None
            if outbox.beat_due:
                outbox.beat_due = False
                beat = self._heartbeat()
                self._late_orders.note_beat(beat.sequence)
                self._schedule_beat()
                for attempt in self._attempts.held.values():
                    self._attempts.report(attempt)
            batches = list(outbox.take_batches())
            if beat:
                await self._link.send(subjects.beats(node), msgspec.msgpack.encode(beat))
            for items in batches:
                report = Report(session=self._session, sequence=next(self._sequence), items=items)
                await self._link.send(subjects.reports(node), msgspec.msgpack.encode(report))

    def _heartbeat(self) -> Heartbeat:
        if self._welcome and self._welcome.inventory_digest != self._digest:
            self._welcome = None
        memory, (disk_free, disk_problem) = self._state.memory, self._state.disk()
        problem = self._health.problem or disk_problem
        return Heartbeat(
            incarnation=self._state.incarnation,
            session=self._session,
            sequence=next(self._sequence),
            cluster=memory.cluster,
            epoch=memory.epoch,
            highest_job=memory.highest_job,
            inventory_digest=self._digest,
            inventory=None if self._welcome else self._inventory,
            condition=Condition(
                foreign=self._monitor.foreign,
                faults=self._monitor.faults,
                problem=problem,
                workspaces=self._attempts.setups.ready,
                leaving=self._stay.leaving,
            ),
            disk_free=disk_free,
            load=self._attempts.observer.recorder.load(),
            attempts=[attempt.held() for attempt in self._attempts.held.values()],
            seconds_left=self._stay.seconds_left,
            has_joined=self._stay.has_joined,
            is_last=self._stay.is_last,
        )

    def _schedule_beat(self) -> None:
        if self._timer:
            self._timer.cancel()
        seconds = self._welcome.heartbeat_seconds if self._welcome else UNWELCOMED_BEAT_SECONDS
        seconds = min(max(SHORTEST_BEAT_SECONDS, seconds), LONGEST_BEAT_SECONDS)
        self._timer = asyncio.get_running_loop().call_later(seconds, self._outbox.beat)
