"""The node's kept folders. A scratch folder becomes one by a rename, so a crash leaves it whole in either place."""

import asyncio
import contextlib
import os
import re
import stat
from collections.abc import Iterable

import structlog

from benchfleet_agent.attempt import Attempt
from benchfleet_agent.kept import room
from benchfleet_agent.kept.contents import LEAST_CHARGE_BYTES, Contents, Tally, delete_files, delete_largest, examine
from benchfleet_agent.state import StateFolder
from benchfleet_agent.stored import remove_tree
from benchfleet_proto.messages import Assign, Exit
from benchfleet_proto.record import KeptFolder
from benchfleet_proto.text import as_text
from benchfleet_proto.transfer import MAX_PATH_BYTES
from benchfleet_proto.units import format_size

CHECK_SECONDS = 5.0
"""How often the room is measured, as it shrinks when others fill the disk."""

_NO_FAILURES = ("cancelled", "superseded")
_NAME = re.compile(r"job\d+-attempt\d+-[0-9a-f]{8}")

log = structlog.get_logger()


class KeptFolders:
    def __init__(self, state: StateFolder, node: str, limit: int | None) -> None:
        self._state, self._node, self._limit = state, node, limit
        self._places = (state.kept, state.scratches)
        """Where kept folders lie. Scratch folders on a disk of their own cannot be moved, and so stay in the second."""
        self._charges: dict[str, int] = {}
        """How much room each kept folder takes, by its path, the oldest first."""
        self._used = 0
        self._measured = asyncio.Event()
        self._evicting = asyncio.Lock()

    async def keep(self, attempt: Attempt, ending: Exit) -> tuple[KeptFolder | None, list[str]]:
        """Keep the attempt's scratch folder if it is worth it. Also returns warnings on what could not be kept."""
        assignment, scratch = attempt.record.assignment, self._state.scratch(attempt.token)
        # Those of an attempt that the controller gave up on are in no record.
        artifacts = [] if attempt.is_disowned else ending.artifacts
        folder = self._state.artifact_folder(attempt.token, attempt.record.workdir)
        collected = {os.path.relpath(os.path.join(folder, file.path), scratch) for file in artifacts}
        has_failed = ending.stop not in _NO_FAILURES if ending.stop else ending.failed_step is not None
        path, contents, warnings = await asyncio.to_thread(self._set_aside, assignment, collected, has_failed)
        if path is None:
            return None, warnings
        self._forget([path])
        self._charges[path] = contents.charge
        self._used += contents.charge
        kept = KeptFolder(
            node=self._node,
            rank=assignment.rank,
            path=as_text(path),
            size=contents.files.size,
            uncollected=contents.uncollected.count,
            names=_shown(contents.uncollected),
        )
        await self._trim(spared=path)
        return kept, warnings

    async def watch(self) -> None:
        """Take stock of what earlier agents kept, and then hold the folders to their room for ever."""
        self._charges = await asyncio.to_thread(self._measure) | self._charges
        self._used = sum(self._charges.values())
        self._measured.set()
        seen = None
        while True:
            if self._state.reclaimable and seen != (seen := self._last_change()):
                await self._forget_deleted()
            await self._trim()
            await asyncio.sleep(CHECK_SECONDS)

    async def make_room(self, wanted: int) -> None:
        """Free this much of the disk for jobs that ask for it: the node has reported what can go as free."""
        await self._measured.wait()
        async with self._evicting:
            for path in room.eviction_order(self._charges, self._room()):
                if self._disk()[0] >= wanted or not self._state.reclaimable:
                    break
                await self._evict(path)

    async def erase(self, tokens: Iterable[str]) -> None:
        """Delete these attempts' folders. A folder is named by the start of its attempt's token."""
        endings = {token[:8] for token in tokens}
        async with self._evicting:
            for path in await asyncio.to_thread(self._list):
                if path.rpartition("-")[2] in endings:
                    await asyncio.to_thread(remove_tree, path)
                    self._forget([path])

    async def _trim(self, spared: str | None = None) -> None:
        if self._used > self._room() or len(self._charges) > room.MAX_FOLDERS:
            async with self._evicting:
                await self._forget_deleted()
                for path in list(room.to_evict(self._charges, self._room(), spared)):
                    if len(self._charges) > room.MAX_FOLDERS * room.TRIMMED_SHARE or not await self._shrink(path):
                        await self._evict(path)
        self._note_reclaimable()

    async def _shrink(self, path: str) -> bool:
        """Delete only its largest files, if what is left then takes next to no room. A small result may be among it."""
        if (most := self._charges[path] // room.SHRUNK_TO_ONE_IN) < 2 * LEAST_CHARGE_BYTES:
            return False
        deleted = await asyncio.to_thread(lambda: delete_largest(path, examine(path, {}, ()), most))
        left = await asyncio.to_thread(examine, path, {}, ())
        if left.charge > most or not left.files.count or path not in self._charges:
            return False
        log.warning("kept_files_deleted", path=as_text(path), files=_shown(deleted), cause="the room is needed")
        self._used -= self._charges[path] - left.charge
        self._charges[path] = left.charge
        return True

    async def _evict(self, path: str) -> None:
        log.warning("kept_folder_deleted", path=as_text(path), cause="the room is needed")
        await asyncio.to_thread(remove_tree, path)
        self._forget([path])

    async def _forget_deleted(self) -> None:
        """Stop counting the kept folders that users have deleted."""
        known = set(self._charges)
        self._forget(known.difference(await asyncio.to_thread(self._list)))

    def _forget(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._used -= self._charges.pop(path, 0)
        self._note_reclaimable()

    def _note_reclaimable(self) -> None:
        self._state.reclaimable = self._used and max(self._used - room.assured_room(self._disk()[1]), 0)

    def _room(self, uncounted: int = 0) -> int:
        return room.room(self._used + uncounted, *self._disk(), self._limit)

    def _disk(self) -> tuple[int, int]:
        """The disk's free bytes and size. One that does not say counts as having room, so that nothing is deleted."""
        with contextlib.suppress(OSError):
            if (usage := os.statvfs(self._state.scratches)).f_blocks:
                return usage.f_bavail * usage.f_frsize, usage.f_blocks * usage.f_frsize
        return 2**63, 2**63

    def _last_change(self) -> int | None:
        with contextlib.suppress(OSError):
            return os.stat(self._state.kept).st_mtime_ns
        return None

    def _list(self) -> list[str]:
        paths = []
        for place in self._places:
            with contextlib.suppress(OSError):
                paths += [f"{place}/{name}" for name in os.listdir(place) if _NAME.fullmatch(name)]
        return paths

    def _measure(self) -> dict[str, int]:
        found = []
        for path in self._list():
            with contextlib.suppress(OSError):
                found.append((os.lstat(path).st_ctime_ns, path, examine(path, {}, ()).charge))
        return {path: charge for _, path, charge in sorted(found)}

    def _set_aside(
        self, assignment: Assign, collected: set[str], has_failed: bool
    ) -> tuple[str | None, Contents, list[str]]:
        """Keep a scratch folder if worthwhile. Returns its new path or None, its contents and warnings. It blocks."""
        scratch = self._state.scratch(assignment.token)
        shipped = {file.path: file for file in assignment.spec.shipped}
        name = f"job{assignment.job}-attempt{assignment.attempt}-{assignment.token[:8]}"
        targets = [f"{place}/{name}" for place in self._places]
        if earlier := next(filter(os.path.isdir, targets), None):
            return earlier, examine(earlier, shipped, collected), []
        try:
            if not stat.S_ISDIR(os.lstat(scratch).st_mode):
                return None, Contents(), []
            # Moving a folder needs the right to write to it. And once kept, it is no business of other users.
            os.chmod(scratch, 0o700)
        except FileNotFoundError:
            return None, Contents(), []
        except OSError:
            pass
        contents = examine(scratch, shipped, collected)
        if not (contents.uncollected.count or (has_failed and contents.files.count)):
            return None, contents, []
        if not has_failed and (copies := contents.as_shipped):
            delete_files(scratch, lambda entry: entry.path in copies)
            contents = examine(scratch, shipped, collected)
        warnings = []
        size = self._room(contents.charge)
        if contents.charge > size // 2 and contents.charge > (most := room.allowance(dict(self._charges), size)):
            warnings.append(self._no_room_text(delete_largest(scratch, contents, most), most))
            contents = examine(scratch, shipped, collected)
            if contents.charge > most or not contents.files.count:
                return None, contents, [f"{self._node} has no room to keep the attempt's folder, which was deleted"]
        problem = None
        for target in targets:
            try:
                os.rename(scratch, target)
            except OSError as error:
                problem = error.strerror
            else:
                return target, contents, warnings
        return None, contents, [f"{self._node} could not keep the attempt's folder: {problem}"]

    def _no_room_text(self, deleted: Tally, most: int) -> str:
        names = ", ".join(_shown(deleted)) + ", ..." * (deleted.count > len(deleted.names))
        return (
            f"{self._node} has room to keep {format_size(most)} of the attempt's folder, "
            f"so its largest files were deleted ({format_size(deleted.size)}): {names}"
        )


def _shown(tally: Tally) -> list[str]:
    return [as_text(name)[:MAX_PATH_BYTES] for name in tally.names]
