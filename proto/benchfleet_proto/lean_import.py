"""Importing nats-py without aiohttp, for our own processes. Libraries must not: it turns WebSockets off."""

import importlib
import sys


def import_nats() -> None:
    """nats-py imports aiohttp wherever that is installed, which doubles its import time and adds 10 MB."""
    if "aiohttp" in sys.modules:
        return
    sys.modules["aiohttp"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("nats")
    finally:
        del sys.modules["aiohttp"]
