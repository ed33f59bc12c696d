"""Turning an assignment into what the keeper runs: commands, environment, folder and secrets."""

import os
import pwd
import re
import socket
from collections import ChainMap
from collections.abc import Container
from typing import NamedTuple

import msgspec

from benchfleet_agent.attempt import Record
from benchfleet_agent.config import Config
from benchfleet_agent.images.commands import (
    ContainerParts,
    container_plan,
    is_root_inside,
    step_command,
    user_variables,
)
from benchfleet_agent.images.mounts import (
    SYSTEM_FOLDERS,
    declared_mounts,
    home_mounts,
    host_path,
    links_script,
    with_own_folders,
)
from benchfleet_agent.images.pulling import ID_FILE
from benchfleet_agent.keeper.protocol import ContainerPlan, Plan, StepPlan, User, Variables
from benchfleet_agent.keeper.rights import can_enter
from benchfleet_agent.node_secrets import NodeSecrets, SecretMissing
from benchfleet_agent.pipelines import shell_arguments, with_checked_pipelines
from benchfleet_agent.provenance.description import Description, Launch, describe
from benchfleet_agent.state import StateFolder
from benchfleet_agent.wrapper import Entry, settings_script, wrap
from benchfleet_proto.images import Mount
from benchfleet_proto.messages import Assign
from benchfleet_proto.spec import JobSpec, Params, Step, holds, param_text
from benchfleet_proto.substitution import check_inserted_size, substitute, substitute_arguments
from benchfleet_proto.workspaces import HOST_STEPS, PULL_STEP

DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
MAX_KNOWN_PLANS = 32
MAX_KNOWN_JOB_BYTES = 8192
LIVE_OUTPUT = {"PYTHONUNBUFFERED": "1"}
"""Into a pipe, Python holds 8 KiB back, so that a job looks stalled, and loses its last lines when it aborts."""
NO_PAGER = {"PAGER": "cat", "GIT_PAGER": "cat", "SYSTEMD_PAGER": "cat"}
"""On a terminal, a pager would wait for a key for ever."""

_PRIVATE_VARIABLE = re.compile(
    r"(BENCHFLEET|NATS|WATCHDOG|LISTEN|MEMORY_PRESSURE)_.*|NOTIFY_SOCKET|JOURNAL_STREAM|INVOCATION_ID|SYSTEMD_EXEC_PID"
    r"|(CREDENTIALS|STATE|RUNTIME|CONFIGURATION|CACHE|LOGS)_DIRECTORY|PWD|OLDPWD"
)
_PERSONAL_VARIABLE = re.compile(r"(XDG|SSH|SUDO)_.*|DBUS_SESSION_BUS_ADDRESS|MAIL")


def inherited_environment(user: pwd.struct_passwd | None = None) -> dict[str, str]:
    """The environment that jobs inherit: the agent's, without its own settings and systemd's variables."""
    environment = {name: value for name, value in os.environ.items() if not _PRIVATE_VARIABLE.fullmatch(name)}
    if user:
        environment = {name: value for name, value in environment.items() if not _PERSONAL_VARIABLE.fullmatch(name)}
        environment |= {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name, "SHELL": user.pw_shell}
        if os.path.isdir(runtime := f"/run/user/{user.pw_uid}"):
            environment["XDG_RUNTIME_DIR"] = runtime
    return environment


def identity(user: pwd.struct_passwd | None) -> User | None:
    if not user:
        return None
    return {"uid": user.pw_uid, "gid": user.pw_gid, "groups": os.getgrouplist(user.pw_name, user.pw_gid)}


def free_port(taken: Container[int]) -> int:
    """Find an unused TCP port. `taken` are the ports of running attempts, which may not have bound theirs yet."""
    while True:
        probe = socket.SocketType()  # Half the cost of `socket.socket`, which wraps it.
        try:
            probe.bind(("", 0))
            if (port := int(probe.getsockname()[1])) not in taken:
                return port
        finally:
            probe.close()


class Resolved(NamedTuple):
    """A job with everything filled in for one attempt."""

    values: Params
    workdir: str
    folders: list[str]
    """The job's folder, after the one that a relative `workdir` starts from."""
    wrapper: list[str]
    path: list[str]
    fixed: Variables
    """The variables that a job cannot change."""
    launches: list[Launch]


