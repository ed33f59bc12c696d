"""Planning an attempt again for a person, and laying out the files that it was shipped."""

import asyncio
import os
import pwd
from collections import deque
from pathlib import Path

import structlog
from msgspec.structs import replace

from benchfleet_agent import stored
from benchfleet_agent.attempt import Attempt, Record, StartRefused
from benchfleet_agent.by_hand.script import Command, Container, Script
from benchfleet_agent.by_hand.words import Words
from benchfleet_agent.files import FileCache
from benchfleet_agent.gpus import Monitor
from benchfleet_agent.images.commands import (
    SHELL,
    ContainerParts,
    container_name,
    remove_command,
    run_flags,
    user_variables,
)
from benchfleet_agent.keeper.protocol import Variables
from benchfleet_agent.pipelines import with_checked_pipelines
from benchfleet_agent.planning import Planner, Resolved, applies, free_port, job_variables
from benchfleet_agent.provenance.description import Launch, command_text
from benchfleet_agent.state import StateFolder
from benchfleet_agent.workspaces.checkout import checkout_script, files_for
from benchfleet_agent.workspaces.images import Images
from benchfleet_agent.workspaces.setups import Setups
from benchfleet_agent.wrapper import Entry, wrap
from benchfleet_proto.carried_variables import is_carried
from benchfleet_proto.errors import InputError
from benchfleet_proto.messages import Assign, WriteScript, WrittenScript
from benchfleet_proto.secrecy import is_kept_back
from benchfleet_proto.spec import param_text
from benchfleet_proto.substitution import substitute
from benchfleet_proto.units import KIB
from benchfleet_proto.workspaces import HOST_STEPS, PULL_STEP

MAX_COPIES = 4
"""How many jobs' shipped files lie ready for their scripts. An agent that starts deletes them all."""
MAX_SCRIPT_BYTES = 700 * KIB
LONGEST_SLEEP_SECONDS = 2**31 - 1

log = structlog.get_logger()


