"""The engine's commands for one attempt: to start its container, to run a step in it, and to remove it.

`keeper/own_container.py` is the other end of the two scripts here.
"""

import os
import pwd
import resource
import shlex
from typing import NamedTuple

from benchfleet_agent.images.devices import Devices, rdma_flags
from benchfleet_agent.images.engine import Engine
from benchfleet_agent.keeper.own_container import ADMITTED, CONTAINER_MARK, EVENTS
from benchfleet_agent.keeper.processes import MARK_VARIABLE
from benchfleet_agent.keeper.protocol import ContainerPlan, User, Variables
from benchfleet_agent.keeper.step import TERMINAL_SIZE
from benchfleet_agent.wrapper import mark_line
from benchfleet_proto.images import Mount

SHELL = "/bin/sh"
NUMA_CALLS = ["--cap-add", "SYS_NICE"]
"""Without it, Docker's seccomp profile refuses the calls by which numactl and NCCL place memory."""

# It lasts until its stdin closes, so no crash on the host can leave it running. The subshell makes it reap orphans.
# Root in a container can give files to other users, as tar does, and the job's user could then not delete them.
_MAIN = f"""trap '' HUP INT TERM
{mark_line(f'"${MARK_VARIABLE}"')}
echo up 1<>"$1/{EVENTS}" || exit
shift
(read -r _)
[ $# = 0 ] || chown -hR 0:0 "$@" 2>/dev/null
exit 0"""

# The engine would carry stdout and stderr apart, and so mix up their order. This shell's own "Terminated" is no part
# of the step's log.
_STEP = f"""exec 2>&1 3<"$1/$2" 4<>"$1/{EVENTS}"
{mark_line(f'"${MARK_VARIABLE}"')}
[ -t 1 ] && stty -opost rows {TERMINAL_SIZE[0]} cols {TERMINAL_SIZE[1]} <&1 2>/dev/null
echo "waits $2" >&4
eval "$(cat <&3)"
[ "${ADMITTED}" ] || exit 126
trap : TERM
benchfleet_step=$2
shift 2
echo "began $benchfleet_step" >&4
exec 2>/dev/null
(exec </dev/null 2>&1 3<&- 4>&-; exec "$@")
benchfleet_code=$?
echo "ended $benchfleet_step" >&4
exit $benchfleet_code"""


class ContainerParts(NamedTuple):
    """What an attempt's container is made of."""

    engine: Engine
    image_id: str | None
    """None for a set-up, whose `pull` step has yet to find it out."""
    devices: Devices


def container_name(token: str) -> str:
    return f"benchfleet-{token}"


def remove_command(program: str, token: str) -> list[str]:
    return [program, "rm", "--force", "--volumes", container_name(token)]


def step_command(engine: Engine, token: str, pipes: str, step: tuple[int, int], *, terminal: bool) -> list[str]:
    """What goes before a step's own arguments. `step` is its index and its mark."""
    flags = ["--env", f"{MARK_VARIABLE}={step[1]}", *["--tty"] * terminal]
    return [engine.program, "exec", *flags, container_name(token), SHELL, "-c", _STEP, "sh", pipes, str(step[0])]


def container_plan(
    container: ContainerParts,
    *,
    token: str,
    mark: int,
    user: User | None,
    mounts: list[Mount],
    sources: list[str],
    pipes: str,
    written: list[str],
    id_file: str,
) -> ContainerPlan:
    """`sources` are the host's paths that must exist, and `written` the folders that are to end up the user's."""
    engine = container.engine
    start = [
        *(engine.program, "run", "--rm", "--interactive", "--name", container_name(token), "--pull", "never"),
        *run_flags(container, user, mounts),
        *("--env", f"{MARK_VARIABLE}={mark + CONTAINER_MARK}", "--entrypoint", SHELL),
    ]
    # The owner of what the job's `mounts` show is not ours to change.
    declared = [f"{mount.target}/" for mount in mounts if mount.source in sources]
    own = [path for path in written if not any(target.startswith(f"{path}/") for target in declared)]
    arguments = ["-c", _MAIN, "sh", pipes, *(own if is_root_inside(engine, user) else [])]
    if container.image_id:
        start += [container.image_id, *arguments]
    else:
        start = [SHELL, "-c", f'exec {shlex.join(start)} "$(cat "$0")" "$@"', id_file, *arguments]
    return {"start": start, "remove": remove_command(engine.program, token), "sources": sources}


def run_flags(container: ContainerParts, user: User | None, mounts: list[Mount]) -> list[str]:
    """What the container gets of the host: its network, memory, user, devices and folders."""
    engine = container.engine
    return [
        *("--network", "host", "--shm-size", str(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))),
        *("--pids-limit", "-1", "--stop-timeout", "0", "--no-healthcheck", "--security-opt", "label=disable"),
        *_user_flags(engine, user),
        *_locked_memory_flags(engine),
        *([] if engine.is_podman else NUMA_CALLS),
        *container.devices.flags,
        *rdma_flags(),
        *(word for mount in mounts for word in ("--mount", _mount_text(mount))),
    ]


def user_variables(engine: Engine, user: User | None) -> Variables:
    """An image knows no user of the host's, and PyTorch, for one, fails without a name and a home to write in."""
    if is_root_inside(engine, user):
        return {}
    uid = _identity(user)["uid"]
    try:
        name = pwd.getpwuid(uid).pw_name
    except KeyError:
        name = str(uid)
    return {"HOME": "/tmp", "USER": name, "LOGNAME": name}


def _identity(user: User | None) -> User:
    return user or {"uid": os.geteuid(), "gid": os.getegid(), "groups": os.getgroups()}


def is_root_inside(engine: Engine, user: User | None) -> bool:
    return engine.is_rootless or _identity(user)["uid"] == 0


def _user_flags(engine: Engine, user: User | None) -> list[str]:
    """Whatever user the image names, its processes are the job's user's on the host, with that user's groups."""
    if engine.is_rootless:
        return ["--user", "0:0", *(["--group-add", "keep-groups"] if engine.is_podman else [])]
    me = _identity(user)
    groups = [word for group in sorted({*me["groups"]} - {me["gid"]}) for word in ("--group-add", str(group))]
    return ["--user", f"{me['uid']}:{me['gid']}", *groups, *(["--userns", "host"] if engine.remaps_users else [])]


def _locked_memory_flags(engine: Engine) -> list[str]:
    """Pinned buffers and RDMA need locked memory. A rootless engine cannot give more than its container inherits."""
    if engine.is_rootless:
        return []
    most = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] if engine.is_podman else -1
    return ["--ulimit", f"memlock={most}:{most}"]


def _mount_text(mount: Mount) -> str:
    """A row of CSV, so that no path can add an option. Unlike `--volume`, it never creates a path that is missing."""
    fields = ["type=bind", f"source={mount.source}", f"target={mount.target}", *["readonly"] * mount.read_only]
    return ",".join('"{}"'.format(one.replace('"', '""')) if {*one} & {*',"'} else one for one in fields)