class Planner:
    def __init__(self, config: Config, state: StateFolder) -> None:
        self.environment = inherited_environment(config.job_user)
        self.user = identity(config.job_user)
        self.path = self.environment.get("PATH", DEFAULT_PATH)
        self.secrets = NodeSecrets(config.secrets_dir, self.environment)
        self._config = config
        self._state = state
        self.home = self.environment.get("HOME") or os.path.expanduser("~")
        self._known: dict[bytes, tuple[Plan, Description, bool]] = {}
        """Recent plans, by all that they were made from, and whether each runs in its scratch folder."""

    def plan(
        self, record: Record, gpu_variables: Variables, container: ContainerParts | None = None
    ) -> tuple[Plan, Description]:
        """Plan an attempt, and note its folder and wrapper in `record`. Its CPUs are chosen when it starts.

        The repeats of a job share one plan. That cannot go stale: it only names programs and files, which are looked
        at for each attempt.
        """
        job, spec = record.assignment, record.assignment.spec
        scratch = self._state.scratch(job.token)
        start = self.start_folder(record, container)
        if container:
            return self._plan_anew(record, container.devices.variables, start, container)
        place = (record.workspace_key, job.rank, job.gpus, job.gang, gpu_variables, start == scratch)
        key = msgspec.msgpack.encode((spec, job.params, job.origin, job.result_words, place))
        if key not in self._known:
            plan, described = self._plan_anew(record, gpu_variables, start)
            if len(key) <= MAX_KNOWN_JOB_BYTES and _suits_repeats(record, key, described):
                if len(self._known) >= MAX_KNOWN_PLANS:
                    del self._known[next(iter(self._known))]
                self._known[key] = plan.copy(), described, record.in_scratch
            return plan, described
        plan, described, record.in_scratch = self._known[key]
        plan = plan.copy()
        plan["token"], plan["mark"], plan["oom_score"] = job.token, record.mark, record.oom_score
        plan["workdir"] = record.workdir = scratch if record.in_scratch else plan["workdir"]
        plan["env"] = {**self._own_variables(job, scratch, record.port), "PWD": record.workdir}
        return plan, described

    def start_folder(self, record: Record, container: ContainerParts | None) -> str:
        """The submitter's folder if the job can run there, else its scratch folder."""
        job, folder = record.assignment, record.assignment.origin.folder
        if folder and not job.spec.shipped:
            if not can_enter(folder, self.user):
                record.closed_folder = folder if not job.spec.workdir and os.path.isdir(folder) else None
            elif not (container and folder in SYSTEM_FOLDERS):
                return folder
        return self._state.scratch(job.token)

    def resolve(self, record: Record, gpu_variables: Variables, start: str) -> Resolved:
        """Raises `InputError` if filling in would make the job too large."""
        assignment, spec = record.assignment, record.assignment.spec
        own = self._own_variables(assignment, self._state.scratch(assignment.token), record.port)
        values: Params = {**assignment.params, **own}
        check_inserted_size(spec, {**self.environment, **assignment.origin.tuning_env, **values})
        written = self._expand(spec.workdir or "", values)
        workdir = os.path.normpath(os.path.join(start, written)) if written else start
        fixed: Variables = {**own, **_gang_variables(assignment), **gpu_variables}
        path = [os.path.normpath(os.path.join(workdir, self._expand(folder, values))) for folder in spec.path]
        launches = [self._launch(assignment, step, values, fixed, path) for step in spec.steps]
        folders = [workdir] if os.path.isabs(written) else [start, workdir]
        return Resolved(values, workdir, folders, substitute_arguments(spec.wrapper, values), path, fixed, launches)

    def host_variables(self, assignment: Assign, job: Variables, path: list[str]) -> Variables:
        """The job's variables, with the submitter's search paths and the whole PATH."""
        env: Variables = {**assignment.origin.search_env, **job}
        env["PATH"] = ":".join([*path, env.get("PATH") or self.path, self._state.bin])
        return env

    def mounts(
        self, record: Record, parts: ContainerParts, resolved: Resolved, pipes: list[str]
    ) -> tuple[list[Mount], list[Mount], str]:
        """The job's own mounts, all of the container's, and the shell code that links some into its HOME."""
        spec, values = record.assignment.spec, resolved.values
        declared = declared_mounts(spec.mounts, lambda text: self._expand(text, values))
        in_home = home_mounts(declared, self.home, is_root_inside=is_root_inside(parts.engine, self.user))
        declared += [mount for mount in in_home.values() if mount not in declared]
        made = [str(values["BENCHFLEET_SCRATCH"]), *pipes, str(values["BENCHFLEET_SOURCE"])]
        mounts = with_own_folders(declared, made, resolved.folders, self.user)
        # No link is left in a folder of the host's, which a HOME of the job's own may well be.
        home = user_variables(parts.engine, self.user).get("HOME") or "/root"
        is_the_hosts = "HOME" in spec.env or host_path(home, mounts)
        return declared, mounts, "" if is_the_hosts else links_script(in_home)

    def _plan_anew(
        self, record: Record, gpu_variables: Variables, start: str, container: ContainerParts | None = None
    ) -> tuple[Plan, Description]:
        assignment, spec = record.assignment, record.assignment.spec
        scratch = self._state.scratch(assignment.token)
        resolved = self.resolve(record, gpu_variables, start)
        workdir, path, launches = resolved.workdir, resolved.path, resolved.launches
        record.workdir, record.wrapper = workdir, resolved.wrapper
        record.in_scratch = f"{workdir}/".startswith(f"{scratch}/")
        error, secrets = None, {}
        try:
            secrets = {name: self.secrets.read(name) for name in spec.secrets}
        except SecretMissing as problem:
            error = str(problem)
        running = [launch for launch in launches if applies(launch.step, assignment)]
        required = _required_folders(path, running, (workdir, scratch)) if path and not record.makes else {}
        steps = [
            self._step(record, index, resolved, secrets, required.get(launch.step.name, []), container)
            for index, launch in enumerate(launches)
        ]
        if not error and not all(step["argv"] for step in steps):
            error = "a step's command is empty once its parameters are filled in"
        commands, mounts = None, None
        if container:
            commands, mounts, links = self._container(record, container, resolved)
            for step in steps:
                step["settings"] = step["settings"] and f"{step['settings']}\n{links}"
        words = assignment.result_words
        guessed = self.secrets.guessed(assignment)
        plan: Plan = {
            "token": assignment.token,
            "mark": record.mark,
            "steps": steps,
            "env": {},
            "wrapper": record.wrapper,
            "container": commands,
            # The folder of a wrapped job may exist only inside its container.
            "workdir": scratch if (record.wrapper or container) and not can_enter(workdir, self.user) else workdir,
            "terminal": spec.terminal,
            "timeout": spec.timeout,
            "stall_timeout": spec.stall_timeout,
            "cpus": None,
            "oom_score": record.oom_score,
            "user": self.user,
            "secrets": [*secrets.values(), *guessed],
            "max_log_bytes": self._config.max_log_bytes,
            "result_words": (words.lines, words.blocks) if words else None,
            "error": error,
        }
        places = workdir, (scratch, self._state.workspaces)
        return plan, describe(assignment, running, record.wrapper, places, guessed, mounts)

    def _container(
        self, record: Record, parts: ContainerParts, resolved: Resolved
    ) -> tuple[ContainerPlan, list[Mount], str]:
        """The container's commands, its mounts, and the shell code that links some of those into its HOME."""
        token, record.engine = record.assignment.token, parts.engine.program
        scratch, pipes = self._state.scratch(token), self._state.pipes(token)
        workspace = str(resolved.values["BENCHFLEET_SOURCE"])
        declared, mounts, links = self.mounts(record, parts, resolved, [pipes])
        plan = container_plan(
            parts,
            token=token,
            mark=record.mark,
            user=self.user,
            mounts=mounts,
            sources=[mount.source for mount in declared],
            pipes=pipes,
            written=[scratch, workspace] if record.makes else [scratch],
            id_file=f"{scratch}/{ID_FILE}",
        )
        return plan, mounts, links

    def values(self, record: Record) -> Params:
        """The value of each `${key}` in the attempt's job."""
        assignment = record.assignment
        return assignment.params | self._own_variables(assignment, self._state.scratch(assignment.token), record.port)

    def _launch(self, assignment: Assign, step: Step, values: Params, fixed: Variables, path: list[str]) -> Launch:
        given = {name: self._expand(value, values) for name, value in (assignment.spec.env | step.env).items()}
        keys = {}
        if isinstance(step.command, str):
            arguments = list(shell_arguments(step.command))
            keys = {key: param_text(value) for key, value in assignment.params.items()}
        else:
            arguments = substitute_arguments(step.command, values)
        given = {name: value for name, value in assignment.origin.tuning_env.items() if name not in keys} | given
        own = {name: value for name, value in fixed.items() if value is not None}
        variables = ChainMap(own, given, keys, {"HOME": self.home}, self.environment)
        return Launch(step, arguments, keys, given, variables, ":".join([*path, given.get("PATH") or "$PATH"]))

    def _step(
        self,
        record: Record,
        index: int,
        resolved: Resolved,
        secrets: dict[str, str],
        required: list[str],
        container: ContainerParts | None,
    ) -> StepPlan:
        """Plan one step. `required` is the part of the job's `path` that must exist when the step starts."""
        assignment, spec, workdir = record.assignment, record.assignment.spec, resolved.workdir
        launch, values, fixed, path = resolved.launches[index], resolved.values, resolved.fixed, resolved.path
        step, argv = launch.step, launch.arguments
        if isinstance(step.command, list):
            argv = with_checked_pipelines(argv)
        job = job_variables(spec, launch, fixed)
        env = self.host_variables(assignment, {**job, **secrets, "PWD": workdir}, path)
        stdin = settings = ""
        is_wrapped = bool(record.wrapper or container) and not (record.makes and step.name in HOST_STEPS)
        is_pull = bool(record.makes) and step.name == PULL_STEP
        if is_wrapped and argv:
            mark, token = record.mark + index, assignment.token
            entry = Entry(
                record.oom_score, job, secrets, (path, self._state.bin), required, workdir, bool(spec.workdir)
            )
            if container:
                settings = settings_script(entry._replace(variables=user_variables(container.engine, self.user) | job))
                pipes = self._state.pipes(token)
                argv = step_command(container.engine, token, pipes, (index, mark), terminal=spec.terminal) + argv
            else:
                inner, stdin = wrap(argv, mark, entry)
                argv = [*record.wrapper, *inner]
        if container and (settings or is_pull):
            # A job's HOME or DOCKER_HOST is meant for the inside, and would lead the client to another engine.
            env = {"BENCHFLEET_SCRATCH": fixed["BENCHFLEET_SCRATCH"]}
        elif container:
            env["PATH"] = self.path  # The job's own names folders of the image.
        return {
            "name": step.name,
            "skip": not applies(step, assignment),
            "argv": argv,
            "env": env,
            "stdin": stdin,
            "is_wrapped": is_wrapped,
            "settings": settings,
            "starts_over": is_pull,
            "folders": [] if record.wrapper or container else required,
            "timeout": step.timeout,
            "background": step.background,
            "ready": step.ready and substitute(step.ready, values),
            "ready_timeout": step.ready_timeout,
            "may_fail": step.on_error == "continue",
            "always": step.always,
        }

    def _own_variables(self, assignment: Assign, scratch: str, port: int) -> dict[str, str]:
        variables = {
            "BENCHFLEET_JOB_ID": str(assignment.job),
            "BENCHFLEET_ATTEMPT": str(assignment.attempt),
            "BENCHFLEET_NODE": self._config.node,
            "BENCHFLEET_GPUS": ",".join(map(str, assignment.gpus)),
            "BENCHFLEET_GPU_COUNT": str(len(assignment.gpus)),
            "BENCHFLEET_SCRATCH": scratch,
            "BENCHFLEET_PORT": str(port),
        }
        if assignment.workspace:
            variables["BENCHFLEET_SOURCE"] = self._state.workspace(assignment.workspace.key)
        if assignment.gang:
            variables["BENCHFLEET_HOSTS"] = ",".join(assignment.gang.hosts)
            variables["BENCHFLEET_NODES"] = ",".join(assignment.gang.nodes)
        return variables

    def _expand(self, text: str, values: Params) -> str:
        text = substitute(text, values)
        return self.home + text[1:] if text == "~" or text.startswith("~/") else text


