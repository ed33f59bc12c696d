"""Requests whose answers take a while: they wait for the broker or a node, or look through many jobs."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import count, takewhile

from msgspec.structs import replace
from nats.aio.client import Client

from benchfleet.bus.jetstream import JetStreamError
from benchfleet.plumbing.tasks import run_until_one_ends
from benchfleet.server.api.questions import Questions
from benchfleet.server.api.reparsing import Reparser
from benchfleet.server.api.requests import Requests, coarse
from benchfleet.server.api.resuming import Resumption
from benchfleet.server.api.retrying import Retrying
from benchfleet.server.api.scripts import script_for
from benchfleet.server.api.usage import usage
from benchfleet.server.deletion.deleter import Deleter
from benchfleet.server.deletion.traces import Stores
from benchfleet.server.gate import Gate
from benchfleet.server.scheduler.submissions import check_room
from benchfleet.server.store import acceptances
from benchfleet.server.store.history import History
from benchfleet.server.store.outcomes import count_ended
from benchfleet.text import ranges
from benchfleet_proto import api
from benchfleet_proto.connection import BUS_ERRORS, Connection
from benchfleet_proto.logins import Caller

WORKERS = 16
MAX_WAITING = 256

AlwaysSlow = (
    api.ReserveFiles
    | api.Glob
    | api.DeletionRequest
    | api.GetUsage
    | api.Retry
    | api.Reparse
    | api.Accept
    | api.ListAcceptances
    | api.GetScript
)
Slow = api.Submit | AlwaysSlow


class SlowRequests:
    def __init__(
        self,
        nats: Client,
        gate: Gate,
        stores: Stores,
        history: History,
        requests: Requests,
        reparser: Reparser,
        connect: Callable[[], Awaitable[Connection]],
    ) -> None:
        self._nats, self._reparser = nats, reparser
        self.files = stores.files
        self.questions = Questions(gate)
        self._deleter = Deleter(nats, connect, gate, stores, history, self.questions.erase)
        self._history = history
        self._gate, self._state, self._index, self._requests = gate, gate.core.state, stores.index, requests
        self._queue: asyncio.Queue[tuple[bytes, Slow, Caller]] = asyncio.Queue()
        self._inboxes: dict[tuple[Caller, bytes], list[str]] = {}
        """Where to answer each request. A client asks again while it waits, and only its latest inbox listens."""
        self._turn = asyncio.Lock()
        """Held by a resume, a retry or the start of a deletion, since each goes by which jobs there are."""

    def take(self, body: bytes, request: Slow, caller: Caller, inbox: str) -> None:
        if waiting := self._inboxes.get((caller, body)):
            self._inboxes[caller, body] = [*waiting[-MAX_WAITING:], inbox]
        elif len(self._inboxes) < MAX_WAITING:
            self._inboxes[caller, body] = [inbox]
            self._queue.put_nowait((body, request, caller))

    async def run(self) -> None:
        await run_until_one_ends(self._deleter.run(), *(self._work() for _ in range(WORKERS)))

    async def _work(self) -> None:
        while True:
            body, request, caller = await self._queue.get()
            try:
                reply: api.Reply[object] = api.Reply(value=await self._answer(request, caller))
            except (*BUS_ERRORS, JetStreamError):
                del self._inboxes[caller, body]  # Left without an answer, the client asks again.
                continue
            except Exception as error:
                reply = self._gate.refusal(error)
            for inbox in self._inboxes.pop((caller, body)):
                self._gate.reply(inbox, reply)

    async def _answer(self, request: Slow, caller: Caller) -> object:
        if isinstance(request, api.ReserveFiles):
            return await self.files.reserve(request.sizes)
        if isinstance(request, api.Glob):
            return await self.questions.expand(request)
        if isinstance(request, api.GetScript):
            return await script_for(request, self._state, self._history, self.questions)
        if isinstance(request, api.GetUsage):
            self._gate.touch()
            return await usage(self._state, self._index, request)
        if isinstance(request, api.Reparse):
            return await self._reparser.next_page(request)
        if isinstance(request, api.Accept):
            return await acceptances.store(self._nats, request)
        if isinstance(request, api.ListAcceptances):
            return await acceptances.page(self._nats, request)
        if isinstance(request, api.PlanDeletion):
            return await self._deleter.plan(request, caller)
        if isinstance(request, api.AskDeletions):
            return await self._deleter.progress()
        async with self._turn:
            if isinstance(request, api.Delete):
                return await self._deleter.begin(request, caller)
            return await (self._retry(request, caller) if isinstance(request, api.Retry) else self._resume(request))

    async def _resume(self, request: api.Submit) -> api.Receipt:
        if receipt := self._requests.repeated(request.key):
            return receipt
        self._gate.touch()
        search = Resumption(self._state, self._index, self._history, self.questions, self._requests.draft(request))
        submitted = await search.remainder(request.rerun)
        submitted = replace(submitted, reused_outcomes=await count_ended(self._history, submitted.reused))
        self._gate.touch()
        receipt = self._requests.accept(replace(submitted, id=self._state.next_id), request.dry_run)
        return replace(receipt, notes=search.notes() + receipt.notes)

    async def _retry(self, request: api.Retry, caller: Caller) -> api.Receipt:
        keys = (f"{request.key}:{part}" for part in count())
        if parts := list(filter(None, takewhile(bool, map(self._requests.repeated, keys)))):
            return api.Receipt(submission=parts[0].submission, count=sum(part.count for part in parts), is_retry=True)
        retrying = Retrying(self._state, self._history, request, caller)
        drafts = await retrying.drafts()
        self._gate.touch()
        first, total = self._state.next_id, sum(draft.count for draft in drafts)
        check_room(self._state, total)
        warnings: list[str] = []
        for part, draft in enumerate(drafts):
            time = self._gate.core.context.time
            submitted = replace(draft, id=self._state.next_id, key=f"{request.key}:{part}", at=time)
            warnings += self._requests.accept(submitted, dry_run=False).warnings
        return api.Receipt(
            submission=first if total else min(retrying.under_way, default=0),
            count=total,
            reused=coarse(ranges.ranges_of(retrying.under_way)),
            warnings=list(dict.fromkeys(warnings)),
            notes=retrying.notes[:1],
            is_retry=True,
        )
