"""Sending one level's requests."""

import asyncio
import contextlib
import gc
import time
from array import array
from collections.abc import Callable

from benchfleet.endpoint.datasets.rows import Message, Turn
from benchfleet.endpoint.load.preparing import Preparer
from benchfleet.endpoint.load.watching import Watch
from benchfleet.endpoint.plan import MAX_IN_FLIGHT, Load
from benchfleet.endpoint.protocol.answer import Answer
from benchfleet.endpoint.protocol.connection import RequestError
from benchfleet.endpoint.protocol.server import Server
from benchfleet.endpoint.protocol.text_tokens import tokenize
from benchfleet.endpoint.protocol.timing import Timing
from benchfleet.endpoint.records import Request
from benchfleet.endpoint.workload.prompts import Count
from benchfleet.endpoint.workload.scripts import Script, Workload
from benchfleet.endpoint.workload.sharing import Origin
from benchfleet_proto.units import MIB

MAX_KEPT_BYTES = 256 * MIB  # of the answers that wait for the tokenizer
MAX_REFUSALS_IN_A_ROW = 20
MAX_STARTED_AT_ONCE = 64
LONGEST_SLEEP_SECONDS = 1.0
TICK_SECONDS = 0.01
MAX_LAG_SAMPLES = 1_000_000
PROGRESS_SECONDS = 0.25


