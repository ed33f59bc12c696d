"""Asking a node which of its paths match a matrix's glob."""

import asyncio
import contextlib
import os
import time

from benchfleet.scheduler.fleet import Node, is_named
from benchfleet.service.gate import Gate
from benchfleet_proto import api
from benchfleet_proto.errors import InputError
from benchfleet_proto.messages import ExpandGlob, GlobResult

AWAIT_NODE_SECONDS = 5.0
"""A node is not heard in the first moments after a restart."""
ANSWER_SECONDS = 70.0
ASK_AGAIN_SECONDS = 1.0


class Globs:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._waiting: dict[str, asyncio.Future[GlobResult]] = {}

    async def expand(self, request: api.Glob) -> list[str]:
        token, started = os.urandom(12).hex(), time.monotonic()
        answer = self._waiting[token] = asyncio.Future[GlobResult]()
        try:
            while not answer.done():
                node, waited = self._choose(request.node), time.monotonic() - started
                if waited > (ANSWER_SECONDS if node else AWAIT_NODE_SECONDS):
                    raise InputError(
                        f"the glob {request.pattern!r} is expanded on {request.node!r}, and no such node answers; "
                        "see `benchfleet nodes`"
                    )
                if node:
                    self._gate.touch()
                    self._gate.core.context.order(node, ExpandGlob(token, request.pattern))
                await asyncio.wait([answer], timeout=ASK_AGAIN_SECONDS)
        finally:
            del self._waiting[token]
        if error := answer.result().error:
            raise InputError(f"the glob {request.pattern!r} failed on {request.node!r}: {error}")
        return answer.result().paths

    def hear(self, result: GlobResult) -> None:
        with contextlib.suppress(KeyError, asyncio.InvalidStateError):
            self._waiting[result.token].set_result(result)

    def _choose(self, pattern: str) -> Node | None:
        nodes = self._gate.core.state.fleet.nodes
        matches = (nodes[name] for name in sorted(nodes) if is_named(name, (pattern,)))
        return next((node for node in matches if node.session and not node.lost), None)
