"""Posting events to a webhook, beside the scheduler, which never waits for it.

The journal holds each event until it is done here, so what one controller leaves unsent, the next one posts.

The URL is a secret, and aiohttp's errors quote it. So only their kind is ever logged.
"""

import asyncio
import contextlib
import ipaddress
import os
import time
from collections import deque
from collections.abc import Collection, Iterable
from http import HTTPStatus
from typing import NamedTuple

import aiohttp
import structlog
from yarl import URL

from benchfleet.server.monitoring.messages import NODE_EVENTS, digest_of, message_of
from benchfleet_proto.api import Event
from benchfleet_proto.errors import InputError

MAX_QUEUED = 1000
GIVE_UP_SECONDS = 600.0
"""How long after its event a message is still tried again."""
POST_SECONDS = 10.0
FIRST_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 30.0
SINGLY_PER_MINUTE = 3
DIGEST_SECONDS = 15.0
"""Past that many events of one kind about nodes, the rest are gathered for this long, and sent as one message."""
LAST_SECONDS = 2.0
"""How long a controller that stops waits for what is unsent."""

log = structlog.get_logger()


class _Failure(NamedTuple):
    why: str
    may_pass: bool = True
    retry_after: float = 0.0


class Webhook:
    EVENTS = frozenset(["submission.finished", *NODE_EVENTS])

    def __init__(self, url: str) -> None:
        self._url = _checked(url)
        self._queue: deque[tuple[list[Event], float]] = deque()
        """The events of each unsent message, and when to give it up."""
        self._dropped = 0
        self._sent_singly = {kind: deque[float](maxlen=SINGLY_PER_MINUTE) for kind in NODE_EVENTS}
        self._gathered: dict[str, list[Event]] = {}
        self._unsent: set[Event] = set()
        self.done: set[Event] = set()
        """Those that were posted or given up, until the journal says so."""
        self._wake, self._more_are_done, self._idle = asyncio.Event(), asyncio.Event(), asyncio.Event()

    def note(self, events: Iterable[Event]) -> None:
        """Queue those of the events that it does not have yet. It returns at once."""
        for event in events:
            if event not in self._unsent and event not in self.done:
                self._unsent.add(event)
                if event.event in NODE_EVENTS:
                    self._note_hardware(event)
                else:
                    self._enqueue([event])

    def take_over(self, due: Collection[Event]) -> None:
        """Go on with just these events. Another controller has dealt with the rest, or will."""
        self._unsent.intersection_update(due)
        self.done.intersection_update(due)
        self.note(due)

    def forget(self, event: Event) -> None:
        self.done.discard(event)
        if not (self._unsent or self.done):
            self._idle.set()

    async def until_more_are_done(self) -> None:
        await self._more_are_done.wait()
        self._more_are_done.clear()

    async def run(self) -> None:
        timeout = aiohttp.ClientTimeout(total=POST_SECONDS)
        # A proxy from the environment could not reach this host's loopback.
        async with aiohttp.ClientSession(timeout=timeout, trust_env=not _is_loopback(self._url)) as session:
            while True:
                while self._queue:
                    events, deadline = self._queue.popleft()
                    await self._deliver(session, events, deadline)
                    self._close(events)
                    if self._dropped:
                        log.warning("notify_failed", why=f"the queue was full, and {self._dropped} were dropped")
                        self._dropped = 0
                await self._wake.wait()
                self._wake.clear()

    async def finish(self) -> None:
        """Give what is unsent a last chance, and the journal time to note it. `run` must still be running."""
        for kind in list(self._gathered):
            self._send_digest(kind)
        if self._unsent or self.done:
            self._idle.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), LAST_SECONDS)

    def _note_hardware(self, event: Event) -> None:
        kind, recent, now = event.event, self._sent_singly[event.event], time.monotonic()
        if kind not in self._gathered and (len(recent) < SINGLY_PER_MINUTE or now - recent[0] > 60):
            recent.append(now)
            self._enqueue([event])
            return
        if kind not in self._gathered:
            asyncio.get_running_loop().call_later(DIGEST_SECONDS, self._send_digest, kind)
        self._gathered.setdefault(kind, []).append(event)

    def _send_digest(self, kind: str) -> None:
        if gathered := self._gathered.pop(kind, None):
            self._enqueue(gathered)

    def _enqueue(self, events: list[Event]) -> None:
        if len(self._queue) == MAX_QUEUED:
            self._dropped += 1
            self._close(self._queue.popleft()[0])
        self._queue.append((events, time.monotonic() + GIVE_UP_SECONDS))
        self._wake.set()

    def _close(self, events: list[Event]) -> None:
        self.done |= self._unsent.intersection(events)
        self._unsent.difference_update(events)
        self._more_are_done.set()

    async def _deliver(self, session: aiohttp.ClientSession, events: list[Event], deadline: float) -> None:
        body, backoff = digest_of(events) if len(events) > 1 else message_of(events[0]), FIRST_BACKOFF_SECONDS
        while not self._unsent.isdisjoint(events) and (failure := await self._post(session, body)):
            pause = max(backoff, failure.retry_after)
            if not failure.may_pass or time.monotonic() + pause > deadline:
                log.warning("notify_failed", about=events[0].event, why=failure.why)
                return
            if backoff == FIRST_BACKOFF_SECONDS:
                log.info("notify_delayed", about=events[0].event, why=failure.why)
            await asyncio.sleep(pause)
            backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)

    async def _post(self, session: aiohttp.ClientSession, body: bytes) -> _Failure | None:
        headers = {"Content-Type": "application/json"}
        try:
            # A redirect would turn the POST into a GET, or send the message to a host that nobody chose.
            async with session.post(self._url, data=body, headers=headers, allow_redirects=False) as response:
                status, wait = response.status, response.headers.get("Retry-After", "")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return _Failure(_kind_of(error))
        if status < HTTPStatus.MULTIPLE_CHOICES:
            return None
        is_transient = status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        may_pass = is_transient or status >= HTTPStatus.INTERNAL_SERVER_ERROR
        return _Failure(f"the webhook answered {status}", may_pass, float(wait) if wait.isdecimal() else 0.0)


def _checked(text: str) -> URL:
    with contextlib.suppress(ValueError):
        url = URL(text.strip())
        if url.scheme in ("http", "https") and url.host and url.port and " " not in url.host:
            return url
    raise InputError("--notify needs a URL that starts with https:// or http://, and names a host")


def _is_loopback(url: URL) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(url.host or "").is_loopback
    return url.host == "localhost"


def _kind_of(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer within {POST_SECONDS:g} s"
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed; is the webhook's certificate trusted here?"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else "its host's name cannot be resolved"
    return type(error).__name__
