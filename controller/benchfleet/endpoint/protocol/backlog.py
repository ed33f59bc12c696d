"""Parsing answers a little in each turn of the event loop, so that a flood of them cannot hold up a request."""

import asyncio
import collections
import time
from collections.abc import Callable

from benchfleet_proto.units import KIB, MIB

SECONDS_A_TURN = 0.0002
SLICE_BYTES = 8 * KIB
MAX_WAITING_BYTES = 64 * MIB  # past this it all is parsed at once, and the server has to wait

Parse = Callable[[bytes, float], None]


class Backlog:
    """Bytes that have come, in order. They keep the time at which they came, so waiting here changes no figure."""

    def __init__(self) -> None:
        self._waiting: collections.deque[tuple[Parse, bytes, float]] = collections.deque()
        self._bytes = 0

    def add(self, parse: Parse, data: bytes, now: float) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._work)
        self._waiting.extend((parse, data[at : at + SLICE_BYTES], now) for at in range(0, len(data) or 1, SLICE_BYTES))
        self._bytes += len(data)

    def _work(self) -> None:
        until = time.perf_counter() + SECONDS_A_TURN
        try:
            while self._waiting:
                parse, data, now = self._waiting.popleft()
                self._bytes -= len(data)
                parse(data, now)
                if time.perf_counter() >= until and self._bytes <= MAX_WAITING_BYTES:
                    break
        finally:
            if self._waiting:
                asyncio.get_running_loop().call_soon(self._work)
