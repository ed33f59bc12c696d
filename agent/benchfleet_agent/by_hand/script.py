"""The text of the script: variables, folder, container and steps, for any POSIX shell."""

import shlex
from dataclasses import dataclass

from benchfleet_agent.by_hand.words import Words
from benchfleet_agent.keeper.protocol import Variables
from benchfleet_agent.wrapper import is_identifier
from benchfleet_proto.spec import Step

_SEND_SECRETS = r"""
# Secrets go in on stdin, since anyone on the host can read a process's arguments.
secrets() {
    for _name; do
        printf "export %s='%s'\n" "$_name" "$(command -p printenv "$_name" | command -p sed "s/'/'\\\\''/g")"
    done
}"""
_READ_SECRET = r"""
# Reads a secret's file as the agent does: without a byte order mark, or blank space at either end.
secret() { LC_ALL=C sed -z 's/^\xef\xbb\xbf//; s/^\s*//; s/\s*$//' "$1"; }"""
_AWAIT = """
# Waits until the URL $1 answers, for $2 seconds, or until the last background step ends.
ready() {
    _left=$2
    until curl --silent --fail --noproxy '*' --max-time 2 --output /dev/null "$1"; do
        [ $((_left -= 1)) -gt 0 ] && kill -0 $! 2>/dev/null && sleep 1 || { echo "$1 is not ready" >&2; return 1; }
    done
}"""
_CHECK_BACKGROUND = """
# Fails the job if a background step that it needs has ended, as the agent does.
check_background() {
    for _step in $_needed; do
        [ "$_status" != 0 ] || kill -0 "$_step" 2>/dev/null && continue
        wait "$_step"
        _status=$?
        echo "a background step ended with exit code $_status" >&2
        [ "$_status" != 0 ] || _status=1
    done
}"""
_SHELLS_OWN = frozenset(
    "IFS OPTIND PPID UID EUID GROUPS RANDOM SRANDOM SECONDS LINENO SHELLOPTS BASHOPTS BASHPID BASH_VERSINFO".split()  # noqa: SIM905
)
"""dash or bash would refuse to set these, change them, or act on them. So `env` gives them to the command."""


@dataclass(frozen=True)
class Command:
    """A step, as the host starts it."""

    step: Step
    text: str
    """For the reader: the command with its parameters filled in."""
    variables: Variables
    argv: list[str]
    takes_secrets: bool
    """True if it runs in a wrapper or a container, which reads the declared secrets from its stdin."""


@dataclass(frozen=True)
class Container:
    starts: list[list[str]]
    remove: list[str]


