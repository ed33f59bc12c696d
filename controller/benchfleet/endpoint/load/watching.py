"""Watching the server's metrics page while a level runs."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import NamedTuple

from benchfleet.endpoint.address import Address
from benchfleet.endpoint.plan import Plan
from benchfleet.endpoint.protocol.connection import Exchange, Pool, RequestError
from benchfleet.endpoint.protocol.metrics_page import Page, parse_page

READ_SECONDS = 10.0
# Readings come often at first, so that a short level has some, and then seldom enough to cost the server little.
SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 1.0
PAUSE_SHARE_OF_ELAPSED = 0.05
COUNTERS = ("preemptions", "prefix_hits", "prefix_queries")

_ADVICE = (
    "llama-server needs --metrics, and SGLang --enable-metrics; for a page elsewhere, give --server-metrics its URL"
)


class Gauges(NamedTuple):
    at: float  # on `perf_counter`
    queue: float | None
    running: float | None
    kv_cache_share: float | None  # of the fullest engine, as that is the one that pre-empts
    prefix_hit_gauge: float | None


class Watch:
    """The readings of one level."""

    def __init__(self, plan: Plan, address: Address, model: str) -> None:
        self.gauges: list[Gauges] = []
        self.increases: Counter[str] = Counter()
        self.missed = 0
        self.problem: str | None = None
        self._address, self._model = address, model
        self._counts: Page | None = None
        # The key and the headers are for the server under test, and no other.
        key, headers = (plan.api_key, plan.headers) if address.origin == plan.address.origin else ("", ())
        self._pool = Pool(address, key, headers, accept="text/plain")

    @contextlib.asynccontextmanager
    async def counting(self) -> AsyncIterator[None]:
        """Read the counters before and after a level."""
        await self.read()
        yield
        if (page := await self.read()) and not self.gauges:  # the level was too short for a reading of its own
            self._note_gauges(page)

    async def follow(self) -> None:
        """Read the gauges and counters until this is cancelled."""
        began = time.perf_counter()
        while True:
            pause = (time.perf_counter() - began) * PAUSE_SHARE_OF_ELAPSED
            await asyncio.sleep(min(max(pause, SHORTEST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS))
            if page := await self.read():
                self._note_gauges(page)

    async def read(self) -> Page | None:
        exchange = Exchange(self._pool.request(self._address.base))
        try:
            await self._pool.perform(exchange, READ_SECONDS)
            if exchange.status != 200:
                raise RequestError("protocol", f"it answered with HTTP {exchange.status}; {_ADVICE}")
            if not (page := parse_page(exchange.body.decode(errors="replace"), self._model)):
                raise RequestError("protocol", "it has none of the metrics of vLLM, SGLang or llama-server")
        except RequestError as error:
            self.missed, self.problem = self.missed + 1, f"{self._address} cannot be read: {error}"
            return None
        finally:
            self._pool.close_idle()  # or it would keep one of llama-server's threads from the load
        self._count(page)
        return page

    def _note_gauges(self, page: Page) -> None:
        queue, running = (sum(page[name].values()) if name in page else None for name in ("queue", "running"))
        cache, hits = (
            max(page[name].values()) if name in page else None for name in ("kv_cache_share", "prefix_hit_gauge")
        )
        self.gauges.append(Gauges(time.perf_counter(), queue, running, cache, hits))

    def _count(self, page: Page) -> None:
        """Add up what each counter has gained. One that fell was reset, and one that is new started from 0."""
        is_first, counts = self._counts is None, self._counts or {}
        for name in COUNTERS:
            for labels, value in page.get(name, {}).items():
                before = counts.setdefault(name, {}).get(labels, 0)
                if not is_first:
                    self.increases[name] += round(value - before if value >= before else value)
                counts[name][labels] = value
        self._counts = counts
