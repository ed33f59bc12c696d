"""Having nodes delete their copies of deleted jobs' output and files.

What a node must delete waits in the deletions stream until the node has answered, so one that is away does it later.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Collection, Sequence

import msgspec
from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.erasing import Eraser
from benchfleet.server.scheduler.state import State
from benchfleet_proto import subjects
from benchfleet_proto.messages import Answer, Erase, Erased
from benchfleet_proto.protocol import PROTOCOL

ITEMS_PER_ORDER = 2000
NODES_AT_ONCE = 16

AskNode = Callable[[str, Erase], Awaitable[Answer | None]]


class NodeErasures:
    def __init__(self, nats: Client, state: State, ask: AskNode) -> None:
        self._nats, self._nodes, self._ask = nats, state.fleet.nodes, ask
        self._owing: set[str] = set()
        self._turn = asyncio.Lock()
        self._room = asyncio.Semaphore(NODES_AT_ONCE)

    @property
    def owing(self) -> list[str]:
        """The fleet's nodes that have something left to delete."""
        return sorted(self._owing.intersection(self._nodes))

    @property
    def has_orders(self) -> bool:
        """True also if they are only for nodes that have left the fleet, and may join it again."""
        return bool(self._owing)

    async def load(self) -> None:
        prefix = subjects.node_erasures("")
        async for page in jetstream.subject_counts(self._nats, subjects.DELETIONS_STREAM):
            self._owing.update(
                subject.split(".")[3].replace("~", ".") for subject in page if subject.startswith(prefix)
            )

    async def store(self, node: str, field: str, items: Sequence[str]) -> None:
        """Note what a node is to delete. `field` is one of the lists of `Erase`."""
        for start in range(0, len(items), ITEMS_PER_ORDER):
            order = Erase(os.urandom(12).hex(), **{field: list(items[start : start + ITEMS_PER_ORDER])})
            async with self._turn:
                await jetstream.append(self._nats, subjects.node_erasures(node), msgspec.json.encode(order), {})
                self._owing.add(node)

    async def deliver(self) -> None:
        """Give each node that is heard its orders, and wait a bounded time for its answers."""
        async with self._turn:
            outcomes = await asyncio.gather(*map(self._deliver_to, self.owing), return_exceptions=True)
        for error in filter(None, outcomes):
            raise error

    async def _deliver_to(self, name: str) -> None:
        node, stream = self._nodes[name], subjects.DELETIONS_STREAM
        if node.session is None or node.lost or node.overdue or node.inventory.protocol != PROTOCOL:
            return
        async with self._room:
            query = {"seq": 1, "next_by_subj": subjects.node_erasures(name)}
            while stored := await jetstream.get_message(self._nats, stream, **query):
                order = msgspec.json.decode(stored.data, type=Erase)
                if not isinstance(answer := await self._ask(name, order), Erased):
                    return
                await self._erase_output(name, {*order.lost, *order.setups}.difference(answer.in_use))
                await jetstream.call(self._nats, f"STREAM.MSG.DELETE.{stream}", {"seq": stored.seq, "no_erase": True})
            self._owing.remove(name)

    async def _erase_output(self, node: str, tokens: Collection[str]) -> None:
        """Erase what a node that was cut off has sent since, and the logs of the workspaces that it has dropped."""
        with Eraser(self._nats, subjects.LOGS_STREAM) as logs, Eraser(self._nats, subjects.ARTIFACTS_STREAM) as files:
            for token in tokens:
                await logs.add_subject(subjects.log(node, token))
                await files.add_subject(subjects.artifacts(node, token))
            await logs.erase()
            await files.erase()
