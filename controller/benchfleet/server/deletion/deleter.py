"""Taking in deletions, and carrying them out one after another.

A deletion counts from the moment that it is in its stream: every index then leaves its jobs out. The erasing follows,
and a controller that takes over starts again on any deletion that is not marked done.
"""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable

import msgspec
import structlog
from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.jetstream import JetStreamError
from benchfleet.server.deletion.nodes import AskNode, NodeErasures
from benchfleet.server.deletion.survey import Survey
from benchfleet.server.deletion.traces import Stores, Traces
from benchfleet.server.gate import Gate
from benchfleet.server.store.deleted import name_digest
from benchfleet.server.store.history import History
from benchfleet.text import ranges
from benchfleet_proto import api, subjects
from benchfleet_proto.connection import BUS_ERRORS, Connection
from benchfleet_proto.deletions import Deletion, DeletionDone, DeletionPlan, DeletionProgress
from benchfleet_proto.errors import InputError, UnreachableError
from benchfleet_proto.logins import Caller

AGAIN_SECONDS = 1.0
"""How long until a deletion that failed, or a node that was away, is tried again."""
MAX_LISTED = 10_000

log = structlog.get_logger()


class Deleter:
    def __init__(
        self,
        nats: Client,
        connect: Callable[[], Awaitable[Connection]],
        gate: Gate,
        stores: Stores,
        history: History,
        ask_node: AskNode,
    ) -> None:
        """The erasing has a connection of its own, since the broker serves nothing else on one while it erases."""
        self._nats, self._connect, self._gate, self._stores, self._history = nats, connect, gate, stores, history
        self._state, self._index = gate.core.state, stores.index
        self._nodes = NodeErasures(nats, self._state, ask_node)
        self._wake = asyncio.Event()
        self._only_names: dict[str, str] = {}
        self._announced: set[str] = set()
        self._tried = {deletion.key for deletion in self._index.deleted.pending}
        """The deletions whose erasing may have been cut short."""
        self._traces: Traces | None = None
        self._problem: str | None = None

    async def plan(self, request: api.PlanDeletion, caller: Caller) -> DeletionPlan:
        return await self._survey(caller, request.logs_only).of_selectors(request.selectors, request.owner)

    async def begin(self, request: api.Delete, caller: Caller) -> DeletionProgress:
        """Store the deletion, and take its jobs out of the index. No retry or resume may be under way."""
        async with self._stores.revisions.turn:
            await self._index.catch_up_on_deletions(self._nats)
            plan = await self._survey(caller, request.logs_only).of_confirmed(request)
            if not plan.is_empty:
                self._gate.touch()
                gone = {name: at for name, at in request.names.items() if ranges.contains(plan.submissions, at)}
                deletion = Deletion(
                    key=os.urandom(8).hex(),
                    jobs=plan.jobs,
                    logs_only=plan.logs_only,
                    by=request.owner,
                    at=self._gate.core.context.time,
                    submissions=plan.submissions,
                    names={name_digest(name, request.owner): at for name, at in gone.items()},
                )
                if len(plan.by_name) == 1:
                    self._only_names[deletion.key] = plan.by_name[0].name
                try:
                    await self._store(subjects.DELETION_BEGUN, deletion)
                except JetStreamError as error:
                    if jetstream.lacks_room(error):
                        raise InputError(
                            "the broker has no room to note the deletion; raise its max_file_store"
                        ) from error
                    raise
        return await self.progress()

    async def progress(self) -> DeletionProgress:
        await self._index.catch_up_on_deletions(self._nats)
        if pending := self._index.deleted.pending:
            self._wake.set()
        return DeletionProgress(
            pending=[deletion.key for deletion in pending[:MAX_LISTED]],
            messages_left=self._traces.messages_left if self._traces else 0,
            problem=self._problem or self._index.rewrite_problem,
            nodes=self._nodes.owing[:MAX_LISTED],
        )

    async def run(self) -> None:
        await self._nodes.load()
        while True:
            self._wake.clear()
            try:
                while pending := self._index.deleted.pending:
                    await self._carry_out(pending[0])
                await self._nodes.deliver()
            except (*BUS_ERRORS, JetStreamError, UnreachableError) as error:
                if (problem := str(error) or "the broker does not answer") != self._problem:
                    log.warning("deletion_interrupted", why=problem)
                self._problem = problem
                await asyncio.sleep(AGAIN_SECONDS)
                continue
            self._problem = None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(AGAIN_SECONDS if self._nodes.has_orders else None):
                    await self._wake.wait()

    async def _carry_out(self, deletion: Deletion) -> None:
        if deletion.key not in self._announced:
            self._announced.add(deletion.key)
            self._gate.touch()
            details = {"jobs": deletion.jobs, "count": ranges.count(deletion.jobs), "logs_only": deletion.logs_only}
            self._gate.core.context.announce("jobs.deleted", **details)
        await self._history.until_published()
        connection = await self._connect()
        try:
            self._traces = Traces(connection.nats, self._stores, self._nodes, deletion, deletion.key in self._tried)
            self._tried.add(deletion.key)
            await self._traces.erase(self._only_names.get(deletion.key))
        finally:
            self._traces = None
            await connection.close()
        await self._nodes.deliver()
        await self._index.catch_up_on_deletions(self._nats)
        await self._index.until_rewritten()
        await self._store(subjects.DELETION_DONE, DeletionDone(deletion.key))
        self._only_names.pop(deletion.key, None)
        log.info("deleted", jobs=ranges.count(deletion.jobs), logs_only=deletion.logs_only, by=deletion.by)

    async def _store(self, subject: str, entry: Deletion | DeletionDone) -> None:
        await jetstream.append(self._nats, subject, msgspec.json.encode(entry), {subjects.NUMBER_HEADER: entry.key})
        await self._index.catch_up_on_deletions(self._nats)

    def _survey(self, caller: Caller, logs_only: bool) -> Survey:
        return Survey(self._state, self._index, self._history, caller, logs_only)
