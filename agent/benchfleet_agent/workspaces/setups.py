"""What the agent does before and after a set-up's steps, and for the jobs that use its workspace."""

import asyncio
import contextlib
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from benchfleet_agent.attempt import Attempt, Record, StartRefused
from benchfleet_agent.config import Config
from benchfleet_agent.files import FileCache, FileMissing
from benchfleet_agent.gpus import Monitor
from benchfleet_agent.keeper.host import as_user
from benchfleet_agent.planning import Planner
from benchfleet_agent.state import StateFolder
from benchfleet_agent.workspaces.cache import Note, WorkspaceCache
from benchfleet_agent.workspaces.checkout import checkout_script, files_for
from benchfleet_agent.workspaces.images import Images
from benchfleet_proto.checkouts import Git
from benchfleet_proto.messages import Exit, HostEvidence, Workspace
from benchfleet_proto.record import SetupRecord, timestamp
from benchfleet_proto.workspaces import Manifest

TURN_POLL_SECONDS = 0.1


class Setups:
    def __init__(
        self,
        config: Config,
        state: StateFolder,
        monitor: Monitor,
        planner: Planner,
        files: FileCache,
        images: Images,
        held: Mapping[str, Attempt],
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when the set of ready workspaces has changed."""
        self.cache = WorkspaceCache(state, config.max_workspace_bytes, self._in_use)
        self._state, self._monitor, self._planner, self._files = state, monitor, planner, files
        self._node, self._held, self._on_change = config.node, held, on_change
        self._images = images

    @property
    def ready(self) -> frozenset[str]:
        return self.cache.ready(self._gpu_models())

    def note(self, workspace: Workspace) -> Note | None:
        return self.cache.note(workspace.key, self._gpu_models())

    def enter(self, record: Record, workspace: Workspace) -> bool:
        """Put what is known of a job's workspace in its record. False if the workspace is gone."""
        if (note := self.note(workspace)) is None:
            self._on_change()
            return False
        self.cache.touch(workspace.key)
        record.setup, record.workspace_facts = note.setup, note.environment
        record.image_id, record.warnings = note.image_id, self._images.warnings(workspace)
        return True

    def disown(self, key: str) -> None:
        """Have the workspace made again, since its image is gone."""
        with contextlib.suppress(OSError):
            self.cache.disown(key)
        self._on_change()

    async def erase(self, setups: list[str]) -> list[str]:
        """Delete the workspaces that these set-ups made. Returns the set-ups of those that jobs still use."""
        in_use = []
        for token, key in self.cache.made_by(set(setups)).items():
            if any(one.record.workspace_key == key for one in self._held.values()):
                in_use.append(token)
            else:
                with contextlib.suppress(OSError):
                    await self.cache.drop(key)
                self._on_change()
        return in_use

    def only_checks(self, record: Record) -> bool:
        """Whether the set-up only asks what a tag stands for, which the node has pulled before."""
        workspace = record.makes
        return bool(workspace and workspace.image and not workspace.digest and self.cache.has_image(workspace.image))

    def visible_gpus(self) -> list[int]:
        """The GPUs that a set-up may look at, though it holds none. Builds ask which architecture to compile for."""
        gpus = self._monitor.topology.gpus
        return [gpu.index for gpu in gpus if gpu.vendor == gpus[0].vendor]

    async def prepare(self, attempt: Attempt, workspace: Workspace, scratch: str) -> None:
        """Fill a set-up's scratch folder, and make an empty workspace. Raises `StartRefused` or `OSError`."""
        record = attempt.record
        record.incarnation, record.started_at = self._state.incarnation, timestamp(time.time())
        shipped, scripts = record.assignment.spec.shipped, {}
        if workspace.image:
            scripts["pull.sh"] = await self._images.pull_script(workspace.image, workspace.digest)
        manifest = await self.manifest(workspace, attempt)
        await self._files.place(files_for(manifest, shipped), attempt, scratch, self._planner.user)
        # A set-up that the controller gave up on may still be ending, and writing there.
        while not attempt.ended and any(self._writes_before(other, attempt) for other in self._held.values()):
            await asyncio.sleep(TURN_POLL_SECONDS)
        if not attempt.ended:
            for name, text in (scripts | {"checkout.sh": checkout_script(manifest, shipped)}).items():
                (script := Path(scratch, name)).write_text(text)
                script.chmod(0o644)
            record.has_workspace_folder = True
            await self.cache.trim(workspace.keep)
            await self.cache.begin(workspace.key, self._planner.user)
            self._on_change()

    async def manifest(self, workspace: Workspace, attempt: Attempt) -> Manifest:
        """What is to be checked out. Raises `StartRefused`."""
        if not workspace.commit:
            return Manifest()
        if not shutil.which("git", path=attempt.record.assignment.origin.search_env.get("PATH", self._planner.path)):
            raise StartRefused("host_setup", "host.no_git", "the node has no git, which `source` needs; install it")
        try:
            return msgspec.json.decode(await self._files.read(workspace.commit.manifest, attempt), type=Manifest)
        except msgspec.DecodeError as error:
            raise FileMissing(f"the list of the files of commit {workspace.commit.id} is damaged") from error

    async def finish(self, record: Record, workspace: Workspace, ending: Exit) -> Exit:
        """Keep the workspace of a set-up that succeeded, and delete any other."""
        ending = replace(ending, environment=_facts_of(workspace))
        if record.incarnation != self._state.incarnation:
            ending = replace(ending, stop="lost", detail="the node restarted before the workspace was safe on its disk")
        if self.note(workspace):
            return ending  # An earlier agent has come this far.
        if workspace.image:
            ending = self._images.after_setup(record, workspace, ending)
        # A tag may move, so what it stood for is not kept: the next sweep asks again.
        only_resolves = workspace.image and not workspace.digest
        if ending.stop is None and ending.failed_step is None and not only_resolves:
            try:
                await self.cache.finish(workspace.key, await self._note_of(record, workspace, ending))
            except OSError as error:
                text = f"the node cannot store the workspace: {error.strerror}"
                evidence = HostEvidence(category="disk_full", rule="host.disk_full", text=text)
                ending = replace(ending, stop="start_failed", detail=text, evidence=[evidence])
        with contextlib.suppress(OSError):
            await (
                self.cache.trim([workspace.key, *workspace.keep])
                if self.note(workspace)
                else self.cache.drop(workspace.key)
            )
        self._on_change()
        return ending

    async def _note_of(self, record: Record, workspace: Workspace, ending: Exit) -> Note:
        assignment, facts = record.assignment, dict(ending.environment)
        if workspace.commit:
            folder = self._state.workspace(workspace.key)
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                checkout = await asyncio.to_thread(Git(folder, folder, **as_user(self._planner.user)).checkout)
                if checkout and checkout.dirty is not None:
                    facts["git_dirty"] = checkout.dirty or checkout.commit != workspace.commit.id
        setup = SetupRecord(
            node=self._node,
            token=assignment.token,
            job=assignment.job,
            started_at=record.started_at,
            seconds=ending.seconds,
            steps=ending.steps,
        )
        return Note(
            setup=setup,
            gpu_models=self._gpu_models(),
            environment=facts,
            image=workspace.image,
            image_id=record.image_id,
        )

    def _writes_before(self, other: Attempt, attempt: Attempt) -> bool:
        is_same = other.record.workspace_key == attempt.record.workspace_key
        return other is not attempt and is_same and other.record.has_workspace_folder and other.exit is None

    def _in_use(self) -> set[str]:
        return {key for one in self._held.values() if one.exit is None and (key := one.record.workspace_key)}

    def _gpu_models(self) -> list[str]:
        return sorted({gpu.model or "" for gpu in self._monitor.topology.gpus})


def _facts_of(workspace: Workspace) -> dict[str, str | bool]:
    facts = {"git_commit": workspace.commit and workspace.commit.id, "image_digest": workspace.digest}
    return {key: fact for key, fact in facts.items() if fact}