class ScriptWriter:
    def __init__(
        self, state: StateFolder, monitor: Monitor, planner: Planner, files: FileCache, images: Images, setups: Setups
    ) -> None:
        self._state, self._monitor, self._planner = state, monitor, planner
        self._files, self._images, self._setups = files, images, setups
        self._copies: deque[str] = deque()
        self._turn = asyncio.Lock()

    async def answer(self, order: WriteScript) -> WrittenScript:
        try:
            async with self._turn:
                text = os.fsencode(await self._write(order))
        except (InputError, StartRefused, OSError) as error:
            return WrittenScript(order.token, error=str(error))
        except Exception as error:
            log.error("bug", job=order.assignment.job, exc_info=error)
            return WrittenScript(order.token, error=f"the agent cannot plan this job ({type(error).__name__})")
        if len(text) > MAX_SCRIPT_BYTES:
            return WrittenScript(order.token, error="its commands and variables are too long for one message")
        return WrittenScript(order.token, text)

    async def _write(self, order: WriteScript) -> str:
        job, planner = order.assignment, self._planner
        record = Record(assignment=job, cluster="", mark=0, port=free_port(()))
        if job.workspace and not record.makes and not self._setups.enter(record, job.workspace):
            raise InputError(f"it no longer has the job's workspace; `benchfleet retry {job.job}` makes it again")
        gpus = self._setups.visible_gpus() if record.makes else job.gpus
        if missing := set(gpus).difference(gpu.index for gpu in self._monitor.topology.gpus):
            raise InputError(f"it no longer has GPU {min(missing)}")
        container = self._images.container_for(record, gpus)
        # A folder that has gone since must stop the script, and not send it to scratch.
        start = order.workdir if order.workdir and order.workdir == job.origin.folder else None
        gpu_variables = container.devices.variables if container else self._monitor.environment(gpus)
        resolved = planner.resolve(record, gpu_variables, start or planner.start_folder(record, container))
        scratch = self._state.scratch(job.token)
        paths = {scratch: "BENCHFLEET_SCRATCH"}
        if record.makes:
            paths[self._state.workspace(record.makes.key)] = "BENCHFLEET_SOURCE"
        launches = [one for one in resolved.launches if applies(one.step, job)]
        launches = [one for one in launches if not (record.makes and one.step.name == PULL_STEP)]
        if not launches:
            raise InputError("none of the job's steps ran there")
        entry = self._entry(record, resolved, container)
        commands = [self._command(record, resolved, one, entry, container, order.token) for one in launches]
        script = Script(
            notes=self._notes(record),
            declared_secrets={secret: planner.secrets.file(secret) for secret in job.spec.secrets},
            new_folders=list(paths.values()),
            files=await self._lay_out_files(record),
            cpus=order.cpus,
            workdir=scratch
            if (container or resolved.wrapper) and not _is_on_host(resolved, paths)
            else resolved.workdir,
            container=container and self._container(record, resolved, container, order.token),
            commands=commands,
        )
        given = {key: param_text(value) for key, value in job.params.items()}
        given |= {name: value for launch in launches for name, value in launch.given.items()}
        return script.text(Words(paths, planner.secrets.guessed(job), planner.environment | given))

    def _notes(self, record: Record) -> list[str]:
        job, user = record.assignment, self._planner.user
        what = "the set-up" if record.makes else f"rank {job.rank} of attempt {job.attempt}" if job.gang else ""
        node = self._planner.values(record)["BENCHFLEET_NODE"]
        notes = [f"Repeats {what or f'attempt {job.attempt}'} of job {job.job} ({job.spec.name}), with no time limits."]
        notes.append(f"Run it on {node}, as {_user_name(user['uid'] if user else os.geteuid())}.")
        if job.gpus:
            notes.append(f"Other jobs may get its GPUs meanwhile, unless you run `benchfleet drain {node}`.")
        if job.gang:
            notes.append(f"Start the other ranks too: `benchfleet show {job.job} --script --rank N`.")
        return notes

    def _entry(self, record: Record, resolved: Resolved, container: ContainerParts | None) -> Entry:
        spec = record.assignment.spec
        inside = user_variables(container.engine, self._planner.user) if container else {}
        folders = (resolved.path, self._state.bin)
        return Entry(None, inside, dict.fromkeys(spec.secrets, ""), folders, [], resolved.workdir, bool(spec.workdir))

    def _command(
        self,
        record: Record,
        resolved: Resolved,
        launch: Launch,
        entry: Entry,
        container: ContainerParts | None,
        token: str,
    ) -> Command:
        job, step = record.assignment, launch.step
        argv = with_checked_pipelines(launch.arguments) if isinstance(step.command, list) else launch.arguments
        if not argv:
            raise InputError("a step's command is empty once its parameters are filled in")
        variables = job_variables(job.spec, launch, resolved.fixed)
        wrapper = (
            [container.engine.program, "exec", "--interactive", container_name(token)]
            if container
            else resolved.wrapper
        )
        if is_wrapped := bool(wrapper) and not (record.makes and step.name in HOST_STEPS):
            argv = [*wrapper, *wrap(argv, None, entry._replace(variables=entry.variables | variables))[0]]
        # A job's HOME or DOCKER_HOST would lead a container's client to another engine.
        outside = {} if container and is_wrapped else self._host_variables(job, variables, resolved)
        step = replace(step, ready=step.ready and substitute(step.ready, resolved.values))
        return Command(step, command_text(job, launch.step, ()), outside, argv, is_wrapped and bool(job.spec.secrets))

    def _host_variables(self, job: Assign, variables: Variables, resolved: Resolved) -> Variables:
        """The job's variables, over those that it inherits from the agent and that decide how a program runs.

        The agent's other variables are left out, since every viewer may read a script.
        """
        inherited: Variables = {
            name: value
            for name, value in self._planner.environment.items()
            if is_carried(name) and name not in job.spec.secrets and not is_kept_back(name, value)
        }
        return inherited | self._planner.host_variables(job, variables, resolved.path)

    def _container(self, record: Record, resolved: Resolved, parts: ContainerParts, token: str) -> Container:
        workspace, program = record.assignment.workspace, parts.engine.program
        assert workspace and workspace.image
        name = container_name(token)
        named = f"{workspace.image.partition('@')[0]}@{workspace.digest}" if workspace.digest else workspace.image
        _, mounts, links = self._planner.mounts(record, parts, resolved, [])
        start = [program, "run", "--rm", "--detach", "--name", name]
        start += [*run_flags(parts, self._planner.user, mounts), "--entrypoint", SHELL, parts.image_id or named]
        starts = [[*start, "-c", f"exec sleep {LONGEST_SLEEP_SECONDS}"]]
        if links:
            home = user_variables(parts.engine, self._planner.user).get("HOME")
            starts.append([program, "exec", *(["--env", f"HOME={home}"] if home else []), name, SHELL, "-c", links])
        return Container(starts, remove_command(program, token))

    async def _lay_out_files(self, record: Record) -> str | None:
        """Put the files that the attempt began with where the job's user can copy them. None if it had none."""
        job, attempt = record.assignment, Attempt(record)
        if not (job.spec.shipped or record.makes):
            return None
        folder = f"{self._state.scratch(job.token)}.files"
        if folder not in self._copies:
            self._copies.append(folder)
        if len(self._copies) > MAX_COPIES:
            await asyncio.to_thread(stored.remove_tree, self._copies.popleft())
        await asyncio.to_thread(stored.remove_tree, folder)
        manifest = await self._setups.manifest(record.makes, attempt) if record.makes else None
        files = job.spec.shipped if manifest is None else files_for(manifest, job.spec.shipped)
        await self._files.place(files, attempt, folder, self._planner.user)
        if manifest is not None:
            Path(folder, "checkout.sh").write_text(checkout_script(manifest, job.spec.shipped))
            Path(folder, "checkout.sh").chmod(0o644)
        if user := self._planner.user:
            os.chown(folder, user["uid"], user["gid"])
        return folder


def _is_on_host(resolved: Resolved, new_folders: dict[str, str]) -> bool:
    """The folder of a wrapped job may exist only inside its container."""
    return resolved.workdir in new_folders or os.path.isdir(resolved.workdir)


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"
