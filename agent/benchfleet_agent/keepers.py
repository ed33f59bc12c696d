"""The agent's side of its keepers.

Each agent process starts a keeper of its own for new attempts. Those of earlier agents finish what they hold and
exit, so a restart and an upgrade are the same thing.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import msgspec

from benchfleet_agent.attempt import Record, log_size
from benchfleet_agent.keeper import cgroups, processes
from benchfleet_agent.keeper.host import as_user
from benchfleet_agent.keeper.layout import Layout
from benchfleet_agent.keeper.protocol import VERSION, Outcome, StepOutcome, User
from benchfleet_agent.keeper.sweep import WRAPPER_KILL_SECONDS
from benchfleet_proto.errors import BenchfleetError
from benchfleet_proto.units import MIB

HELLO_SECONDS = 20.0
MAX_MESSAGE_BYTES = 16 * MIB


class Keeper:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.tokens: set[str] = set()
        """The attempts whose end it has yet to tell."""
        self._reader = reader
        self._writer = writer

    def send(self, **message: object) -> None:
        try:
            line = msgspec.json.encode(message)
        except UnicodeEncodeError:
            line = json.dumps(message).encode()  # A path or a secret that is not UTF-8.
        if not self._writer.is_closing():
            self._writer.write(line + b"\n")

    async def messages(self) -> AsyncIterator[dict[str, Any]]:
        """Until the keeper is gone, or `close` is called."""
        while message := await self._receive():
            yield message

    def close(self) -> None:
        self._writer.close()

    async def greet(self) -> bool:
        """False if the keeper has just gone."""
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
            message: dict[str, Any] = json.loads(await self._reader.readuntil())
        except (OSError, asyncio.IncompleteReadError):
            return None
        return message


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


async def start_keeper(layout: Layout, environment: dict[str, str]) -> tuple[Keeper, subprocess.Popen[bytes]]:
    """`environment` is what its jobs inherit."""
    name = os.urandom(6).hex()
    program = Path(__file__).absolute().with_name("keeper") / "__main__.py"
    errors = f"{layout.root}/keeper.log"
    try:
        with socket.socket(socket.AF_UNIX) as listener, _short_path(layout, name) as path, open(errors, "ab") as log:
            listener.bind(path)
            listener.listen()
            # Connected first, so that the keeper never finds itself without an agent and exits.
            connection = _connect(layout, name)
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", program, layout.root, name, str(listener.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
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


def end_orphan(layout: Layout, record: Record, user: User | None, environment: dict[str, str]) -> Outcome:
    """Kill what is left of an attempt whose keeper died, and record that. It blocks."""
    token, spec = record.assignment.token, record.assignment.spec
    marks = range(record.mark, record.mark + len(spec.steps))
    if record.wrapper:
        with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
            subprocess.run(
                processes.kill_command(record.wrapper, marks),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment | record.assignment.origin.search_env,
                timeout=WRAPPER_KILL_SECONDS,
                **as_user(user),
            )
    tree = cgroups.Cgroups(cgroups.own_cgroup())
    cgroup = tree.path(str(record.mark)) if tree.delegated else None
    family = processes.Family(marks, wrapped=bool(record.wrapper))
    deadline = time.monotonic() + processes.UNKILLABLE_SECONDS
    while (pids := family.alive(None, cgroups.members(cgroup) if cgroup else ())) and time.monotonic() < deadline:
        processes.send_signal(pids, signal.SIGKILL)
        time.sleep(0.05)
    if cgroup:
        cgroups.remove(cgroup)
    steps = [_unknown_step(step.name, log_size(layout, token, index)) for index, step in enumerate(spec.steps)]
    detail = "the node restarted, or its keeper process died"
    outcome: Outcome = {"steps": steps, "stop": "lost", "detail": detail, "survivors": bool(pids)}
    with contextlib.suppress(OSError):
        layout.save_outcome(token, outcome)
    return outcome


def _unknown_step(name: str, log_bytes: int) -> StepOutcome:
    return {
        "name": name,
        "state": "stopped" if log_bytes else "not_run",
        "exit_code": None,
        "seconds": 0.0,
        "peak_memory": None,
        "log_bytes": log_bytes,
        "dropped_bytes": 0,
    }


@contextlib.contextmanager
def _short_path(layout: Layout, name: str) -> Iterator[str]:
    """A socket's path holds 108 bytes, which a state folder's may well exceed."""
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
