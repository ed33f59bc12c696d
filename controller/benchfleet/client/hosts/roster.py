"""The cluster's nodes, for many tasks that each wait on one of them."""

import asyncio
import time
from typing import Protocol

from benchfleet_proto import api

FRESH_SECONDS = 0.2


class FleetCalls(Protocol):
    """What `add` and `remove` need of a client."""

    async def nodes(self) -> list[api.NodeView]: ...
    async def drain(self, node: str, gpu: int | None = None, reason: str = "") -> api.NodeView: ...
    async def forget(self, node: str) -> api.Forgotten: ...
    async def _expect_gpus(self, expected: bool) -> None: ...


class Roster:
    def __init__(self, client: FleetCalls) -> None:
        self._client = client
        self._turn = asyncio.Lock()
        self._nodes: dict[str, api.NodeView] = {}
        self._asked = -FRESH_SECONDS

    async def look(self) -> dict[str, api.NodeView]:
        """The nodes, as they were at some time after this call began. Callers that wait together share a request."""
        began = time.monotonic()
        async with self._turn:
            if self._asked < began:
                await asyncio.sleep(self._asked + FRESH_SECONDS - time.monotonic())
                asked = time.monotonic()
                self._nodes = {node.name: node for node in await self._client.nodes()}
                self._asked = asked
        return self._nodes
