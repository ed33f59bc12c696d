"""What the other end of the connection may ask for: a line of JSON for each call, and one for each answer."""

import contextlib
import errno
import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

from benchfleet.client.hosts.on_host.installs import claim, python_of, release, unpack
from benchfleet.client.hosts.on_host.routes import free_ports, reachable
from benchfleet.client.hosts.on_host.service import Service
from benchfleet.plumbing.private_files import locked, private_folder, write_private
from benchfleet_proto.errors import BenchfleetError

CONNECT_SECONDS = 120
"""How long a new agent gets to connect. A sick GPU's driver can delay it."""
COMMAND_SECONDS = 120
POLL_SECONDS = 0.05
CHUNK_BYTES = 2**20
_AGENT = ("-I", "-m", "benchfleet_agent.main")
_CHECK_SETTINGS = """
import sys
from benchfleet_agent.config import check_config, parse_arguments
try:
    config = check_config(parse_arguments(sys.argv[1:]))
except Exception as error:
    sys.exit(str(error).partition("\\n")[0])
print(config.address or "")
"""
_USERS_OWN = ("kept", "scratch", "secrets")
"""The parts of an agent's state that may hold the only copy of something."""


class Host:
    """The calls. A `holder` is a folder two levels below the root, such as a node's: `CLUSTER/NODE`."""

    def __init__(self, folder: str | None) -> None:
        state = Path(os.environ.get("XDG_STATE_HOME", ""))
        default = (state if state.is_absolute() else Path.home() / ".local" / "state") / "benchfleet-agents"
        self.root = Path(os.path.abspath(os.path.expanduser(folder or default)))

    def survey(self) -> dict[str, object]:
        client, _, server, *_ = [*os.environ.get("SSH_CONNECTION", "").split(), "", "", ""]
        return {
            "root": str(self.root),
            "python": os.path.realpath(sys.executable),
            "version": f"{sys.version_info.major}.{sys.version_info.minor}",
            "extension": sysconfig.get_config_var("EXT_SUFFIX"),
            "machine": platform.machine(),
            "glibc": platform.libc_ver()[1],
            "name": os.uname().nodename,
            "client_address": client,
            "own_address": server,
        }

    def reachable(self, urls: list[str], ca: str) -> list[str]:
        return reachable(urls, ca)

    def free_ports(self, count: int) -> list[int]:
        return free_ports(count)

    def is_running(self, holder: str) -> bool:
        return Service(self.root / holder).is_running()

    def claim(self, holder: str, name: str, size: int) -> bool:
        return claim(self.root, self._folder(holder), name, size)

    def unpack(self, name: str, modules: list[str], attached: int) -> str:
        with tempfile.TemporaryFile(dir=self.root) as archive:
            try:
                while attached and (chunk := sys.stdin.buffer.read(min(attached, CHUNK_BYTES))):
                    attached -= len(chunk)
                    archive.write(chunk)
            finally:
                # After a full disk too, or the rest would be taken for the next call.
                while attached and (chunk := sys.stdin.buffer.read(min(attached, CHUNK_BYTES))):
                    attached -= len(chunk)
            archive.seek(0)
            return unpack(self.root, name, archive, modules)

    def start(self, holder: str, name: str, credentials: str, flags: list[str], address: str | None) -> bool:
        """Start the node's agent from this install, and wait until it has connected. True if it is a user unit."""
        folder = self._folder(holder)
        python, service = str(python_of(self.root, name)), Service(folder)
        creds, settings = folder / "creds.toml", folder / "agent.toml"
        with locked(folder / "lock"):
            write_private(creds, credentials)
            flags = [f"--node={folder.name}", f"--creds={creds}", f"--state-dir={folder / 'state'}", "--remote", *flags]
            if settings.exists():
                flags.insert(0, f"--config={settings}")
            # Before the agent that runs is stopped, so that a bad setting costs nothing.
            if not _run([python, "-I", "-c", _CHECK_SETTINGS, *flags], "its agent's settings are wrong") and address:
                flags.append(f"--address={address}")
            command, record = [python, *_AGENT, *flags], folder / "command.json"
            earlier = json.loads(record.read_bytes()) if record.exists() and service.is_running() else None
            try:
                is_unit = _start(service, command)
            except BenchfleetError as error:
                if not earlier:
                    raise
                # Its jobs would be given up if the node stayed silent.
                _start(service, earlier)
                raise BenchfleetError(f"{error}; the earlier agent runs again") from error
            write_private(record, json.dumps(command))
            release(self.root, folder, keep=name)
        return is_unit

    def uninstall(self, holder: str) -> str:
        """Stop the agent and its jobs, and delete its files. Returns the folder if it still holds the user's own."""
        folder = self.root / holder
        if not folder.exists():
            return ""
        Service(folder).stop()
        claims = (folder / "installs").read_text().split() if (folder / "installs").exists() else []
        if pythons := [python for name in claims if (python := python_of(self.root, name)).exists()]:
            _run([str(pythons[0]), *_AGENT, f"--state-dir={folder / 'state'}", "--stop-jobs"], "its jobs may still run")
        release(self.root, folder, keep=None)
        for path in [*folder.glob("state/*"), *folder.iterdir()]:
            if path.name in (*_USERS_OWN, "state", "agent.toml"):
                with contextlib.suppress(OSError):
                    path.rmdir()
            elif path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()
        for path in (folder, folder.parent, self.root / "installs", self.root):
            with contextlib.suppress(OSError):
                path.rmdir()
        return str(folder) if folder.exists() else ""

    def _folder(self, holder: str) -> Path:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.root.stat().st_uid != os.geteuid():
            raise BenchfleetError(f"{self.root} belongs to another user; name a folder of your own with --dir")
        private_folder((self.root / holder).parent)
        return private_folder(self.root / holder)


