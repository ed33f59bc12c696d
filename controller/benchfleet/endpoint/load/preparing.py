"""Making a level's requests ahead of their time, in steps so short that they hold up nothing."""

import asyncio
import math
import time

from benchfleet.endpoint.plan import Load
from benchfleet.endpoint.protocol.server import Server
from benchfleet.endpoint.workload.scripts import Script, Workload
from benchfleet_proto.errors import InputError
from benchfleet_proto.units import MIB

MAX_PREPARED_BYTES = 64 * MIB
MAX_PREPARED_REQUESTS = 2000
LOW_STOCK_SHARE = 0.25
OPENING_SECONDS = 0.05
CLEARANCE_SECONDS = 0.001  # no step starts this soon before a request is due

Prepared = tuple[Script, bytes]
"""A conversation, and its first request as it is sent."""


class Preparer:
    """Keeps a bounded stock of requests. It is filled before the level starts, and topped up between arrivals."""

    def __init__(self, workload: Workload, server: Server, load: Load) -> None:
        self.next_due = math.inf  # on `perf_counter`
        self.opening_burst = 0
        """How many requests are due within `OPENING_SECONDS` of the start."""
        self.error: InputError | None = None
        self.stocked = asyncio.Event()
        self._workload, self._server, self._load = workload, server, load
        self._stock: asyncio.Queue[Prepared | None] = asyncio.Queue()
        self._taken = asyncio.Event()
        self._bytes = self._takers = 0

    async def run(self) -> None:
        try:
            async for script in self._workload.scripts(self._load, self._give_way):
                first = script.turns[0]
                self.opening_burst += script.due is not None and script.due < OPENING_SECONDS
                request = self._server.request(first.messages, first.output_tokens, script.fields)
                if len(script.turns) == 1:
                    first.messages = []
                self._stock.put_nowait((script, request))
                self._bytes += len(request) * len(script.turns)
                while self._fullness >= 1:
                    self.stocked.set()
                    await self._until_taken()
        except InputError as error:  # a bad row, further into the dataset than was checked
            self.error = error
        self._stock.put_nowait(None)
        self.stocked.set()

    async def take(self) -> Prepared | None:
        """The next conversation, or None if the level has no more."""
        self._taken.set()
        self._takers += 1
        prepared = await self._stock.get()
        self._takers -= 1
        if prepared:
            self._bytes -= len(prepared[1]) * len(prepared[0].turns)
            self._taken.set()
        else:
            self._stock.put_nowait(None)
        return prepared

    def return_unsent(self) -> None:
        left = [self._stock.get_nowait() for _ in range(self._stock.qsize())]
        self._workload.take_back([prepared[0] for prepared in left if prepared])

    @property
    def _fullness(self) -> float:
        return max(self._bytes / MAX_PREPARED_BYTES, self._stock.qsize() / MAX_PREPARED_REQUESTS)

    async def _until_taken(self) -> None:
        self._taken.clear()
        await self._taken.wait()

    async def _give_way(self) -> None:
        if not self.stocked.is_set() or self._takers > self._stock.qsize():
            return
        await asyncio.sleep(0)
        # Where arrivals leave no gaps, the stock would run out, and that would delay them far more than a step does.
        while self.next_due - time.perf_counter() < CLEARANCE_SECONDS and self._fullness > LOW_STOCK_SHARE:
            await self._until_taken()
            await asyncio.sleep(0)