class Driver:
    """Sends one level's requests. Afterwards, `recount` tokenizes the answers that usage does not explain."""

    def __init__(
        self, load: Load, server: Server, workload: Workload, recount: Count | None = None, watch: Watch | None = None
    ) -> None:
        self.load, self.watch = load, watch
        self.results: list[Request] = []
        self.first_turns: list[tuple[Origin, Request]] = []  # in the order of sending
        self.issued = self.failed = 0
        self.abandoned_turns = 0  # that were not sent, as an earlier turn failed
        self.lags_ms = array("d")
        self.cpu_share = 0.0
        self.started_at = self.start = 0.0  # by the wall clock, and on `perf_counter`
        self._server, self._recount = server, recount
        self._preparer = Preparer(workload, server, load)
        self._to_recount: list[tuple[Request, Timing]] = []
        self._kept_bytes = self._refusals = self._conversations = 0
        self._alive_at = 0.0
        self.gave_up = False

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.start

    async def run(self, on_progress: Callable[["Driver"], None]) -> None:
        async with asyncio.TaskGroup() as group:
            preparing = group.create_task(self._preparer.run())
            await self._preparer.stocked.wait()
            await self._server.pool.open_ahead(min(self._preparer.opening_burst, MAX_STARTED_AT_ONCE))
            async with self.watch.counting() if self.watch else contextlib.nullcontext():
                await self._measure(on_progress)
            preparing.cancel()
        if self._preparer.error:
            raise self._preparer.error
        self._preparer.return_unsent()
        self.results.sort(key=lambda result: (result.start_s, result.conversation))
        self.first_turns.sort(key=lambda sent: sent[1].conversation)
        if self._recount:
            with contextlib.suppress(RequestError):
                for result, timing in self._to_recount:
                    timing.set_tokens(result, await tokenize(timing.answer, self._recount))

    async def _measure(self, on_progress: Callable[["Driver"], None]) -> None:
        # A full collection would stop the clock-reading for tens of milliseconds.
        gc.freeze()
        self.started_at, self.start, cpu = time.time(), time.perf_counter(), time.thread_time()
        try:
            async with asyncio.TaskGroup() as outer:
                watchers = [outer.create_task(self._watch_client(on_progress))]
                watchers += [outer.create_task(self.watch.follow())] if self.watch else []
                async with asyncio.TaskGroup() as group:
                    if not self.load.concurrency:
                        await self._arrive(group)
                    for _ in range(min(self.load.concurrency or 0, self.load.requests)):
                        group.create_task(self._user())
                for watcher in watchers:
                    watcher.cancel()
        finally:
            gc.unfreeze()
        self.cpu_share = (time.thread_time() - cpu) / self.elapsed

    @property
    def _goes_on(self) -> bool:
        return (self.elapsed < self.load.seconds or not self.issued) and not self.gave_up

    async def _user(self) -> None:
        while self._goes_on and (prepared := await self._preparer.take()):
            self.issued += 1
            await self._converse(*prepared)

    async def _arrive(self, group: asyncio.TaskGroup) -> None:
        """Start each conversation when it is due. Neither a slow server nor a slow client can move the timetable."""
        at_once = 0
        while not self.gave_up and (prepared := await self._preparer.take()):
            self._preparer.next_due = due = self.start + (prepared[0].due or 0)
            if (at_once := at_once + 1) == MAX_STARTED_AT_ONCE:
                await asyncio.sleep(0)
                at_once = 0
            while (wait := due - time.perf_counter()) > 0 and not self.gave_up:
                # Timers are rounded to a millisecond, so the last of the wait takes turns of the loop.
                await asyncio.sleep(min(wait, LONGEST_SLEEP_SECONDS))
                at_once = 0
            if self.gave_up:
                return
            self.issued += 1
            if self.issued - len(self.results) <= MAX_IN_FLIGHT:
                group.create_task(self._converse(*prepared))
            else:
                at, detail = due - self.start, f"{MAX_IN_FLIGHT} requests were already in flight"
                self._record(Request(start_s=at, end_s=at, error="client_limit", detail=detail))

    async def _converse(self, script: Script, request: bytes) -> None:
        """Send a conversation's turns, each with the answers before it. A turn that fails ends it."""
        self._conversations += 1
        conversation, row = self._conversations, script.origin.row
        due = None if script.due is None else self.start + script.due
        history: list[Message] = []
        seen_tokens = 0
        for number, turn in enumerate(script.turns, start=1):
            history += turn.messages
            if number > 1:
                self.issued += 1
                due, request = None, self._server.request(history, turn.output_tokens, script.fields)
            result, answer = await self._send(request, due, turn)
            result.conversation, result.turn, result.line = conversation, number, row.line if row else None
            if number == 1:
                result.asked_input_tokens = turn.input_tokens
                self.first_turns.append((script.origin, result))
            result.cacheable_tokens = min(seen_tokens, result.input_tokens or seen_tokens)
            if not answer:
                self.abandoned_turns += len(script.turns) - number
            if not answer or number == len(script.turns) or not self._goes_on:
                return
            history.append({"role": "assistant", "content": answer.content})
            seen_tokens = (result.input_tokens or seen_tokens + turn.input_tokens) + _tokens_carried(result, answer)

    async def _send(self, request: bytes, due: float | None, turn: Turn) -> tuple[Request, Answer | None]:
        result, timing = await self._server.complete(request, due, turn.output_tokens)
        result.start_s, result.end_s = round(result.start_s - self.start, 7), round(result.end_s - self.start, 7)
        if self._recount and timing and timing.wants_tokenizer and self._kept_bytes < MAX_KEPT_BYTES:
            self._to_recount.append((result, timing))
            self._kept_bytes += timing.answer.kept_bytes
        self._record(result)
        if not result.error:
            self._alive_at = self.elapsed
        elif result.error == "timeout" and self._alive_at <= result.start_s and self._has_more:
            # Or a frozen server would cost a whole timeout for each request that is left.
            self._alive_at = self.elapsed
            if not await self._server.is_alive():
                self.gave_up = True
        return result, timing.answer if timing else None

    @property
    def _has_more(self) -> bool:
        return self._goes_on and self.issued < self.load.requests

    def _record(self, result: Request) -> None:
        self.results.append(result)
        self.failed += result.error is not None
        self._refusals = self._refusals + 1 if result.error == "connect" else 0
        self.gave_up |= self._refusals >= MAX_REFUSALS_IN_A_ROW

    async def _watch_client(self, on_progress: Callable[["Driver"], None]) -> None:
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


def _tokens_carried(result: Request, answer: Answer) -> int:
    """How many of an answer's tokens the next turn repeats as they were made. After reasoning, none are."""
    return 0 if answer.reasoning_chunks or result.hidden_tokens else result.output_tokens or 0
