"""From a file, a dict or a command, and the flags that override it, to a checked spec."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from benchfleet.jobfile.formats import read_document
from benchfleet.jobfile.job_kinds import REFERENCE, valid_name
from benchfleet.jobfile.keys import JOB, RESOURCES
from benchfleet.jobfile.kinds import Many, Named, Text, as_number
from benchfleet.jobfile.matrix import expand_here, read_matrix
from benchfleet.jobfile.problems import KeyPath, KeyProblem, path_text, shown, suggestion
from benchfleet.jobfile.validate import refuse_visibility_variables, validate_spec
from benchfleet.jobfile.validate_matrix import check_near_misses
from benchfleet_proto.errors import InputError
from benchfleet_proto.job_secrets import secrets_in_command
from benchfleet_proto.masking import masked
from benchfleet_proto.spec import MAX_STEPS, Check, JobSpec, MetricPattern, Resources, RuleSpec, Source, Step

JobSource = str | Path | Mapping[str, object] | Sequence[str]
NodeGlob = Callable[[str, str], list[str]]

_FLAGS = "name gpus vram timeout queue_timeout max_attempts priority repeat env set on exclusive on_drained"


def load_job(
    source: JobSource, overrides: Mapping[str, object] = {}, *, glob: NodeGlob | None = None, is_sweep: bool = True
) -> JobSpec:
    """Read a job file (a path), a job file's content (a mapping) or a command (a list).

    `overrides` may hold `set`, and any key of the top level or of `resources`; None counts as not given.
    `glob(pattern, node)` expands a matrix's glob on a node. It is given the first entry of `on`, which may itself be a
    pattern. Without it, or without `on`, globs are expanded here. A matrix that is to be searched, and so is no
    sweep, may have any number of cells.
    """
    file = _file(source)
    try:
        changes = _read_overrides(overrides)
    except KeyProblem as problem:
        raise _flag_error(problem.path, problem.text) from None
    try:
        document = read_document(file) if file else source if isinstance(source, Mapping) else {"command": source}
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    try:
        job = JOB.read(document, ())
    except KeyProblem as problem:
        raise InputError(f"{file}: {problem}" if file else str(problem)) from None
    try:
        spec = _build(_merge(job, changes), source, glob)
        validate_spec(spec, is_sweep)
        refuse_visibility_variables(spec)
        check_near_misses(spec, ignored=changes.get("set", {}))
    except KeyProblem as problem:
        if flag := _overridden(problem.path, changes):
            raise _flag_error(flag, problem.text) from None
        raise InputError(f"{file}: {problem}" if file else str(problem)) from None
    return spec


def unset_revision_keys(source: JobSource, overrides: Mapping[str, object]) -> list[str]:
    """The keys in `source.rev` that the job's matrix has no axis for. Errors are left for `load_job` to report."""
    try:
        file = _file(source)
        document = read_document(file) if file else source if isinstance(source, Mapping) else {"command": source}
        job = JOB.read(document, ()) | _read_overrides(overrides)
    except InputError:
        return []
    axes = job["matrix"] if isinstance(job.get("matrix"), Mapping) else {}
    return [key for key in REFERENCE.findall(job.get("source", {}).get("rev", "")) if key not in axes]


def job_folder(source: JobSource) -> Path:
    """The folder that `files` and globs are relative to. The spec does not hold it: it is of this host alone."""
    file = _file(source)
    return Path(os.path.abspath(file.parent if file else "."))


def _file(source: JobSource) -> Path | None:
    return Path(os.path.expanduser(source)) if isinstance(source, str | os.PathLike) else None


def _read_overrides(overrides: Mapping[str, object]) -> dict[str, Any]:
    kinds = JOB.keys | RESOURCES.keys | {"set": Named(Many(Text()))}
    for key in overrides:
        if key not in kinds:
            raise InputError(f"a job has no option {shown(key)}; {suggestion(key, kinds)}")
    changes = {key: kinds[key].read(value, (key,)) for key, value in overrides.items() if value is not None}
    return {**changes.pop("resources", {}), **changes}


