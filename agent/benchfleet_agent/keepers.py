"""The agent's side of its keepers.

Each agent process starts a keeper of its own for new attempts. Those of earlier agents finish what they hold and
exit, so a restart and an upgrade are the same thing.
"""

import asyncio
import contextlib
import importlib.util
import json
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import structlog

from benchfleet_agent.keeper.layout import Layout
from benchfleet_agent.keeper.protocol import VERSION, Plan
from benchfleet_proto.errors import BenchfleetError
from benchfleet_proto.units import MIB

HELLO_SECONDS = 20.0
MAX_MESSAGE_BYTES = 16 * MIB
RESTART_SECONDS = 0.2

log = structlog.get_logger()


class Keeper:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.tokens: set[str] = set()
        """The attempts whose end this keeper has not yet reported."""
        self._reader = reader
        self._writer = writer
        self._unsent: list[bytes] = []
        self._last_plan: dict[str, object] = {}

    def start(self, plan: Plan, **details: object) -> None:
        """Hand an attempt over. No part of the plan may be changed afterwards."""
        last, self._last_plan = self._last_plan, dict(plan)
        changes = {name: value for name, value in plan.items() if last.get(name, last) is not value}
        self.tokens.add(plan["token"])
        self.send(type="start", plan=changes, **details)

    def send(self, **message: object) -> None:
        """Messages of one turn of the event loop leave together, since each write wakes the keeper."""
        try:
            line = msgspec.json.encode(message)
        except UnicodeEncodeError:
            line = json.dumps(message).encode()  # A path or a secret that is not UTF-8.
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent += line, b"\n"

    def _flush(self) -> None:
        if not self._writer.is_closing():
            self._writer.write(b"".join(self._unsent))
        self._unsent.clear()

    async def messages(self) -> AsyncIterator[dict[str, Any]]:
        """Yield the keeper's messages until it is gone, or `close` is called."""
        while message := await self._receive():
            yield message

    def close(self) -> None:
        self._writer.close()

    async def greet(self) -> bool:
        """Wait for the keeper's hello, which lists its attempts. Returns False if the keeper has just gone."""
        try:
            hello = await asyncio.wait_for(self._receive(), HELLO_SECONDS)
        except TimeoutError:
            raise BenchfleetError(
                "a keeper of running jobs does not answer; is it stopped, or its disk hung?"
            ) from None
        if not hello:
            self.close()
            return False
        if hello["version"] > VERSION:
            raise BenchfleetError("a newer benchfleet runs jobs here; let them finish, or use its --stop-jobs")
        self.tokens = set(hello["tokens"])
        return True

    async def _receive(self) -> dict[str, Any] | None:
        try:
            line = await self._reader.readuntil()
        except (OSError, asyncio.IncompleteReadError):
            return None
        # msgspec is quicker, but refuses the escapes that stand for bytes which are not UTF-8.
        message: dict[str, Any] = json.loads(line) if b"\\u" in line else msgspec.json.decode(line)
        return message


