"""Sending one level's requests."""

import asyncio
import collections
import contextlib
import gc
import random
import time
from array import array
from collections.abc import Callable

from benchfleet.endpoint.plan import MAX_IN_FLIGHT, Load, Plan
from benchfleet.endpoint.protocol.connection import RequestError
from benchfleet.endpoint.protocol.server import Server
from benchfleet.endpoint.protocol.text_tokens import tokenize
from benchfleet.endpoint.protocol.timing import Timing
from benchfleet.endpoint.records import Request
from benchfleet.endpoint.workload.prompts import Count, Prompts
from benchfleet_proto.units import MIB

MAX_PREPARED_BYTES = 64 * MIB
MAX_PREPARED_REQUESTS = 2000
MAX_KEPT_BYTES = 256 * MIB  # of the answers that wait for the tokenizer
MAX_REFUSALS_IN_A_ROW = 20
TICK_SECONDS = 0.01
MAX_LAG_SAMPLES = 1_000_000
PROGRESS_SECONDS = 0.25


class Driver:
    """Sends one level's requests. Afterwards, `recount` tokenizes the answers that usage does not explain."""

    def __init__(self, plan: Plan, load: Load, server: Server, prompts: Prompts, recount: Count | None = None) -> None:
        self.load = load
        self.results: list[Request] = []
        self.issued = self.failed = 0
        self.lags_ms = array("d")
        self.cpu_share = 0.0
        self.started_at = 0.0
        self._plan, self._server, self._prompts, self._recount = plan, server, prompts, recount
        self._prepared: collections.deque[tuple[int, bytes]] = collections.deque()
        self._to_recount: list[tuple[Request, Timing]] = []
        self._kept_bytes = self._refusals = 0
        self._start = self._alive_at = 0.0
        self.gave_up = False

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._start

    async def run(self, on_progress: Callable[["Driver"], None]) -> None:
        self._prepare()
        # A full collection would stop the clock-reading for tens of milliseconds.
        gc.freeze()
        self.started_at, self._start, cpu = time.time(), time.perf_counter(), time.thread_time()
        try:
            async with asyncio.TaskGroup() as outer:
                watcher = outer.create_task(self._watch(on_progress))
                async with asyncio.TaskGroup() as group:
                    if self.load.rate:
                        await self._arrive(self.load.rate, group)
                    for _ in range(min(self.load.concurrency or 0, self.load.requests)):
                        group.create_task(self._user())
                watcher.cancel()
        finally:
            gc.unfreeze()
        self.cpu_share = (time.thread_time() - cpu) / self.elapsed
        self.results.sort(key=lambda result: result.start_s)
        if self._recount:
            with contextlib.suppress(RequestError):
                for result, timing in self._to_recount:
                    timing.set_tokens(result, await tokenize(timing.answer, self._recount))

    def _prepare(self) -> None:
        size = 0
        while len(self._prepared) < min(self.load.requests, MAX_PREPARED_REQUESTS) and size < MAX_PREPARED_BYTES:
            self._prepared.append(self._make())
            size += len(self._prepared[-1][1])

    def _make(self) -> tuple[int, bytes]:
        tokens = self._prompts.length(self._plan.isl, self._plan.std)
        return tokens, self._server.request(self._prompts.make(tokens), self._plan.osl)

    def _wants_more(self, at: float) -> bool:
        in_time = at < self.load.seconds or not self.issued
        return in_time and self.issued < self.load.requests and not self.gave_up

    async def _user(self) -> None:
        while self._wants_more(self.elapsed):
            self.issued += 1
            await self._send(None)

    async def _arrive(self, rate: float, group: asyncio.TaskGroup) -> None:
        """Send requests as Poisson arrivals, on a timetable that neither a slow server nor a slow client can move."""
        gaps = random.Random(f"arrivals {self._plan.seed}")
        due = 0.0
        while self._wants_more(due):
            await asyncio.sleep(max(0.0, due - self.elapsed))
            while self.elapsed < due:  # timers are rounded to a millisecond
                await asyncio.sleep(0)
            self.issued += 1
            if self.issued - len(self.results) <= MAX_IN_FLIGHT:
                group.create_task(self._send(self._start + due))
            else:
                detail = f"{MAX_IN_FLIGHT} requests were already in flight"
                self._record(Request(start_s=due, end_s=due, error="client_limit", detail=detail))
            due += gaps.expovariate(rate)

    async def _send(self, due: float | None) -> None:
        tokens, request = self._prepared.popleft() if self._prepared else self._make()
        result, timing = await self._server.complete(request, due)
        result.asked_input_tokens = tokens
        result.start_s, result.end_s = round(result.start_s - self._start, 7), round(result.end_s - self._start, 7)
        if self._recount and timing and timing.wants_tokenizer and self._kept_bytes < MAX_KEPT_BYTES:
            self._to_recount.append((result, timing))
            self._kept_bytes += timing.answer.kept_bytes
        self._record(result)
        if not result.error:
            self._alive_at = self.elapsed
        elif result.error == "timeout" and self._alive_at <= result.start_s and self._wants_more(self.elapsed):
            # Or a frozen server would cost a whole timeout for each request that is left.
            self._alive_at = self.elapsed
            if not await self._server.is_alive():
                self.gave_up = True

    def _record(self, result: Request) -> None:
        self.results.append(result)
        self.failed += result.error is not None
        self._refusals = self._refusals + 1 if result.error == "connect" else 0
        self.gave_up |= self._refusals >= MAX_REFUSALS_IN_A_ROW

    async def _watch(self, on_progress: Callable[["Driver"], None]) -> None:
        """Report progress, and sample how late timers fire, which is also how late arriving bytes are stamped."""
        shown = self.elapsed
        while True:
            before = self.elapsed
            await asyncio.sleep(TICK_SECONDS)
            now = self.elapsed
            if len(self.lags_ms) < MAX_LAG_SAMPLES:
                self.lags_ms.append(max(0.0, now - before - TICK_SECONDS) * 1000)
            if now - shown >= PROGRESS_SECONDS:
                shown = now
                on_progress(self)
