"""Shipped files: fetched once into a cache by their content, and copied from there for each attempt."""

import asyncio
import contextlib
import hashlib
import os
import shutil
from pathlib import Path

import msgspec

from benchfleet_agent.attempt import Attempt, StartRefused
from benchfleet_agent.keeper.protocol import User
from benchfleet_agent.link import Link
from benchfleet_proto import subjects
from benchfleet_proto.messages import FileChunk, FileRequest
from benchfleet_proto.spec import ShippedFile
from benchfleet_proto.transfer import chunk_count, is_digest, is_plain_path
from benchfleet_proto.units import GIB

CACHE_BYTES = 2 * GIB
CACHE_FILES = 20_000


class FileMissing(StartRefused):
    """The cluster cannot give this node a file."""

    def __init__(self, text: str) -> None:
        super().__init__("download", "host.shipped_files", text)


class FileCache:
    def __init__(self, state_dir: str, node: str, link: Link) -> None:
        self._folder = Path(state_dir, "files")
        self._node = node
        self._link = link
        self._turn = asyncio.Lock()
        """Lets in one attempt at a time, so that the next finds what it fetched, and nothing in use is evicted."""

    async def place(self, files: list[ShippedFile], attempt: Attempt, target: str, user: User | None) -> None:
        """Make `target` with the files in it, unless the attempt ends first. Raises `FileMissing` or `OSError`."""
        async with self._turn:
            await self._gather(files, attempt)
            if not attempt.ended:
                await asyncio.to_thread(self._copy, files, Path(target), user)

    async def read(self, file: ShippedFile, attempt: Attempt) -> bytes:
        async with self._turn:
            await self._gather([file], attempt)
            return await asyncio.to_thread((self._folder / file.sha256).read_bytes)

    async def erase(self, digests: list[str]) -> None:
        async with self._turn:
            for name in [*digests, "draft"]:
                with contextlib.suppress(OSError):
                    await asyncio.to_thread((self._folder / name).unlink)

    async def _gather(self, files: list[ShippedFile], attempt: Attempt) -> None:
        if odd := [file for file in files if not (is_plain_path(file.path) and is_digest(file.sha256))]:
            raise FileMissing(f"the shipped file {odd[0].path!r} does not lie inside the job's folder")
        for file in await asyncio.to_thread(self._lacking, files):
            await self._fetch(file, attempt)

    def _lacking(self, files: list[ShippedFile]) -> list[ShippedFile]:
        """Find the files that the cache lacks, and make room for them."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        lacking = {}
        for file in files:
            cached = self._folder / file.sha256
            if cached.exists() and cached.stat().st_size == file.size:
                cached.touch()
            else:
                lacking[file.sha256] = file
        if lacking:
            wanted = {file.sha256: file.size for file in files}
            others = [(path.stat(), path) for path in self._folder.iterdir() if path.name not in wanted]
            size, count = sum(wanted.values()), len(wanted)
            for status, path in sorted(others, key=lambda other: -other[0].st_mtime):
                size, count = size + status.st_size, count + 1
                if size > CACHE_BYTES or count > CACHE_FILES:
                    path.unlink()
        return list(lacking.values())

    async def _fetch(self, file: ShippedFile, attempt: Attempt) -> None:
        draft, digest = self._folder / "draft", hashlib.sha256()
        gone = FileMissing(f"the cluster no longer has the shipped file {file.path!r}; submit the job again")
        with draft.open("wb") as output:
            for index in range(chunk_count(file.size)):
                if attempt.ended:
                    return
                request = msgspec.msgpack.encode(FileRequest(sha256=file.sha256, index=index))
                reply = await self._link.ask(subjects.fetches(self._node), request)
                try:
                    data = msgspec.msgpack.decode(reply, type=FileChunk).data
                except msgspec.DecodeError as error:
                    raise gone from error
                if data is None:
                    raise gone
                digest.update(data)
                await asyncio.to_thread(output.write, data)
            output.flush()
            await asyncio.to_thread(os.fsync, output.fileno())
        if digest.hexdigest() != file.sha256:
            raise FileMissing(f"the cluster's copy of the shipped file {file.path!r} is damaged")
        draft.replace(self._folder / file.sha256)

    def _copy(self, files: list[ShippedFile], target: Path, user: User | None) -> None:
        """Copy files from the cache. `target` stays ours until the attempt starts, so nobody can put a link in it."""
        target.mkdir(mode=0o700)
        for file in files:
            path = target / file.path
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._folder / file.sha256, path)
            path.chmod(0o755 if file.executable else 0o644)
            if file.modified_ns is not None:
                os.utime(path, ns=(file.modified_ns, file.modified_ns))
        if user:
            for path in target.rglob("*"):
                os.chown(path, user["uid"], user["gid"])