def _flag_error(path: KeyPath, text: str) -> InputError:
    key = str(path[0])
    if key not in _FLAGS.split():
        return InputError(f"option {path_text(path)}: {text}")
    return InputError(f"--{key.replace('_', '-')} {path_text(path[1:])}".rstrip() + f": {text}")


def _overridden(path: KeyPath, changes: Mapping[str, Any]) -> KeyPath | None:
    """The override that set the value at `path`, if one did."""
    match path:
        case ("matrix" | "set", key, *_) if key in changes.get("set", {}):
            return ("set", key)
        case ("env", key, *_):
            return path if key in changes.get("env", {}) else None
        case ("resources", key, *_) if key in changes:
            return path[1:]
        case (key, *_) if key in changes:
            return path
    return None


def _merge(job: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    resources = job.setdefault("resources", {})
    if "command" in changes or "steps" in changes:
        job.pop("command", None)
        job.pop("steps", None)
    for key, value in changes.items():
        if key == "env":
            job[key] = job.get(key, {}) | value
        else:
            (resources if key in RESOURCES.keys else job)[key] = value
    return job


def _build(job: dict[str, Any], source: JobSource, glob: NodeGlob | None) -> JobSpec:
    job.pop("$schema", None)
    job |= job.pop("repeat", {})
    steps = _steps(job)
    resources = job["resources"]
    on = tuple(resources.get("on", ()))
    resources |= resources.pop("gpus", {}) | {"on": on, "same_node": tuple(resources.get("same_node", ()))}
    if resources.get("each") == "node_pair":
        resources.setdefault("nodes", 2)

    def expand(pattern: str) -> tuple[Iterable[str], str]:
        if glob and on:
            return glob(pattern, on[0]), f"on the node {shown(on[0])}"
        return expand_here(pattern, job_folder(source))

    parts: dict[str, Any] = {
        "name": job.get("name") or _default_name(source, steps),
        "steps": steps,
        "matrix": read_matrix(job.get("matrix"), job.pop("set", {}), expand),
        "source": Source(**job["source"]) if "source" in job else None,
        "resources": Resources(**resources),
        "metrics": {name: MetricPattern(**fields) for name, fields in job.get("metrics", {}).items()},
        "checks": [_check(Check(**fields), steps) for fields in job.get("checks", [])],
        "rules": [RuleSpec(**fields) for fields in job.get("rules", [])],
    }
    return JobSpec(**job | parts)


def _steps(job: dict[str, Any]) -> list[Step]:
    if "command" in job:
        if "steps" in job:
            raise KeyProblem(("command",), "a job has either a command or steps; make this command one of the steps")
        return [Step(name="main", command=job.pop("command"))]
    if not job.get("steps"):
        for key in ("matrix", "env"):
            if isinstance(job.get(key), Mapping) and "command" in job[key]:
                raise KeyProblem((key, "command"), f"it belongs {JOB.where}")
        raise KeyProblem((), "there is nothing to run; add 'command', or 'steps'")
    if len(job["steps"]) > MAX_STEPS:
        raise KeyProblem(("steps",), f"a job may have {MAX_STEPS} steps; join some into one script")
    return [Step(**{"name": f"step{number}"} | fields) for number, fields in enumerate(job["steps"], start=1)]


def _check(check: Check, steps: list[Step]) -> Check:
    number = as_number(check.against)
    if number is None or any(step.name == check.against for step in steps):
        return check
    return msgspec.structs.replace(check, against=number)


def _default_name(source: JobSource, steps: list[Step]) -> str:
    if file := _file(source):
        return valid_name(file.stem)
    secrets, written = secrets_in_command(steps[0].command), steps[0].command
    command = masked(written, secrets) if isinstance(written, str) else [masked(word, secrets) for word in written]
    words = [word for word in command.split() if "=" not in word] if isinstance(command, str) else command
    return valid_name(os.path.basename(words[0]) if words else "")
