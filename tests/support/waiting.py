"""Waiting on conditions."""

import asyncio
import inspect
import time

DEADLINE_SECONDS = 30
POLL_SECONDS = 0.02


def until(condition, timeout=DEADLINE_SECONDS):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {inspect.getsource(condition).strip()}"
        time.sleep(POLL_SECONDS)
    return value


async def eventually(condition, timeout=DEADLINE_SECONDS):
    """`until`, for tests that run on an event loop."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(POLL_SECONDS)
    return value
