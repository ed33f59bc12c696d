"""Turning an assignment into what the keeper runs: commands, environment, folder and secrets."""

import os
import pwd
import re
import socket
from collections.abc import Container

from benchfleet_agent.attempt import Record
from benchfleet_agent.config import Config
from benchfleet_agent.keeper.processes import MARK_VARIABLE
from benchfleet_agent.keeper.protocol import Plan, StepPlan, User, Variables
from benchfleet_agent.state import StateFolder
from benchfleet_agent.wrapper import wrap
from benchfleet_proto.messages import Assign
from benchfleet_proto.spec import Params, Step, holds, param_text
from benchfleet_proto.substitution import substitute, substitute_arguments
from benchfleet_proto.units import KIB

MAX_SECRET_BYTES = 64 * KIB
DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"

_PRIVATE_VARIABLE = re.compile(
    r"(BENCHFLEET|NATS|WATCHDOG|LISTEN|MEMORY_PRESSURE)_.*|NOTIFY_SOCKET|JOURNAL_STREAM|INVOCATION_ID|SYSTEMD_EXEC_PID"
    r"|(CREDENTIALS|STATE|RUNTIME|CONFIGURATION|CACHE|LOGS)_DIRECTORY|PWD|OLDPWD"
)
_PERSONAL_VARIABLE = re.compile(r"(XDG|SSH|SUDO)_.*|DBUS_SESSION_BUS_ADDRESS|MAIL")


class CannotStart(Exception):
    """Something that the job needs is not on this node."""


def inherited_environment(user: pwd.struct_passwd | None = None) -> dict[str, str]:
    """The agent's environment, less what is the agent's own business."""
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
    """`taken` are ports of running attempts, which may not have bound theirs yet."""
    while True:
        with socket.socket() as probe:
            probe.bind(("", 0))
            if (port := int(probe.getsockname()[1])) not in taken:
                return port


class Planner:
    def __init__(self, config: Config, state: StateFolder) -> None:
        self.environment = inherited_environment(config.job_user)
        self.user = identity(config.job_user)
        self._config = config
        self._state = state
        self._home = self.environment.get("HOME") or os.path.expanduser("~")

    def plan(self, record: Record, gpu_variables: Variables, cpus: set[int] | None) -> Plan:
        """Also notes the folder and the wrapper in `record`."""
        assignment, spec = record.assignment, record.assignment.spec
        scratch = self._state.scratch(assignment.token)
        own = self._own_variables(assignment, scratch, record.port)
        values: Params = {**assignment.params, **own}
        folder = assignment.origin.folder
        workdir = folder if folder and not spec.shipped and os.path.isdir(folder) else scratch
        if spec.workdir:
            workdir = os.path.normpath(os.path.join(workdir, self._expand(spec.workdir, values)))
        record.workdir, record.wrapper = workdir, substitute_arguments(spec.wrapper, values)
        error, secrets = None, {}
        try:
            secrets = {name: self._read_secret(name) for name in spec.secrets}
        except CannotStart as problem:
            error = str(problem)
        fixed: Variables = {**own, **_gang_variables(assignment), **gpu_variables}
        steps = [self._step(record, index, values, fixed, secrets) for index in range(len(spec.steps))]
        if not error and not all(step["argv"] for step in steps):
            error = "a step's command is empty once its parameters are filled in"
        return {
            "token": assignment.token,
            "mark": record.mark,
            "steps": steps,
            "wrapper": record.wrapper,
            # The folder of a wrapped job may exist only inside its container.
            "workdir": scratch if record.wrapper and not os.path.isdir(workdir) else workdir,
            "timeout": spec.timeout,
            "stall_timeout": spec.stall_timeout,
            "cpus": sorted(cpus) if cpus and spec.resources.pin_cpus else None,
            "user": self.user,
            "secrets": list(secrets.values()),
            "max_log_bytes": self._config.max_log_bytes,
            "error": error,
        }

    def values(self, record: Record) -> Params:
        """What `${key}` stands for."""
        assignment = record.assignment
        return assignment.params | self._own_variables(assignment, self._state.scratch(assignment.token), record.port)

    def _step(self, record: Record, index: int, values: Params, fixed: Variables, secrets: dict[str, str]) -> StepPlan:
        assignment, spec, workdir = record.assignment, record.assignment.spec, record.workdir or "/"
        step = spec.steps[index]
        job: Variables = {}
        if isinstance(step.command, str):
            argv = ["/bin/sh", "-c", step.command]
            job |= {key: param_text(value) for key, value in assignment.params.items()}
        else:
            argv = substitute_arguments(step.command, values)
        job |= {name: self._expand(value, values) for name, value in (spec.env | step.env).items()}
        job = {name: value for name, value in job.items() if name not in secrets} | fixed
        path = [os.path.join(workdir, self._expand(folder, values)) for folder in spec.path]
        env: Variables = {**assignment.origin.search_env, **job, **secrets, "PWD": workdir}
        env["PATH"] = ":".join([*path, env.get("PATH") or self.environment.get("PATH", DEFAULT_PATH), self._state.bin])
        stdin = ""
        if record.wrapper and argv:
            inner, stdin = wrap(
                argv,
                mark=record.mark + index,
                variables=job,
                secrets=secrets,
                path=(path, self._state.bin),
                workdir=workdir,
                workdir_required=bool(spec.workdir),
            )
            argv = [*record.wrapper, *inner]
        else:
            env[MARK_VARIABLE] = str(record.mark + index)
        return {
            "name": step.name,
            "skip": not _applies(step, assignment),
            "argv": argv,
            "env": env,
            "stdin": stdin,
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
        if assignment.gang:
            variables["BENCHFLEET_HOSTS"] = ",".join(assignment.gang.hosts)
        return variables

    def _expand(self, text: str, values: Params) -> str:
        text = substitute(text, values)
        return self._home + text[1:] if text == "~" or text.startswith("~/") else text

    def _read_secret(self, name: str) -> str:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise CannotStart(f"{name!r} cannot name a secret; use letters, digits and '_'")
        path = f"{self._config.secrets_dir}/{name}"
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_SECRET_BYTES + 1)
        except OSError as error:
            raise CannotStart(f"the secret {name} is not on this node ({error.strerror}); put it in {path}") from error
        if len(data) > MAX_SECRET_BYTES:
            raise CannotStart(f"the secret in {path} is over {MAX_SECRET_BYTES // KIB} KiB")
        if not (text := os.fsdecode(data).removeprefix("\ufeff").strip()) or "\0" in text:
            raise CannotStart(f"the secret in {path} is empty, or is not UTF-8 text")
        return text


def _gang_variables(assignment: Assign) -> dict[str, str]:
    if not (assignment.gang and assignment.gang.hosts):
        return {}
    return {
        "MASTER_ADDR": assignment.gang.hosts[0],
        "MASTER_PORT": str(assignment.gang.master_port),
        "NNODES": str(len(assignment.gang.hosts)),
        "NODE_RANK": str(assignment.rank),
    }


def _applies(step: Step, assignment: Assign) -> bool:
    return holds(step.when, assignment.params) and step.ranks in ("all", "others" if assignment.rank else "first")
