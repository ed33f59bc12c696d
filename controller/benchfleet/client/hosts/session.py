"""One login to a host, over which the program in `on_host` is sent and then called. Nothing secret is an argument."""

import asyncio
import contextlib
import importlib
import inspect
import json
import os
import shlex
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO, TypeVar

import msgspec

from benchfleet.local.ssh import Prompts, SshError, ended_on_error, ssh_command
from benchfleet_proto.errors import BenchfleetError

LOGIN_SECONDS = 120
CALL_SECONDS = 600
"""How long a host may take over one call, or over one piece of an install. A hung home folder would take for ever."""
CLOSE_SECONDS = 5
SSH_FAILED = 255
CHUNK_BYTES = 2**20
NEWEST_MINOR_VERSION = 20

_MARK = "@benchfleet"
_MODULES = (
    "benchfleet_proto.errors",
    "benchfleet.plumbing.private_files",
    "benchfleet.local.detach",
    *(f"benchfleet.client.hosts.on_host.{name}" for name in ("installs", "routes", "service", "calls")),
)
_BOOTSTRAP = f"""
import json, sys, types
print("\\n{_MARK}", "{{}}", flush=True)
sources, folder = json.loads(sys.stdin.buffer.readline())
for name, source in sources.items():
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, name, "exec"), vars(module))
module.serve("{_MARK}", folder)
"""
# It is one compound command, so the shell has read all of it before Python reads on from the same input.
_FIND_PYTHON = """{{
fits() {{ "$1" -I -c 'import ssl, sys; sys.exit(sys.version_info < (3, 11))' </dev/null >/dev/null 2>&1; }}
system=$(uname -s 2>/dev/null)
[ "${{system:-Linux}}" = Linux ] || {{ printf '\\n{mark} system %s\\n' "$system"; exit; }}
for python in {candidates}; do fits "$python" && exec "$python" -I -c {bootstrap}; done
for python in "$HOME"/*conda*/bin/python3 "$HOME"/miniforge3/bin/python3 /opt/conda/bin/python3 \\
    "$HOME"/.pyenv/versions/*/bin/python3 "$HOME"/.local/share/uv/python/*/bin/python3 ""; do
    fits "$python" && break
done
printf '\\n{mark} python %s\\n' "$python"
exit
}}
"""

T = TypeVar("T")


class Survey(msgspec.Struct, frozen=True):
    root: str
    """The folder that holds the installs, and a folder for each node."""
    python: str
    version: str
    """Python's, such as 3.12."""
    extension: str
    """The suffix of the compiled modules that this Python loads."""
    machine: str
    glibc: str
    name: str
    client_address: str
    """The two ends of the ssh connection, as the host sees them."""
    own_address: str