def job_variables(spec: JobSpec, launch: Launch, fixed: Variables) -> Variables:
    """The variables that a step gets wherever it runs, without its secrets."""
    given = LIVE_OUTPUT | (NO_PAGER if spec.terminal else {}) | launch.keys | launch.given
    return {name: value for name, value in given.items() if name not in spec.secrets} | fixed


def _suits_repeats(record: Record, job_text: bytes, described: Description) -> bool:
    """Whether the plan holds nothing of this one attempt, beyond what `Planner.plan` replaces."""
    spec = record.assignment.spec
    if spec.wrapper or spec.secrets or b"BENCHFLEET_" in job_text.replace(b"BENCHFLEET_SOURCE", b""):
        return False
    return not (record.in_scratch and (spec.workdir or spec.path or record.assignment.token in repr(described.inputs)))


def _gang_variables(assignment: Assign) -> dict[str, str]:
    if not (assignment.gang and assignment.gang.hosts):
        return {}
    return {
        "MASTER_ADDR": assignment.gang.hosts[0],
        "MASTER_PORT": str(assignment.gang.master_port),
        "NNODES": str(len(assignment.gang.hosts)),
        "NODE_RANK": str(assignment.rank),
    }


def _required_folders(path: list[str], launches: list[Launch], own: tuple[str, str]) -> dict[str, list[str]]:
    """By step, the folders of `path` to check before it starts. Without one, a job would run other programs unseen.

    An early step may make a folder, such as a virtual environment. So one that lies in the job's `own` folders, or
    below one that such a step names, need only be there for the last step.
    """
    main = [launch for launch in launches if not launch.step.always]
    if not main:
        return {}
    named = [name.text for launch in main[:-1] for name in launch.names(own[0]) if not name.is_program]
    late = [folder for folder in path if f"{folder}/".startswith(tuple(f"{name}/" for name in (*own, *named)))]
    return {main[0].step.name: [folder for folder in path if folder not in late], main[-1].step.name: path}


def applies(step: Step, assignment: Assign) -> bool:
    return holds(step.when, assignment.params) and step.ranks in ("all", "others" if assignment.rank else "first")
