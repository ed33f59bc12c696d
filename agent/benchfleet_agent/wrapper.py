"""Carrying a job into `toolbox run`, `podman exec` or `docker exec`, which drop its environment and its folder."""

from shlex import quote
from typing import NamedTuple

from benchfleet_agent.keeper.processes import MARK_VARIABLE
from benchfleet_agent.keeper.protocol import Variables


class Entry(NamedTuple):
    """What a step must be given again inside a container."""

    oom_score: int | None
    variables: Variables
    secrets: dict[str, str]
    path: tuple[list[str], str]
    """What goes before and after the container's own PATH."""
    folders: list[str]
    """The folders of `path` that must exist."""
    workdir: str
    workdir_required: bool


def wrap(argv: list[str], mark: int | None, entry: Entry) -> tuple[list[str], str]:
    """The arguments to put after the wrapper's own, and its stdin.

    Secrets travel on stdin, as anyone on the host can read a process's arguments. A script that is run by hand has no
    `mark` and no OOM score.
    """
    variables, secrets = entry.variables, entry.secrets
    lines = _entry_lines(entry, "wrapper")
    if mark is not None:
        variables, lines = {MARK_VARIABLE: str(mark)} | variables, [mark_line(str(mark)), *lines]
    if secrets:
        lines.append('eval "$(cat)"')
    for name in secrets:
        advice = f"the secret {name} did not get through the wrapper; add -i or `-e {name}` to it"
        lines.append(f'[ -n "${name}" ] || {_refuse(advice, 126)}')
    lines.append('exec "$@" </dev/null')
    unset = [word for name, value in variables.items() if value is None for word in ("-u", name)]
    settings = [f"{name}={value}" for name, value in variables.items() if value is not None]
    shell = ["/bin/sh", "-c", "\n".join(lines), "sh"]
    stdin = "".join(f"export {name}={quote(value)}\n" for name, value in secrets.items())
    return ["env", *unset, *settings, *shell, *argv], stdin


def settings_script(entry: Entry) -> str:
    """The whole entry as shell code, for a job's own container. None of it goes on a command line."""
    lines = [
        f"unset {name}" if value is None else f"export {name}={quote(value)}"
        for name, value in (entry.variables | entry.secrets).items()
        if is_identifier(name)
    ]
    return "\n".join([*lines, *_entry_lines(entry, "container")])


def is_identifier(name: str) -> bool:
    """Whether a shell can have a variable of this name."""
    return name.isascii() and name.isidentifier()


def mark_line(mark: str) -> str:
    """Shell code that marks the shell. The file-lock limit is -x in bash and busybox, and -w in dash."""
    return f"{{ ulimit -S -x {mark} || ulimit -S -w {mark}; }} 2>/dev/null"


def _entry_lines(entry: Entry, place: str) -> list[str]:
    (before, after), workdir = entry.path, entry.workdir
    no_folder = _refuse(f"the workdir {workdir!r} does not exist inside the {place}", 127)
    lines = [] if entry.oom_score is None else [f"{{ echo {entry.oom_score} >/proc/self/oom_score_adj; }} 2>/dev/null"]
    lines += [
        f"cd {quote(workdir)} 2>/dev/null || {no_folder if entry.workdir_required else ':'}",
        f'export PATH={quote("".join(f"{folder}:" for folder in before))}"$PATH":{quote(after)}',
    ]
    for folder in entry.folders:
        complaint = f"the path folder {folder!r} does not exist inside the {place}"
        lines.append(f"[ -d {quote(folder)} ] || {_refuse(complaint, 126)}")
    return lines


def _refuse(message: str, exit_code: int) -> str:
    return f"{{ printf 'benchfleet: %s\\n' {quote(message)} >&2; exit {exit_code}; }}"
