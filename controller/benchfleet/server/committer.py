"""Store, then tell: no order, answer or event goes out before the facts behind it are in the journal."""

import asyncio
import time
from collections.abc import Callable

import msgspec
import structlog

from benchfleet.server.gate import Gate
from benchfleet.server.gathering import Gathering
from benchfleet.server.scheduler.context import Effects
from benchfleet.server.scheduler.snapshot import replay_is_slow, snapshot
from benchfleet.server.store.recovery import Recovered
from benchfleet_proto import subjects
from benchfleet_proto.connection import Connection
from benchfleet_proto.messages import Order, Orders, Probe, Welcome
from benchfleet_proto.units import KIB

MAX_ORDERS_BYTES = 900 * KIB
MAX_SLEEP_SECONDS = 60.0

_encode_orders = msgspec.msgpack.Encoder().encode
_encode_event = msgspec.json.Encoder().encode

log = structlog.get_logger()


class Committer:
    def __init__(self, connection: Connection, gate: Gate, recovered: Recovered, gathering: Gathering) -> None:
        self._gathering = gathering
        self._connection, self._gate, self._state = connection, gate, recovered.state
        self._journal, self._results, self._specs = recovered.journal, recovered.results, recovered.specs
        self._journal.wake_writer = gate.touched.set

    async def run(self, on_stored: Callable[[Effects], None]) -> None:
        gate, loop = self._gate, asyncio.get_running_loop()
        while True:
            timer = loop.call_later(min(self._state.next_timer - time.monotonic(), MAX_SLEEP_SECONDS), gate.touched.set)
            await gate.touched.wait()
            timer.cancel()
            if not gate.replies and (seconds := self._gathering.before_commit()):
                await asyncio.sleep(seconds)
            gate.touch()
            gate.touched.clear()
            effects, replies, gate.replies = gate.core.flush(), gate.replies, []
            for error in effects.bugs:
                gate.drop("placement", error)
            results, specs = self._results.decided, self._specs.decided
            await self._store(effects)
            on_stored(effects)
            await self._tell(effects, replies)
            # Only now, so that no order waits while the publishers encode.
            self._results.allow(results)
            self._specs.allow(specs)
            if self._journal.is_shedding:
                await self._journal.pad()
                gate.touched.set()

    async def _store(self, effects: Effects) -> None:
        state, journal = self._state, self._journal
        is_due = journal.epoch > journal.stored_epoch or journal.is_shedding or replay_is_slow(state)
        if not (effects.facts or _commands(effects) or is_due):
            return
        if journal.wants_snapshot or replay_is_slow(state):
            state.ended_since_snapshot = 0
            # Answers wait for it, and each of its parts would queue behind the work on new messages.
            with self._gate.shut():
                await journal.write_snapshot(snapshot(state))
        else:
            await journal.append(effects.facts)

    async def _tell(self, effects: Effects, replies: list[tuple[str, bytes]]) -> None:
        messages: list[tuple[str, bytes]] = []
        for (node, session), orders in effects.orders.items():
            messages += self._order_messages(node, session, orders)
        messages += replies
        for event in effects.events:
            messages.append((subjects.event(event.event, event.job), _encode_event(event)))
            if event.job is None and event.submission is None:
                log.info(event.event, node=event.node, gpus=event.gpus, reason=event.reason and event.reason.text)
        await self._connection.send_all(messages)

    def _order_messages(self, node: str, session: str | None, orders: list[Order]) -> list[tuple[str, bytes]]:
        cluster, epoch = self._journal.cluster, self._journal.stored_epoch
        body = _encode_orders(Orders(cluster=cluster, epoch=epoch, session=session, orders=orders))
        if len(body) <= MAX_ORDERS_BYTES or len(orders) == 1:
            return [(subjects.orders(node), body)]
        half = len(orders) // 2
        return self._order_messages(node, session, orders[:half]) + self._order_messages(node, session, orders[half:])


def _commands(effects: Effects) -> bool:
    """Whether an order can start or end something. It then waits for an append, as proof that we still lead."""
    return any(not isinstance(order, Welcome | Probe) for orders in effects.orders.values() for order in orders)