class Session:
    survey: Survey

    def __init__(self, destination: str | None, process: asyncio.subprocess.Process, errors: IO[bytes]) -> None:
        assert process.stdin and process.stdout
        self._destination, self._process, self._errors = destination, process, errors
        self._input, self._output = process.stdin, process.stdout

    async def call(self, call: str, answer: type[T], attachment: Path | None = None, /, **arguments: object) -> T:
        """Call a method of `on_host.calls.Host`. It gets the attachment's size as `attached`, and reads it itself."""
        if attachment:
            arguments["attached"] = attachment.stat().st_size
        try:
            await self._send(json.dumps({"call": call, "arguments": arguments}).encode() + b"\n")
            if attachment:
                with attachment.open("rb") as file:
                    while chunk := file.read(CHUNK_BYTES):
                        await self._send(chunk)
            async with asyncio.timeout(CALL_SECONDS):
                reply = json.loads(await self._receive())
        except TimeoutError:
            raise BenchfleetError(f"it has not answered for {CALL_SECONDS} s; check its disks and its load") from None
        if "problem" in reply:
            raise BenchfleetError(reply["problem"])
        return msgspec.convert(reply["value"], answer)

    async def begin(self, python: str | None, seconds: float | None) -> None:
        """Wait for the login, and start Python there: if it can, the minor version that runs here."""
        minors = [sys.version_info.minor, *range(11, NEWEST_MINOR_VERSION + 1)]
        candidates = [_shell_path(python)] if python else [*(f"python3.{n}" for n in minors), "python3", "python"]
        script = _FIND_PYTHON.format(mark=_MARK, candidates=" ".join(candidates), bootstrap=shlex.quote(_BOOTSTRAP))
        try:
            async with asyncio.timeout(seconds):
                await self._send(os.fsencode(script))
                kind, _, found = (await self._receive()).partition(" ")
        except TimeoutError:
            raise BenchfleetError(f"its login takes over {seconds} s; check `ssh {self._destination} true`") from None
        if kind == "system":
            raise BenchfleetError(f"it runs {found}, and the agent needs Linux")
        if kind == "python":
            lack = f"{python} is no Python 3.11 or later" if python else "its PATH has no Python 3.11 or later"
            fix = (
                f"try --python {found}" if found else "install one there (conda or uv needs no root), and give --python"
            )
            raise BenchfleetError(f"{lack}; {fix}")

    async def load(self, folder: str | None) -> None:
        sources = {name: inspect.getsource(importlib.import_module(name)) for name in _MODULES}
        await self._send(json.dumps([sources, folder]).encode() + b"\n")
        self.survey = await self.call("survey", Survey)

    async def close(self) -> None:
        self._input.close()
        with contextlib.suppress(TimeoutError):
            async with ended_on_error(self._process), asyncio.timeout(CLOSE_SECONDS):
                await self._process.wait()

    async def _send(self, data: bytes) -> None:
        # If the other end has gone, `_receive` says why.
        with contextlib.suppress(ConnectionError):
            if not self._input.is_closing():
                self._input.write(data)
                async with asyncio.timeout(CALL_SECONDS):
                    await self._input.drain()

    async def _receive(self) -> str:
        while True:
            with contextlib.suppress(ValueError):  # A very long line, from a script of the login.
                if not (line := (await self._output.readline()).decode(errors="replace")):
                    break
                if line.startswith(_MARK):
                    return line.removeprefix(_MARK).strip()
        await self._process.wait()
        self._errors.seek(0)
        errors = self._errors.read().decode(errors="replace")
        if self._destination:
            if self._process.returncode == SSH_FAILED:
                raise SshError(self._destination, errors)
            cause = errors.strip().rpartition("\n")[2][:300] or f"exit status {self._process.returncode}"
            raise BenchfleetError(f"its shell ended ({cause}); check that `ssh {self._destination} sh` gives one")
        raise BenchfleetError(f"the installer failed: {errors.strip()[-300:]}")


@contextlib.asynccontextmanager
async def open_session(
    destination: str | None, prompts: Prompts | None = None, *, python: str | None = None, folder: str | None = None
) -> AsyncIterator[Session]:
    """Log in to an ssh destination, or with None use this machine. `folder` replaces the usual root folder."""
    with tempfile.TemporaryFile() as errors:

        async def attempt(may_prompt: bool) -> Session:
            errors.seek(0)
            errors.truncate()
            # A connection that the user's configuration shares is used, but none is left behind.
            login = ssh_command(destination, "-oControlMaster=no", prompts=may_prompt) if destination else []
            pipe = asyncio.subprocess.PIPE
            # With no terminal, the ssh for a jump host cannot prompt either.
            process = await asyncio.create_subprocess_exec(
                *login, "/bin/sh", stdin=pipe, stdout=pipe, stderr=errors, start_new_session=not may_prompt
            )
            session = Session(destination, process, errors)
            async with ended_on_error(process):
                await session.begin(
                    python if destination else python or sys.executable, None if may_prompt else LOGIN_SECONDS
                )
            return session

        session = await (prompts or Prompts()).log_in(attempt)
        try:
            await session.load(folder)
            yield session
        finally:
            await session.close()


def _shell_path(path: str) -> str:
    return '"$HOME"' + shlex.quote(path[1:]) if path.startswith("~/") else shlex.quote(path)
