"""Running the system's ssh, and saying what its failures mean."""

import asyncio
import contextlib
import os
import re
import shutil
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from benchfleet_proto.errors import BenchfleetError, InputError

CONNECT_SECONDS = 20
ALIVE_SECONDS = 5
"""How often ssh asks a quiet host whether it lives. It gives up after three questions."""
LOGINS_AT_ONCE = 8
"""Hosts may share a jump host, and an sshd begins to refuse when ten logins are under way."""

_OPTIONS = {
    # What a user's configuration may set for their own logins, and would break or endanger ours.
    "ClearAllForwardings": "yes",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "RemoteCommand": "none",
    "RequestTTY": "no",
    "LogLevel": "ERROR",
    "ServerAliveInterval": ALIVE_SECONDS,
    "ServerAliveCountMax": 3,
}
_NEEDS_A_PERSON = re.compile("Permission denied|Host key verification failed")
_FIXES = {
    "REMOTE HOST IDENTIFICATION HAS CHANGED": "its host key has changed: run `ssh {0}`, which says what to do",
    "Host key verification failed": "run `ssh {0}` once, to check and accept its host key",
    "Permission denied": "check the user name, and give it your key with `ssh-copy-id {0}`",
    "Could not resolve": "check the name, or give it a HostName in ~/.ssh/config",
}

T = TypeVar("T")


class SshError(BenchfleetError):
    """ssh did not get into a host, or lost it."""

    def __init__(self, destination: str, output: str) -> None:
        fix = next((fix for sign, fix in _FIXES.items() if sign in output), "check that `ssh {0}` works")
        lines = [line for line in output.strip().splitlines() if not line.startswith("Connection closed by UNKNOWN")]
        cause = lines[-1].removeprefix("ssh: ").rstrip(". ")[:300] if lines else "no answer"
        super().__init__(f"ssh failed ({cause}); {fix.format(destination)}")
        self.needs_a_person = bool(_NEEDS_A_PERSON.search(output)) and "HAS CHANGED" not in output


def ssh_program() -> str:
    if not (path := shutil.which("ssh")):
        raise InputError("ssh is not installed here; install OpenSSH's client (openssh-client)")
    return os.path.abspath(path)


def ssh_command(destination: str, *flags: str, prompts: bool) -> list[str]:
    """The words that log in to a host. Without `prompts`, ssh fails where it would ask for anything."""
    options = _OPTIONS if prompts else _OPTIONS | {"BatchMode": "yes", "ConnectTimeout": CONNECT_SECONDS}
    return [ssh_program(), *(f"-o{name}={value}" for name, value in options.items()), *flags, "--", destination]


class Prompts:
    """Paces logins. ssh may ask for a password, or about a host key, for one host at a time, if a person can answer."""

    def __init__(self, *, allowed: bool = True) -> None:
        self._allowed = allowed and (os.isatty(0) or "SSH_ASKPASS_REQUIRE" in os.environ)
        self._turn = asyncio.Lock()
        self._turns = asyncio.Semaphore(LOGINS_AT_ONCE)

    async def log_in(self, attempt: Callable[[bool], Awaitable[T]]) -> T:
        """Call `attempt(False)`, which must not prompt. If that fails for want of a person, call `attempt(True)`."""
        try:
            async with self._turns:
                return await attempt(False)
        except SshError as error:
            if not (self._allowed and error.needs_a_person):
                raise
        async with self._turn:
            return await attempt(True)


@contextlib.asynccontextmanager
async def ended_on_error(process: asyncio.subprocess.Process) -> AsyncIterator[None]:
    try:
        yield
    except BaseException:
        # Not `terminate`, which reaps a process that has just ended, so that asyncio prints a warning.
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGTERM)
        await process.wait()
        raise