class Keepers:
    """This agent's keeper, which is started again whenever it dies, and those of earlier agents."""

    def __init__(
        self, hear: Callable[[dict[str, Any]], None], on_abandoned: Callable[[str], None], *, in_allocation: bool
    ) -> None:
        """`on_abandoned` is given the token of each attempt that a keeper held when it went.

        In a Slurm allocation no job may outlive the agent: the GPUs go to someone else, and where Slurm knows a job's
        processes only by their group, it does not find the keeper.
        """
        self._in_allocation = in_allocation
        self.own: Keeper | None = None
        self.own_is_ready = asyncio.Event()
        self._all: list[Keeper] = []
        self._hear = hear
        self._on_abandoned = on_abandoned

    def holding(self, token: str) -> Keeper | None:
        return next((keeper for keeper in self._all if token in keeper.tokens), None)

    async def find_earlier(self, layout: Layout) -> set[str]:
        """Connect to earlier agents' keepers, and return their attempts' tokens. `start` begins to listen to them."""
        self._all = await find_keepers(layout)
        return {token for keeper in self._all for token in keeper.tokens}

    async def start(self, layout: Layout, environment: dict[str, str], tasks: asyncio.TaskGroup) -> None:
        for keeper in self._all:
            tasks.create_task(self._follow(keeper))
        tasks.create_task(self._keep_own_running(layout, environment))
        await self.own_is_ready.wait()

    async def _keep_own_running(self, layout: Layout, environment: dict[str, str]) -> None:
        while True:
            keeper, process = await start_keeper(layout, environment)
            self._all.append(keeper)
            if self._in_allocation:
                keeper.send(type="end_with_agent")
            self.own = keeper
            self.own_is_ready.set()
            await self._follow(keeper)
            log.error("keeper_died", exit_code=await asyncio.to_thread(process.wait), attempts=len(keeper.tokens))
            await asyncio.sleep(RESTART_SECONDS)

    async def _follow(self, keeper: Keeper) -> None:
        """Pass on a keeper's messages until it dies or, if it is an earlier agent's, has no attempts left."""
        if keeper.tokens or keeper is self.own:
            async for message in keeper.messages():
                if message["type"] == "ended":
                    keeper.tokens.discard(message["token"])
                self._hear(message)
                if not (keeper.tokens or keeper is self.own):
                    break
        keeper.close()
        self._all.remove(keeper)
        if keeper is self.own:
            self.own = None
            self.own_is_ready.clear()
        for token in keeper.tokens:
            self._on_abandoned(token)


async def find_keepers(layout: Layout) -> list[Keeper]:
    keepers = []
    for name in os.listdir(layout.keepers):
        try:
            keeper = await _attach(_connect(layout, name))
        except (ConnectionError, FileNotFoundError):
            Path(layout.keepers, name).unlink(missing_ok=True)
            continue
        if await keeper.greet():
            keepers.append(keeper)
    return keepers


def _package_folders() -> list[str]:
    """Where the keeper finds what it imports, since it runs without `site`."""
    found = map(importlib.util.find_spec, ("benchfleet_agent", "benchfleet_proto", "hyperscan"))
    return list(dict.fromkeys(str(Path(spec.origin).absolute().parents[1]) for spec in found if spec and spec.origin))


async def start_keeper(layout: Layout, environment: dict[str, str]) -> tuple[Keeper, subprocess.Popen[bytes]]:
    """Start a keeper process and connect to it. `environment` is what its jobs inherit."""
    name = os.urandom(6).hex()
    program = Path(__file__).absolute().with_name("keeper") / "__main__.py"
    errors = f"{layout.root}/keeper.log"
    try:
        with socket.socket(socket.AF_UNIX) as listener, _short_path(layout, name) as path, open(errors, "ab") as file:
            listener.bind(path)
            listener.listen()
            # Connected first, so that the keeper never finds itself without an agent and exits.
            connection = _connect(layout, name)
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", program, layout.root, name, str(listener.fileno()), *_package_folders()],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                cwd="/",
                env=environment,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
    except OSError as error:
        raise BenchfleetError(f"cannot start the keeper in {layout.root}: {error.strerror}") from error
    keeper = await _attach(connection)
    if not await keeper.greet():
        raise BenchfleetError(f"the keeper did not start; see {errors}")
    return keeper, process


@contextlib.contextmanager
def _short_path(layout: Layout, name: str) -> Iterator[str]:
    """Give a short path to a keeper's socket. A socket's path holds 108 bytes, and the real one may be longer."""
    folder = os.open(layout.keepers, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{name}"
    finally:
        os.close(folder)


def _connect(layout: Layout, name: str) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as connection, _short_path(layout, name) as path:
        connection.connect(path)
        return connection.dup()


async def _attach(connection: socket.socket) -> Keeper:
    return Keeper(*await asyncio.open_unix_connection(sock=connection, limit=MAX_MESSAGE_BYTES))
