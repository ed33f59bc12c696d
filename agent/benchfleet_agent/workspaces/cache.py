"""The node's workspaces on disk, and which of them go when there are too many.

A workspace is built in its final place, since a virtual environment cannot be moved. It is ready only once its note
has been written beside it, where the job's user cannot write. So a build that was cut off is never taken for finished.
"""

import asyncio
import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Collection
from pathlib import Path

import msgspec
import structlog

from benchfleet_agent.gpus.host import entries
from benchfleet_agent.keeper.layout import Layout
from benchfleet_agent.keeper.protocol import User
from benchfleet_agent.stored import remove_tree
from benchfleet_proto.record import SetupRecord
from benchfleet_proto.units import GIB
from benchfleet_proto.workspaces import MAX_WORKSPACES_PER_NODE

DEFAULT_BYTES = 100 * GIB
DEFAULT_DISK_SHARE = 0.25
"""Unless a size is given, the cache takes `DEFAULT_BYTES` or this share of its disk, whichever is less."""

_NAME = re.compile(r"([0-9a-f]{24})(\..*)?")

log = structlog.get_logger()


class Note(msgspec.Struct, kw_only=True):
    """What is known of a finished workspace. The time of its file is that of the workspace's last use."""

    setup: SetupRecord
    gpu_models: list[str]
    """A build may suit itself to the host's GPUs, so other models need another."""
    environment: dict[str, str | bool]
    """What each job's record gains."""
    image: str | None = None
    image_id: str | None = None
    size: int = 0


class WorkspaceCache:
    def __init__(self, layout: Layout, limit: int | None, in_use: Callable[[], Collection[str]]) -> None:
        self._layout, self._limit, self._in_use = layout, limit, in_use
        self._notes: dict[str, Note] = {}
        """By key, the least recently used first."""

    def load(self) -> list[str]:
        """Read the notes. Returns what earlier agents left unfinished, for the caller to delete."""
        names = list(filter(None, map(_NAME.fullmatch, entries(self._layout.workspaces))))
        notes = [self._note_file(name[1]) for name in names if name[2] == ".json"]
        for file in sorted(notes, key=os.path.getmtime):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                self._notes[file.stem] = msgspec.json.decode(file.read_bytes(), type=Note)
        whole = {*self._notes, *self._in_use()}
        left = [name[0] for name in names if name[1] not in whole or name[2] not in (None, ".json")]
        return [self._set_aside(f"{self._layout.workspaces}/{name}") for name in left]

    def ready(self, gpu_models: list[str]) -> frozenset[str]:
        return frozenset(key for key in self._notes if self.note(key, gpu_models))

    def note(self, key: str, gpu_models: list[str]) -> Note | None:
        """The workspace's note, if it is ready for these GPUs, and nobody has deleted it by hand."""
        note = self._notes.get(key)
        return note if note and note.gpu_models == gpu_models and os.path.isdir(self._layout.workspace(key)) else None

    def made_by(self, setups: Collection[str]) -> dict[str, str]:
        """The key of the workspace that each of these set-ups made, by its token."""
        return {note.setup.token: key for key, note in self._notes.items() if note.setup.token in setups}

    def has_image(self, name: str) -> bool:
        return any(note.image == name for note in self._notes.values())

    def touch(self, key: str) -> None:
        self._notes[key] = self._notes.pop(key)
        with contextlib.suppress(OSError):
            os.utime(self._note_file(key))

    async def begin(self, key: str, user: User | None) -> None:
        """Make an empty folder for a set-up. Raises `OSError`."""
        await self.drop(key)
        os.makedirs(folder := self._layout.workspace(key), 0o700)
        if user:
            os.chown(folder, user["uid"], user["gid"])

    async def finish(self, key: str, note: Note) -> None:
        """Declare the workspace ready, once its files would outlast a power cut. Raises `OSError`."""
        await asyncio.to_thread(self._store, key, note)
        self._notes[key] = note

    def disown(self, key: str) -> None:
        """Declare the workspace unfinished. Its folder goes at its next set-up, or the agent's next start."""
        self._notes.pop(key, None)
        self._note_file(key).unlink(missing_ok=True)

    async def drop(self, key: str) -> None:
        self.disown(key)
        await asyncio.to_thread(remove_tree, self._set_aside(self._layout.workspace(key)))

    async def trim(self, keep: Collection[str]) -> None:
        """Drop the least recently used workspaces until the rest fit, but none that is in use or is to be kept."""
        if not os.path.isdir(self._layout.workspaces):  # Somebody has emptied the cache by hand.
            os.mkdir(self._layout.workspaces)
            os.chmod(self._layout.workspaces, 0o711)
        self._notes = {key: note for key, note in self._notes.items() if os.path.isdir(self._layout.workspace(key))}
        disk = shutil.disk_usage(self._layout.workspaces).total
        limit = min(DEFAULT_BYTES, disk * DEFAULT_DISK_SHARE) if self._limit is None else self._limit
        for key in list(self._notes):
            if sum(note.size for note in self._notes.values()) <= limit and len(self._notes) <= MAX_WORKSPACES_PER_NODE:
                return
            if key in self._notes and key not in keep and key not in self._in_use():
                log.info("workspace_evicted", key=key, size=self._notes[key].size)
                await self.drop(key)

    def _store(self, key: str, note: Note) -> None:
        folder, file = self._layout.workspace(key), self._note_file(key)
        note.size = _size_of(folder)
        if subprocess.run(["sync", "-f", folder], stderr=subprocess.DEVNULL, check=False).returncode:
            os.sync()
        (draft := file.with_suffix(".new")).write_bytes(msgspec.json.encode(note))
        draft.chmod(0o600)
        draft.replace(file)

    def _set_aside(self, path: str) -> str:
        """Rename something that is to be deleted, which takes a while, so that its name is free at once."""
        aside = f"{path}.{os.urandom(4).hex()}"
        with contextlib.suppress(FileNotFoundError):
            os.rename(path, aside)
        return aside

    def _note_file(self, key: str) -> Path:
        return Path(f"{self._layout.workspace(key)}.json")


def _size_of(top: str) -> int:
    size = 0
    for folder, _, names in os.walk(top):
        for name in (".", *names):
            with contextlib.suppress(OSError):
                size += os.lstat(f"{folder}/{name}").st_blocks * 512
    return size
