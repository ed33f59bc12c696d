"""Asking a node: which files match a glob, whether those of earlier jobs have changed, and how it ran an attempt."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from functools import partial

from benchfleet.server.gate import Gate
from benchfleet.server.scheduler.fleet import Node, is_named
from benchfleet_proto import api
from benchfleet_proto.errors import InputError
from benchfleet_proto.messages import (
    Answer,
    Erase,
    ExpandGlob,
    GlobResult,
    Identify,
    Identities,
    Question,
    WrittenScript,
)
from benchfleet_proto.record import Input

AWAIT_NODE_SECONDS = 5.0
"""How long to wait for a node to ask, since none is heard in the first moments after a restart."""
GLOB_SECONDS = 70.0
IDENTIFY_SECONDS = 25.0
SCRIPT_SECONDS = 100.0
"""The node may have to fetch the job's files again."""
ERASE_SECONDS = 10.0
ASK_AGAIN_SECONDS = 1.0


class Questions:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._nodes = gate.core.state.fleet.nodes
        self._waiting: dict[str, asyncio.Future[Answer]] = {}

    async def expand(self, request: api.Glob) -> list[str]:
        def choose() -> Node | None:
            matches = (self._nodes[name] for name in sorted(self._nodes) if is_named(name, (request.node,)))
            return next(filter(_is_heard, matches), None)

        answer = await self._ask(choose, partial(ExpandGlob, pattern=request.pattern), GLOB_SECONDS)
        if not isinstance(answer, GlobResult):
            raise InputError(
                f"the glob {request.pattern!r} is expanded on {request.node!r}, and no such node answers; "
                "see `benchfleet nodes`"
            )
        if answer.error:
            raise InputError(f"the glob {request.pattern!r} failed on {request.node!r}: {answer.error}")
        return answer.paths

    async def identify(self, name: str, inputs: list[Input], path: str | None) -> list[str] | None:
        """Ask a node for the inputs' identities, or None. If it is away another is asked: they may share files."""

        def choose() -> Node | None:
            node = self._nodes.get(name)
            if node and not (node.lost or node.overdue):
                return node if node.session else None
            return next((other for other in self._nodes.values() if _is_heard(other) and not other.overdue), None)

        answer = await self._ask(choose, partial(Identify, inputs=inputs, path=path), IDENTIFY_SECONDS)
        return answer.identities if isinstance(answer, Identities) and len(answer.identities) == len(inputs) else None

    async def script(self, name: str, question: Callable[[str], Question]) -> bytes:
        def choose() -> Node | None:
            return node if (node := self._nodes.get(name)) and _is_heard(node) else None

        answer = await self._ask(choose, question, SCRIPT_SECONDS)
        if not isinstance(answer, WrittenScript):
            raise InputError(f"the script is written by {name}, which does not answer; see `benchfleet nodes`")
        if answer.error:
            raise InputError(f"{name} cannot write the script: {answer.error}")
        return answer.text

    async def erase(self, name: str, order: Erase) -> Answer | None:
        """None if the node has not finished in time. It goes on, and says so when it is asked again."""
        return await self._ask(lambda: self._nodes.get(name), lambda token: order, ERASE_SECONDS, order.token)

    def hear(self, answer: Answer) -> None:
        with contextlib.suppress(KeyError, asyncio.InvalidStateError):
            self._waiting[answer.token].set_result(answer)

    async def _ask(
        self, choose: Callable[[], Node | None], question: Callable[[str], Question], seconds: float, token: str = ""
    ) -> Answer | None:
        token, started = token or os.urandom(12).hex(), time.monotonic()
        answer = self._waiting[token] = asyncio.Future[Answer]()
        try:
            while not answer.done():
                node = choose()
                if time.monotonic() - started > (seconds if node else AWAIT_NODE_SECONDS):
                    return None
                if node:
                    self._gate.touch()
                    self._gate.core.context.order(node, question(token))
                await asyncio.wait([answer], timeout=ASK_AGAIN_SECONDS)
        finally:
            del self._waiting[token]
        return answer.result()


def _is_heard(node: Node) -> bool:
    return node.session is not None and not node.lost
