"""ssh tunnels that carry the broker to hosts which cannot reach it.

A tunnel is a background ssh with a control socket, so the one for which a person typed a password can be watched
later. The agent speaks TLS through it, so whoever else takes its port on the host learns nothing.
"""

import asyncio
import contextlib
import hashlib
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from benchfleet.local.daemon import Daemon
from benchfleet.local.members import Member, Members, editing_members, members_file, read_members
from benchfleet.local.ssh import Prompts, SshError, ended_on_error, ssh_command, ssh_program
from benchfleet.plumbing.private_files import locked, private_folder
from benchfleet_proto.errors import BenchfleetError

PORTS_FOR_A_SERVER = 3
"""After a drop, the host's sshd may hold the old port for minutes, so the agent knows of spare ones."""
COMMAND_SECONDS = 120
POLL_SECONDS = 0.1
SSH_VARIABLES = ("PATH", "SSH_AUTH_SOCK", "KRB5CCNAME")


class Tunnel:
    def __init__(self, folder: Path, node: str) -> None:
        self._folder = folder / "run"
        # A socket's path holds 108 bytes, so ssh runs in the folder and is given only this short name.
        self._name = f"tunnel-{hashlib.blake2b(node.encode(), digest_size=8).hexdigest()}"

    async def open(self, member: Member, servers: Sequence[str], prompts: Prompts) -> bool:
        """Log in, unless its ssh still runs, and have the host listen for each server. True if ssh prompted."""
        was_prompted = False
        async with self._turn():
            if not await self._is_open():
                (self._folder / self._name).unlink(missing_ok=True)
                was_prompted = await prompts.log_in(lambda may_prompt: self._log_in(member.destination, may_prompt))
            for number, server in enumerate(servers):
                for port in member.tunnel_ports[number :: len(servers)]:
                    if await asyncio.to_thread(self._control, "forward", f"-R127.0.0.1:{port}:{server}"):
                        break
                else:
                    await asyncio.to_thread(self.close)
                    raise BenchfleetError("its sshd refuses to forward a port")
        return was_prompted

    def close(self) -> None:
        if (self._folder / self._name).exists():
            self._control("exit")
            (self._folder / self._name).unlink(missing_ok=True)

    async def _is_open(self) -> bool:
        try:
            _, writer = await self._connect()
        except OSError:
            return False
        writer.close()
        return True

    async def wait_until_closed(self) -> None:
        with contextlib.suppress(OSError):
            reader, writer = await self._connect()
            with contextlib.closing(writer):
                await reader.read()

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Keep `add` and the supervisor from opening it at once: the second ssh would run on with no socket."""
        with contextlib.ExitStack() as held:
            while True:
                with contextlib.suppress(BlockingIOError):
                    held.enter_context(locked(private_folder(self._folder) / f"{self._name}.lock", wait=False))
                    break
                await asyncio.sleep(POLL_SECONDS)
            yield

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        folder = os.open(self._folder, os.O_PATH)
        try:
            return await asyncio.open_unix_connection(f"/proc/self/fd/{folder}/{self._name}")
        finally:
            os.close(folder)

    async def _log_in(self, destination: str, may_prompt: bool) -> bool:
        flags = ["-f", "-N", "-oControlMaster=yes", "-oControlPersist=no", f"-S{self._name}"]
        path = self._folder / f"{self._name}.log"
        # A file, as the ssh that goes into the background would keep a pipe open.
        with path.open("wb") as errors:
            process = await asyncio.create_subprocess_exec(
                *ssh_command(destination, *flags, prompts=may_prompt),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                cwd=self._folder,
                start_new_session=not may_prompt,
            )
        with contextlib.suppress(TimeoutError):
            async with ended_on_error(process), asyncio.timeout(None if may_prompt else COMMAND_SECONDS):
                await process.wait()
        if process.returncode:
            raise SshError(destination, path.read_text(errors="replace"))
        return may_prompt

    def _control(self, order: str, *flags: str) -> bool:
        # With no configuration, or the forwards in the user's own would be asked for too.
        command = [ssh_program(), "-F/dev/null", f"-S{self._name}", f"-O{order}", *flags, "host"]
        try:
            subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                cwd=self._folder,
                timeout=COMMAND_SECONDS,
                check=True,
            )
        except (OSError, subprocess.SubprocessError):
            return False
        return True


def supervise(folder: Path, servers: Sequence[str]) -> None:
    """Run the process that keeps the folder's tunnels open, if it has any, and else stop it."""
    if not members_file(folder).exists():
        return
    with editing_members(folder) as members:
        members.ssh_environment |= {name: os.environ[name] for name in SSH_VARIABLES if name in os.environ}
        if members.servers != list(servers):
            members.servers = list(servers)
            _close_all(folder, members)
    supervisor = Daemon(folder, "tunnels")
    with locked(private_folder(folder / "run") / "tunnels.lock"):
        if not any(member.tunnel_ports for member in members.nodes.values()):
            supervisor.stop()
        elif not supervisor.pid():
            private_folder(folder / "logs")
            supervisor.start([sys.executable, "-P", "-m", "benchfleet.local.tunnel_supervisor", folder])


def close_tunnels(folder: Path) -> bool:
    """Stop the supervisor, and every tunnel. Returns True if it ran."""
    was_running = Daemon(folder, "tunnels").stop()
    _close_all(folder, read_members(folder))
    return was_running


def _close_all(folder: Path, members: Members) -> None:
    for node in members.nodes:
        Tunnel(folder, node).close()
