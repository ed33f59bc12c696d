"""What a record says of an attempt's commands and variables, and which names in them are worth a look."""

import hashlib
import os
import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from benchfleet_agent.images.mounts import host_path
from benchfleet_agent.provenance.expansion import filled_in
from benchfleet_agent.provenance.names import Name, NameFinder
from benchfleet_agent.provenance.uses import Use, Uses, use_of_value
from benchfleet_proto.images import Mount
from benchfleet_proto.masking import masked
from benchfleet_proto.messages import Assign
from benchfleet_proto.record import Input
from benchfleet_proto.spec import ShippedFile, Step, param_text
from benchfleet_proto.substitution import substitute, substitute_arguments
from benchfleet_proto.text import as_text

MAX_TEXT_CHARACTERS = 1000
MAX_VARIABLES = 100
MAX_SHIPPED_NAMED = 32

_NEVER_INPUTS = ("/dev/", "/proc/", "/sys/")
_CONTAINER_TOOLS = re.compile(r"docker|podman|toolbox|distrobox.*|apptainer|singularity|enroot|nerdctl|kubectl|chroot")


class Launch(NamedTuple):
    """A step that is to run, as the planner resolved it."""

    step: Step
    arguments: list[str]
    """What is run, without the wrapper."""
    keys: dict[str, str]
    """The matrix keys, which a string command gets as variables."""
    given: dict[str, str]
    """The values of `env` and of the submitting shell's tuning variables, filled in."""
    variables: Mapping[str, str]
    """Every variable that a string command can expand, except secrets."""
    path: str
    """Where bare program names are looked for. `$PATH` stands for what the job inherits."""

    def finder(self, workdir: str) -> NameFinder:
        return NameFinder(workdir, self.variables, self.variables["HOME"])

    def names(self, workdir: str) -> Iterable[Name]:
        if isinstance(self.step.command, str) and "$" not in self.step.command:
            return _names_without_variables(self.step.command, workdir, self.variables["HOME"])
        if isinstance(self.step.command, str):
            return self.finder(workdir).in_script(self.step.command)
        return self.finder(workdir).in_arguments(self.arguments) if self.arguments else ()


@lru_cache(maxsize=64)
def _names_without_variables(script: str, workdir: str, home: str) -> tuple[Name, ...]:
    """Find the names in a script that uses no variables. The answer is cached, for a sweep's cells to share."""
    return tuple(NameFinder(workdir, {}, home).in_script(script))


class Description(NamedTuple):
    environment: dict[str, str | bool]
    inputs: dict[Input, bool]
    """Each input, and whether it counts even if nothing has its name."""
    programs: dict[str, Input]
    """Each step's program, by its key in the environment."""
    uses: Uses


def describe(
    assignment: Assign,
    launches: list[Launch],
    wrapper: list[str],
    folders: tuple[str, tuple[str, ...]],
    secrets: Collection[str],
    mounts: list[Mount] | None = None,
) -> Description:
    """Describe an attempt. Its own variables, such as its port, are not filled in, so that repeats read alike.

    `folders` are its workdir, and those that the agent makes: the job's definition accounts for what they hold.
    Texts are masked before they are quoted or cut, after which a secret could not be recognised.
    `mounts` are those of the job's own container, if it has one. Its digest accounts for the files outside them.
    """
    described, (workdir, made) = Description({}, {}, {}, Uses()), folders
    for launch in launches:
        suffix = _suffix(assignment, launch.step)
        described.environment[f"command{suffix}"] = _bounded(command_text(assignment, launch.step, secrets))
        for written in _names(launch, wrapper, workdir):
            on_host = written.text if mounts is None else host_path(written.text, mounts)
            name = written._replace(text=on_host) if on_host and mounts else written
            described.uses.note(name.text, name.use, name.is_certain)
            if not on_host or name.is_only_written or not _may_be_an_input(name, workdir, made):
                continue
            path = name.path.replace("$PATH", launch.path) if name.is_program else "$PATH"
            found = Input(as_text(name.text), "", name.is_program, as_text(path))
            described.inputs[found] = (
                described.inputs.get(found) or name.is_certain or _looks_like_a_path(name, workdir)
            )
            if name.is_certain:
                described.programs.setdefault(f"program{suffix}", found)
    for key, value in islice(_given_variables(assignment, launches), MAX_VARIABLES):
        described.environment[key] = _bounded(masked(value, secrets))
    if setup := assignment.spec.setup:
        text = command_text(assignment, Step(name="setup", command=setup), secrets)
        described.environment["setup"] = _bounded(text)
    described.environment.update(_shipped(assignment.spec.shipped))
    return described