@dataclass(frozen=True)
class Script:
    notes: list[str]
    declared_secrets: dict[str, str]
    """The file of each, by name."""
    new_folders: list[str]
    """The variables that name a folder which is made anew for each run."""
    files: str | None
    """The folder that holds the shipped files."""
    cpus: str | None
    workdir: str
    container: Container | None
    commands: list[Command]

    def text(self, words: Words) -> str:
        body = [*self._preparations(words), *self._steps(words)]
        lines = ["#!/bin/sh", *(line for note in self.notes for line in words.comment(note)), ""]
        lines += [_READ_SECRET.lstrip()] if self.declared_secrets else []
        for name, file in self.declared_secrets.items():
            lines.append(f'[ -n "${name}" ] || {name}=$(secret {shlex.quote(file)}) || exit; export {name}')
        for name in words.secret_names.values():
            lines.append(f': "${{{name}:?set it to the secret that the job was given, which is not shown}}"')
        return "\n".join([*lines, *body]) + "\n"

    def _preparations(self, words: Words) -> list[str]:
        lines = [f"{name}=$(mktemp -d) || exit" for name in self.new_folders]
        if self.files:
            gone = "the copy of the files of the job is gone; run benchfleet show --script again"
            lines.append(
                f'cp -pR {shlex.quote(self.files)}/. "$BENCHFLEET_SCRATCH" || {{ echo "{gone}" >&2; exit 1; }}'
            )
        if self.cpus:
            lines.append(f"taskset --pid --cpu-list {shlex.quote(self.cpus)} $$ >/dev/null 2>&1")
        lines.append(f"cd {words.quote(self.workdir)} || exit")
        kept = 'echo "the scratch folder is $BENCHFLEET_SCRATCH" >&2'
        endings = [f'command -p rmdir "$BENCHFLEET_SCRATCH" 2>/dev/null || {kept}']
        if self.container:
            endings.insert(0, f"{words.join(self.container.remove)} >/dev/null")
        if any(command.step.background for command in self.commands):
            lines.append("_background= _needed=")
            endings.insert(0, 'for _group in $_background; do kill -TERM "-$_group" 2>/dev/null; done')
        lines += [
            "finish() {",
            *(f"    {line}" for line in endings),
            "}",
            "trap finish EXIT",
            "trap 'exit 130' INT TERM",
        ]
        if self.container:
            lines += (f"{words.join(start)} >/dev/null || exit" for start in self.container.starts)
        if any(command.takes_secrets for command in self.commands):
            lines.append(_SEND_SECRETS)
        if any(command.step.ready for command in self.commands):
            lines.append(_AWAIT)
        if any(_is_needed_in_background(command.step) for command in self.commands):
            lines.append(_CHECK_BACKGROUND)
        return lines

    def _steps(self, words: Words) -> list[str]:
        first, *others = (command.variables for command in self.commands)
        shared = {name: value for name, value in first.items() if all(other.get(name, 0) == value for other in others)}
        lines = ["", *_settings(shared, words)]
        if not others and (only := self.commands[0]).step.on_error == "stop" and not only.step.background:
            return [*lines, "", *words.comment(only.text), self._start(only, words)]
        lines.append("_status=0")
        has_to_check = False
        for command in self.commands:
            step, own = command.step, {name: value for name, value in command.variables.items() if name not in shared}
            noted = '|| { _code=$?; [ "$_status" != 0 ] || _status=$_code; }' if step.on_error == "stop" else "|| true"
            lines += ["", *words.comment(f"{step.name}: {command.text}")]
            lines.append("if true; then" if step.always else 'if [ "$_status" = 0 ]; then')
            lines += ["    (", *(f"        {line}" for line in (*_settings(own, words), self._start(command, words)))]
            lines.append('    ) & _background="$_background $!"' if step.background else f"    ) {noted}")
            if _is_needed_in_background(step):
                lines.append('    _needed="$_needed $!"')
                has_to_check = True
            if step.ready:
                lines.append(f"    ready {words.quote(step.ready)} {step.ready_timeout:.0f} {noted}")
            lines.append("fi")
            if has_to_check and not (step.background or step.always):
                lines.append("check_background")
        return [*lines, 'exit "$_status"']

    def _start(self, command: Command, words: Words) -> str:
        """The line that runs a step. A background step leads a process group, so that all of it can be ended."""
        odd = [f"{name}={value}" for name, value in command.variables.items() if value and not _can_export(name)]
        # Without `env`, the shell would take a program such as `echo` or `time` for its own.
        launcher = ["/usr/bin/env", *odd] if odd or "/" not in command.argv[0] else []
        line = 'exec "$(command -pv setsid)" ' * command.step.background + words.join([*launcher, *command.argv])
        if command.takes_secrets:
            return f"{line} <<END\n$(secrets {' '.join(self.declared_secrets)})\nEND"
        return f"{line} </dev/null"


def _is_needed_in_background(step: Step) -> bool:
    return step.background and step.on_error == "stop"


def _can_export(name: str) -> bool:
    return is_identifier(name) and name not in _SHELLS_OWN


def _settings(variables: Variables, words: Words) -> list[str]:
    named = {name: value for name, value in variables.items() if _can_export(name)}
    unset = [name for name, value in named.items() if value is None]
    exports = [f"export {name}={words.quote(value)}" for name, value in named.items() if value is not None]
    return [*exports, f"unset {' '.join(unset)}"] if unset else exports
