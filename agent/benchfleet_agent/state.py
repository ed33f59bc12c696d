"""The agent's state folder: its lock, its identity, and what must be remembered of the cluster."""

import contextlib
import fcntl
import importlib.util
import os
import shlex
import sys
import time
from pathlib import Path

import msgspec

from benchfleet_agent.keeper.layout import Layout
from benchfleet_proto.errors import InputError
from benchfleet_proto.hosts import boot_id
from benchfleet_proto.units import KIB, MIB

LOCK_WAIT_SECONDS = 2.0
"""How long to wait for the folder's lock. An agent that was just killed may take a moment to let go."""
MEMORY_BYTES = 512
RESERVE_BYTES = 32 * MIB
"""With less room than this, or than a twentieth of a small disk, the node takes no jobs."""
PROBE_BYTES = 64 * KIB

_NO_COMMAND = (
    "benchfleet: command not found: this node has only the agent; "
    "add it again with --full, or install all of benchfleet in its place"
)
_OVERWRITTEN = ("attempts", "keepers", "scratch", "files", "id", "memory", "unhealthy", "bin/benchfleet")


class Memory(msgspec.Struct):
    cluster: str = ""
    epoch: int = 0
    highest_job: int = 0


class StateFolder(Layout):
    def __init__(self, root: str) -> None:
        super().__init__(root)
        self.bin = f"{root}/bin"
        self.sick_file = Path(root, "unhealthy")
        self.write_failed = False
        self.reclaimable = 0
        """The bytes of kept folders that would be deleted for a job that needs the room."""
        try:
            os.makedirs(root, 0o711, exist_ok=True)
            self._refuse_others_files()
            self._lock()
            for folder, mode in ((self.attempts, 0o700), (self.keepers, 0o700), (self.scratches, 0o711)):
                os.makedirs(folder, exist_ok=True)
                os.chmod(folder, mode)
            os.makedirs(f"{root}/secrets", 0o700, exist_ok=True)
            with contextlib.suppress(OSError):
                os.makedirs(self.kept, exist_ok=True)
                os.chmod(self.kept, 0o755)
                os.makedirs(self.workspaces, exist_ok=True)
                os.chmod(self.workspaces, 0o711)
            boot = boot_id()
            self.incarnation = f"{self._identity()}-{boot}"
            self._memory_file = os.open(f"{root}/memory", os.O_RDWR | os.O_CREAT, 0o600)
            # A keeper's traceback can quote a job's command, and the folder is open to the job's user at least.
            (keeper_log := Path(root, "keeper.log")).touch(0o600)
            keeper_log.chmod(0o600)
        except OSError as error:
            raise InputError(f"cannot use {root} for the agent's state: {error.strerror}") from error
        try:
            self.memory = msgspec.json.decode(os.pread(self._memory_file, MEMORY_BYTES, 0), type=Memory)
        except msgspec.DecodeError:
            self.memory = Memory()

    def save_memory(self) -> None:
        """Store `memory` with one write in place, which needs no new room on the disk."""
        with contextlib.suppress(OSError):
            os.pwrite(self._memory_file, msgspec.json.encode(self.memory).ljust(MEMORY_BYTES), 0)

    def prepare_for_jobs(self, *, other_user: bool) -> None:
        """Put a `benchfleet` command in a folder for jobs' PATH. Its own folder would also bring a `python`."""
        script = Path(self.bin, "benchfleet")
        text = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m benchfleet "$@"\n'
        if not getattr(importlib.util.find_spec("benchfleet"), "origin", None):
            text = f"#!/bin/sh\necho {shlex.quote(_NO_COMMAND)} >&2\nexit 127\n"
        if other_user:
            os.chmod(self.root, os.stat(self.root).st_mode | 0o011)
        # On a full disk the agent must still start, to report what it holds.
        with contextlib.suppress(OSError):
            if not script.exists() or script.read_text() != text:
                script.parent.mkdir(exist_ok=True)
                script.parent.chmod(0o755)
                _replace(script, text, 0o755)

    def disk(self) -> tuple[int | None, str | None]:
        """The free bytes that jobs can have, and a problem if the disk has no room for jobs."""
        try:
            usage = os.statvfs(self.attempts)
            if self.write_failed:
                self._probe()
        except OSError as error:
            return None, f"cannot write to {self.root}: {error.strerror}"
        self.write_failed = False
        free, total = usage.f_bavail * usage.f_frsize, usage.f_blocks * usage.f_frsize
        full = free < min(RESERVE_BYTES, total // 20) or (usage.f_files and not usage.f_favail)
        return free + self.reclaimable, f"the disk that holds {self.root} is full" if full else None

    def _refuse_others_files(self) -> None:
        """Refuse a folder such as /data if it has a `scratch` or the like of its own, which the agent would clear."""
        if os.path.isdir(self.keepers) and os.path.exists(f"{self.root}/lock"):
            return
        for path in (Path(self.root, name) for name in _OVERWRITTEN):
            if path.is_file() or (path.is_dir() and set(os.listdir(path)) - {"lost+found"}):
                raise InputError(f"{path} is not an agent's, and would be overwritten; give --state-dir a new folder")

    def _probe(self) -> None:
        probe = Path(self.attempts, "probe")
        try:
            probe.write_bytes(os.urandom(PROBE_BYTES))
        finally:
            probe.unlink(missing_ok=True)

    def _lock(self) -> None:
        descriptor = os.open(f"{self.root}/lock", os.O_RDWR | os.O_CREAT, 0o600)
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while True:
            try:
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise InputError(
                        f"another agent is using {self.root}; stop it, or name another --state-dir"
                    ) from None
                time.sleep(0.02)

    def _identity(self) -> str:
        path = Path(self.root, "id")
        if not (path.exists() and path.read_bytes().strip().isalnum()):
            _replace(path, os.urandom(8).hex(), 0o600)
        return path.read_text().strip()


def _replace(path: Path, text: str, mode: int) -> None:
    draft = path.with_suffix(".new")
    draft.write_text(text)
    draft.chmod(mode)
    draft.replace(path)
