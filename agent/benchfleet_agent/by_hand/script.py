"""The text of the script: variables, folder, container and steps, for any POSIX shell."""

import shlex
from dataclasses import dataclass

from benchfleet_agent.by_hand.words import Words, is_identifier
from benchfleet_agent.keeper.protocol import Variables
from benchfleet_proto.spec import Step

_SEND_SECRETS = r"""
# Secrets go in on stdin, since anyone on the host can read a process's arguments.
secrets() { for name; do printf "export %s='%s'\n" "$name" "$(printenv "$name" | sed "s/'/'\\\\''/g")"; done; }"""
_AWAIT = """
# Waits until the URL $1 answers, for $2 seconds, or until the last background step ends.
ready() {
    left=$2
    until curl --silent --fail --noproxy '*' --max-time 2 --output /dev/null "$1"; do
        [ $((left -= 1)) -gt 0 ] && kill -0 $! 2>/dev/null && sleep 1 || { echo "$1 is not ready" >&2; return 1; }
    done
}"""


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
        for name, file in self.declared_secrets.items():
            lines.append(f"[ -n \"${name}\" ] || {name}=$(tr -d '\\r' <{shlex.quote(file)}) || exit; export {name}")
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
        endings = ['rmdir "$BENCHFLEET_SCRATCH" 2>/dev/null || echo "the scratch folder is $BENCHFLEET_SCRATCH" >&2']
        if self.container:
            endings.insert(0, f"{words.join(self.container.remove)} >/dev/null")
        if any(command.step.background for command in self.commands):
            lines.append("background=")
            endings.insert(0, 'for group in $background; do kill -TERM "-$group" 2>/dev/null; done')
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
        return lines

    def _steps(self, words: Words) -> list[str]:
        first, *others = (command.variables for command in self.commands)
        shared = {name: value for name, value in first.items() if all(other.get(name, 0) == value for other in others)}
        lines = ["", *_settings(shared, words)]
        if not others and (only := self.commands[0]).step.on_error == "stop" and not only.step.background:
            return [*lines, "", *words.comment(only.text), self._start(only, words)]
        lines.append("status=0")
        for command in self.commands:
            step, own = command.step, {name: value for name, value in command.variables.items() if name not in shared}
            noted = "|| true" if step.on_error == "continue" else '|| { code=$?; [ "$status" != 0 ] || status=$code; }'
            lines += ["", *words.comment(f"{step.name}: {command.text}")]
            lines.append("if true; then" if step.always else 'if [ "$status" = 0 ]; then')
            lines += ["    (", *(f"        {line}" for line in (*_settings(own, words), self._start(command, words)))]
            lines.append('    ) & background="$background $!"' if step.background else f"    ) {noted}")
            if step.ready:
                lines.append(f"    ready {words.quote(step.ready)} {step.ready_timeout:.0f} {noted}")
            lines.append("fi")
        return [*lines, 'exit "$status"']

    def _start(self, command: Command, words: Words) -> str:
        """The line that runs a step. A background step leads a process group, so that all of it can be ended."""
        odd = [f"{name}={value}" for name, value in command.variables.items() if value and not is_identifier(name)]
        # Without `env`, the shell would take a program such as `echo` or `time` for its own.
        launcher = ["env", *odd] if odd or "/" not in command.argv[0] else []
        line = "exec setsid " * command.step.background + words.join([*launcher, *command.argv])
        if command.takes_secrets:
            return f"{line} <<END\n$(secrets {' '.join(self.declared_secrets)})\nEND"
        return f"{line} </dev/null"


def _settings(variables: Variables, words: Words) -> list[str]:
    named = {name: value for name, value in variables.items() if is_identifier(name)}
    unset = [name for name, value in named.items() if value is None]
    exports = [f"export {name}={words.quote(value)}" for name, value in named.items() if value is not None]
    return [*exports, f"unset {' '.join(unset)}"] if unset else exports