def serve(mark: str, folder: str | None) -> None:
    """Answer calls until the input ends. Answers begin with `mark`, as a login's scripts may print lines too."""
    host = Host(folder)
    for line in sys.stdin.buffer:
        request = json.loads(line)
        answer: dict[str, Any]
        try:
            answer = {"value": getattr(host, request["call"])(**request["arguments"])}
        except (BenchfleetError, subprocess.TimeoutExpired) as error:
            answer = {"problem": str(error)}
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            problem = f"the disk that holds {host.root} is full" if is_full else f"cannot use {error.filename}"
            answer = {"problem": f"{problem} ({error.strerror}); mend that, or name another folder with --dir"}
        print(mark, json.dumps(answer), flush=True)


def _run(command: list[str], failure: str) -> str:
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=COMMAND_SECONDS
    )
    if result.returncode:
        raise BenchfleetError(f"{failure}: {_last_words(result.stderr)}")
    return result.stdout.strip()


def _start(service: Service, command: list[str]) -> bool:
    """Start the agent, and follow its log until it has connected. Returns True if it is a user unit."""
    logged = service.log.stat().st_size if service.log.exists() else 0
    is_unit = service.start(command)
    deadline, text = time.monotonic() + CONNECT_SECONDS, ""
    with service.log.open(errors="replace") as log:
        log.seek(logged if logged <= service.log.stat().st_size else 0)
        while True:
            is_running = service.is_running()
            text += log.read()
            before_crash, has_crashed, _ = text.partition('{"event": "crashed"')
            if has_crashed or not is_running:
                service.stop()  # Or it would be started again for ever.
                raise BenchfleetError(f"its agent did not start: {_last_words(before_crash)}")
            # The agent that was replaced may have logged a connection too, before the new one's start.
            if '"connected"' in text.partition('"started"')[2]:
                return is_unit
            if time.monotonic() > deadline:
                raise BenchfleetError(f"its agent has not connected after {CONNECT_SECONDS} s: {_last_words(text)}")
            time.sleep(POLL_SECONDS)


def _last_words(text: str) -> str:
    _, found, complaint = text.rpartition("benchfleet-agent: ")
    return (complaint.strip().replace("\n", "; ") if found else text.strip().rpartition("\n")[2])[:500] or "no message"
