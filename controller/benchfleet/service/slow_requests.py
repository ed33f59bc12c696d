"""Requests whose answers take a while: they wait for the broker or a node, or look through many jobs."""

import asyncio
import contextlib

from msgspec.structs import replace
from nats.aio.client import Client

from benchfleet.bus.jetstream import JetStreamError
from benchfleet.service.file_store import FileStore
from benchfleet.service.gate import Gate
from benchfleet.service.globs import Globs
from benchfleet.service.index import Index
from benchfleet.service.requests import Requests
from benchfleet.service.resuming import resumed
from benchfleet.tasks import run_until_one_ends
from benchfleet_proto import api
from benchfleet_proto.connection import BUS_ERRORS
from benchfleet_proto.errors import InputError

WORKERS = 16
MAX_WAITING = 256

Slow = api.Submit | api.ReserveFiles | api.Glob


class SlowRequests:
    def __init__(self, nats: Client, gate: Gate, index: Index, requests: Requests) -> None:
        self.files = FileStore(nats, gate.core.state)
        self.globs = Globs(gate)
        self._gate, self._state, self._index, self._requests = gate, gate.core.state, index, requests
        self._queue: asyncio.Queue[tuple[bytes, Slow]] = asyncio.Queue()
        self._inboxes: dict[bytes, list[str]] = {}
        """By request. A client asks again while it waits, and only its latest inbox still listens."""
        self._resuming = asyncio.Lock()
        """Two resumes at once would both run the missing cells."""

    def take(self, body: bytes, request: Slow, inbox: str) -> None:
        if body in self._inboxes:
            self._inboxes[body] = [*self._inboxes[body][-MAX_WAITING:], inbox]
        elif len(self._inboxes) < MAX_WAITING:
            self._inboxes[body] = [inbox]
            self._queue.put_nowait((body, request))

    async def run(self) -> None:
        await run_until_one_ends(*(self._work() for _ in range(WORKERS)))

    async def _work(self) -> None:
        while True:
            body, request = await self._queue.get()
            reply: api.Reply[object] | None = None
            # Left without an answer, the client asks again.
            with contextlib.suppress(*BUS_ERRORS, JetStreamError):
                try:
                    reply = api.Reply(value=await self._answer(request))
                except InputError as error:
                    reply = api.Reply(error=str(error))
            for inbox in self._inboxes.pop(body):
                if reply:
                    self._gate.reply(inbox, reply)

    async def _answer(self, request: Slow) -> object:
        if isinstance(request, api.ReserveFiles):
            return await self.files.reserve(request.sizes)
        if isinstance(request, api.Glob):
            return await self.globs.expand(request)
        async with self._resuming:
            if receipt := self._requests.repeated(request.key):
                return receipt
            self._gate.touch()
            submitted = await resumed(self._state, self._index, self._requests.draft(request), request.rerun)
            self._gate.touch()
            return self._requests.accept(replace(submitted, id=self._state.next_id), request.dry_run)
