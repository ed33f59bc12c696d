"""Appending many messages at once. A request for each would cost a task, a future and a timer each."""

import asyncio
from collections.abc import Sequence

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.errors import NoRespondersError

from benchfleet.bus import jetstream


class Appender:
    """Not to be used again after it has raised, since late answers could be taken for those of the next batch."""

    def __init__(self, nats: Client) -> None:
        self._nats = nats
        self._inbox = ""
        self._answers: list[bytes] = []
        self._expected = 0
        self._complete = asyncio.Event()

    async def append_all(self, messages: Sequence[tuple[str, bytes, dict[str, str]]]) -> None:
        """Subjects, bodies and headers. Returns once every one is stored."""
        if not self._inbox:
            self._inbox = (await self._nats.subscribe(self._nats.new_inbox(), cb=self._receive)).subject
        self._answers, self._expected = [], len(messages)
        self._complete.clear()
        async with asyncio.timeout(jetstream.CALL_SECONDS):
            for subject, body, headers in messages:
                await self._nats.publish(subject, body, self._inbox, headers)
            if messages:
                await self._complete.wait()
        for answer in self._answers:
            if not answer:
                raise NoRespondersError
            jetstream.checked(answer)

    async def _receive(self, message: Msg) -> None:
        self._answers.append(message.data)
        if len(self._answers) == self._expected:
            self._complete.set()