def _suffix(assignment: Assign, step: Step) -> str:
    return f".{step.name}" if len(assignment.spec.steps) > 1 else ""


def _given_variables(assignment: Assign, launches: list[Launch]) -> Iterable[tuple[str, str]]:
    origin, params = assignment.origin, assignment.params
    for name, value in (origin.behaviour_env | assignment.spec.env).items():
        yield f"env.{name}", substitute(value, params)
    for step in (launch.step for launch in launches):
        for name, value in step.env.items():
            yield f"env.{name}{_suffix(assignment, step)}", substitute(value, params)


def _names(launch: Launch, wrapper: list[str], workdir: str) -> list[Name]:
    names, finder = list(launch.names(workdir)), launch.finder(workdir)
    if wrapper:
        # A container has programs of its own, so the host's of the same names say nothing.
        if _CONTAINER_TOOLS.fullmatch(os.path.basename(wrapper[0])):
            names = [Name(one.text, use=one.use & ~Use.READ, is_only_written=one.is_only_written) for one in names]
            names = [name for name in names if "/" in name.text]
        names += finder.in_arguments(wrapper)
    for variable, value in (launch.keys | launch.given).items():
        if variable != "PATH":
            names += finder.in_value(value, use_of_value(variable, value))
    return names


def _may_be_an_input(name: Name, workdir: str, made: tuple[str, ...]) -> bool:
    """False for the job's folder and those above it, which hold its output too, and for what the agent has made."""
    holds_workdir = f"{workdir}/".startswith(name.text.rstrip("/") + "/")
    return not (holds_workdir or name.text.startswith((*made, *_NEVER_INPUTS)))


def _looks_like_a_path(name: Name, workdir: str) -> bool:
    """Whether an argument looks like a path, as opposed to a plain word such as `fast`."""
    folder, _, last = name.text.rpartition("/")
    return not name.is_program and (folder != workdir or "." in last)


def command_text(assignment: Assign, step: Step, secrets: Collection[str]) -> str:
    params, spec = assignment.params, assignment.spec
    words = substitute_arguments(spec.wrapper, params)
    if isinstance(step.command, list):
        words += substitute_arguments(step.command, params)
    else:
        script = filled_in(step.command, {key: param_text(value) for key, value in params.items()})
        if not words:
            return masked(script, secrets)
        words += ["sh", "-c", script]
    return shlex.join([masked(word, secrets) for word in words] if secrets else words)


def _shipped(files: list[ShippedFile]) -> Iterable[tuple[str, str]]:
    for file in files[:MAX_SHIPPED_NAMED]:
        yield f"file.{file.path}", f"shipped, {file.size} bytes, SHA-256 {file.sha256[:16]}"
    if others := files[MAX_SHIPPED_NAMED:]:
        yield "file.*", f"{len(others)} more shipped, {_digest(str([(file.path, file.sha256) for file in others]))}"


def _bounded(text: str) -> str:
    """Shorten a long text, adding a digest of the whole, so that two texts which differ late still differ."""
    return text if len(text) <= MAX_TEXT_CHARACTERS else f"{text[:MAX_TEXT_CHARACTERS]}… ({_digest(text)})"


def _digest(text: str) -> str:
    return f"SHA-256 {hashlib.sha256(text.encode()).hexdigest()[:16]}"
