"""Checks that span several keys. The controller runs them on every submission, whoever built the spec."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator

import msgspec

from benchfleet.jobfile.problems import KeyPath, KeyProblem, shown, suggestion
from benchfleet.jobfile.validate_image import validate_image
from benchfleet.jobfile.validate_matrix import check_variable_name, step_path, validate_matrix
from benchfleet_proto.categories import DEFAULT_ACTIONS
from benchfleet_proto.errors import InputError
from benchfleet_proto.matrix import cell_bound
from benchfleet_proto.spec import MAX_JOBS_PER_SUBMISSION, MAX_SPEC_BYTES, Check, JobSpec, Matrix, Resources, param_text
from benchfleet_proto.substitution import check_inserted_size
from benchfleet_proto.transfer import MAX_SHIPPED_BYTES, MAX_SHIPPED_FILES, is_digest, is_plain_path
from benchfleet_proto.units import GIB, format_size
from benchfleet_proto.visible_devices import VISIBILITY_VARIABLES
from benchfleet_proto.workspaces import SETUP_STEP, has_workspace

MAX_LABEL_CHARACTERS = 128
"""The longest name of a step, a metric or a rule."""
MAX_SWEEP_PARAMETERS = 10_000_000
"""Cells times keys. The controller holds about 30 bytes for each."""
MAX_SWEEP_CHARACTERS = GIB
"""The text of all jobs' parameters, and what filling them in adds."""


def validate_spec(spec: JobSpec, is_sweep: bool = True) -> None:
    """Raises InputError, naming the key as a job file has it. Patterns are compiled, and so checked, elsewhere."""
    if is_sweep:
        _check_count(spec)
    _check_bytes(spec)
    _check_expansion(spec, is_sweep)
    _check_steps(spec)
    _check_environment(spec)
    _check_resources(spec.resources)
    _check_patterns(spec)
    for index, check in enumerate(spec.checks):
        _check_check(check, ("checks", index), [step.name for step in spec.steps])
    for key, paths in (("files", spec.files), ("artifacts", spec.artifacts)):
        for index, path in enumerate(paths):
            if not path or path.startswith(("/", "~")) or ".." in path.split("/"):
                folder = "the job file's folder" if key == "files" else "the folder that the job runs in"
                raise KeyProblem(
                    (key, index), f"{shown(path)} must lie inside {folder}; use a relative path without .."
                )
    _check_shipped(spec)
    _check_workspace(spec)
    validate_matrix(spec)
    validate_image(spec)


def refuse_visibility_variables(spec: JobSpec) -> None:
    """Refuse CUDA_VISIBLE_DEVICES and its like in a new submission. The node sets them to the job's GPUs."""
    for path, env in _env_tables(spec):
        for name in env:
            if name in (*VISIBILITY_VARIABLES, "GGML_VK_VISIBLE_DEVICES"):
                raise KeyProblem(
                    (*path, "env", name),
                    "benchfleet sets it to the GPUs that it gives the job. Ask for a number with `gpus` (--gpus, and 0 "
                    "for none). For certain ones, set CUDA_VISIBLE_DEVICES in the shell that submits a local job, or "
                    "start the agent with --gpus",
                )


def _env_tables(spec: JobSpec) -> list[tuple[KeyPath, dict[str, str]]]:
    return [((), spec.env), *((("steps", index), step.env) for index, step in enumerate(spec.steps))]


def _check_shipped(spec: JobSpec) -> None:
    paths = {file.path for file in spec.shipped}
    if len(spec.shipped) > MAX_SHIPPED_FILES or sum(file.size for file in spec.shipped) > MAX_SHIPPED_BYTES:
        raise KeyProblem(("files",), f"a job may ship {MAX_SHIPPED_FILES:,} files and {format_size(MAX_SHIPPED_BYTES)}")
    for file in spec.shipped:
        if not (is_plain_path(file.path) and is_digest(file.sha256)) or file.path.rpartition("/")[0] in paths:
            raise KeyProblem(("files",), f"{shown(file.path)} is not a file inside the job file's folder")


def _check_workspace(spec: JobSpec) -> None:
    if not has_workspace(spec) and b"${BENCHFLEET_SOURCE}" in msgspec.json.encode((spec.workdir, spec.path)):
        raise KeyProblem((), "${BENCHFLEET_SOURCE} is set only in a job that has a source or a setup; add one")
    if spec.setup and any(step.name == SETUP_STEP for step in spec.steps):
        raise KeyProblem(("steps",), "a step is named 'setup', as the job's own set-up is; rename the step")
    for commit in spec.commits.values():
        if not (is_plain_path(commit.manifest.path) and is_digest(commit.manifest.sha256)):
            raise KeyProblem(("source",), f"the commit {commit.id} was not shipped by benchfleet's own client")


def _check_count(spec: JobSpec) -> None:
    bound = cell_bound(spec.matrix)
    if bound * spec.repeat > MAX_JOBS_PER_SUBMISSION:
        count = f"{bound:,}" if bound < 10**18 else "over 10^18"
        repeats = f" × {spec.repeat:,} repeats" if spec.repeat > 1 else ""
        limit = f"the {MAX_JOBS_PER_SUBMISSION:,} jobs that one submission may have"
        raise KeyProblem(("matrix",), f"{count} cells{repeats} is more than {limit}; split the sweep, or use `tune`")


def _check_expansion(spec: JobSpec, is_sweep: bool) -> None:
    """Refuse a small spec that stands for huge jobs. Each key is counted with its longest value, so no cell is made."""
    matrix = spec.matrix or Matrix()
    longest: dict[str, str] = {}
    for params in itertools.chain(*matrix.axes.values(), (override.values for override in matrix.overrides)):
        for key, value in params.items():
            longest[key] = max(longest.get(key, ""), param_text(value), key=len)
    try:
        job_size = check_inserted_size(spec, longest) + sum(len(key) + len(text) for key, text in longest.items())
    except InputError as error:
        raise KeyProblem((), str(error)) from None
    if not is_sweep:
        return
    cells = cell_bound(matrix)
    if cells * len(longest) > MAX_SWEEP_PARAMETERS:
        limit = f"the {MAX_SWEEP_PARAMETERS:,} parameters that one submission may have"
        raise KeyProblem(("matrix",), f"{cells:,} cells × {len(longest):,} keys is more than {limit}; split the sweep")
    if (jobs := cells * spec.repeat) * job_size > MAX_SWEEP_CHARACTERS:
        size, limit = f"{jobs:,} jobs × {format_size(job_size)} of parameters", format_size(MAX_SWEEP_CHARACTERS)
        raise KeyProblem(("matrix",), f"{size} is more than {limit}; split the sweep, or put long values in files")


def _check_bytes(spec: JobSpec) -> None:
    try:
        size = len(msgspec.msgpack.encode(spec))
    except (UnicodeEncodeError, OverflowError):
        _find_bad_value(spec)
        raise
    if size > MAX_SPEC_BYTES:
        limit = f"more than the limit of {format_size(MAX_SPEC_BYTES)}"
        fix = "shorten the longest axis, or move long commands into a script"
        raise KeyProblem((), f"the job's definition takes {format_size(size)}, {limit}; {fix}")
    if rb"\u0000" in msgspec.json.encode(spec):
        _find_bad_value(spec)


def _find_bad_value(spec: JobSpec) -> None:
    """Name the key whose value cannot be stored, or cannot be given to a program."""
    for path, value in _scalars(spec, ()):
        if path[0] == "steps":
            path = (*step_path(spec, int(path[1])), *path[2:]) if path[1:] else path
        elif path[:2] == ("matrix", "axes"):
            path = ("matrix", *path[2:4])
        if isinstance(value, int) and not -(2**63) <= value < 2**64:
            raise KeyProblem(path, f"{shown(value)} does not fit in 64 bits; use a smaller number")
        if isinstance(value, str) and (found := re.search("[\0\ud800-\udfff]", value)):
            fault = "a NUL byte, which no program can be given" if found[0] == "\0" else "bytes that are not UTF-8"
            raise KeyProblem(path, f"{shown(value)} holds {fault}; remove them, or move them into a file")


def _scalars(value: object, path: KeyPath) -> Iterator[tuple[KeyPath, object]]:
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key), key
            yield from _scalars(item, (*path, key))
    else:
        yield path, value


def _check_labels(labels: Iterable[tuple[KeyPath, str]]) -> None:
    seen = set()
    for path, label in labels:
        if not 0 < len(label) <= MAX_LABEL_CHARACTERS or not label.isprintable():
            raise KeyProblem(path, f"{shown(label)} must be 1 to {MAX_LABEL_CHARACTERS} printable characters")
        if label in seen:
            raise KeyProblem(path, f"{shown(label)} is used twice; rename one")
        seen.add(label)


def _check_steps(spec: JobSpec) -> None:
    _check_labels((("steps", index, "name"), step.name) for index, step in enumerate(spec.steps))
    for index, step in enumerate(spec.steps):
        if step.ready is None:
            continue
        path = ("steps", index, "ready")
        if not step.background:
            raise KeyProblem(path, "only a background step can become ready; add background = true")
        if not step.ready.lower().startswith(("http://", "https://", "${")):
            raise KeyProblem(path, "expected a URL such as http://127.0.0.1:${BENCHFLEET_PORT}/health")
    if all(step.background for step in spec.steps):
        raise KeyProblem(("steps",), "every step is in the background, so the job would end at once; add another")


def _check_environment(spec: JobSpec) -> None:
    secrets = set(spec.secrets)
    for index, name in enumerate(spec.secrets):
        if "=" in name:
            # The rest is probably the secret itself, which must not be printed.
            raise KeyProblem(("secrets", index), "give only the name; the value is read on the host")
        check_variable_name(name, ("secrets", index))
    for path, env in _env_tables(spec):
        for name in env:
            check_variable_name(name, (*path, "env", name))
            if name in secrets:
                raise KeyProblem((*path, "env", name), "is also in secrets, which are read on the host; keep one")


def _check_resources(resources: Resources) -> None:
    if resources.each == "node_pair":
        if resources.nodes != 2:
            raise KeyProblem(("resources", "nodes"), 'each = "node_pair" gives every job 2; leave it out')
        if resources.near:
            raise KeyProblem(("resources", "near"), 'each = "node_pair" pairs nodes across switches too; leave it out')
    elif resources.each and resources.nodes > 1:
        text = 'pins each job to one node, so nodes must be 1; remove one of them, or write each = "node_pair"'
        raise KeyProblem(("resources", "each"), text)
    if resources.expect and not resources.each:
        raise KeyProblem(("resources", "expect"), 'counts the jobs that each makes; add each = "node", "gpu" or "pair"')
    pinned = {"gpu": 1, "pair": 2}.get(resources.each or "")
    if pinned and not {resources.gpus, resources.prefer_gpus} <= {None, pinned}:
        raise KeyProblem(("resources", "gpus"), f'each = "{resources.each}" gives every job {pinned}; leave it out')


def _check_patterns(spec: JobSpec) -> None:
    _check_labels((("metrics", name), name) for name in spec.metrics)
    _check_labels((("rules", index, "id"), rule.id) for index, rule in enumerate(spec.rules))
    patterns: list[tuple[KeyPath, str]] = [(("metrics", name), one.pattern) for name, one in spec.metrics.items()]
    categories: list[tuple[KeyPath, str]] = [(("actions",), category) for category in spec.actions]
    for index, rule in enumerate(spec.rules):
        patterns.append((("rules", index), rule.pattern))
        categories.append((("rules", index, "category"), rule.category))
    for path, pattern in patterns:
        if not pattern:
            raise KeyProblem((*path, "pattern"), "is empty; write a regular expression")
    for path, category in categories:
        if category not in DEFAULT_ACTIONS:
            raise KeyProblem(path, f"there is no category {shown(category)}; {suggestion(category, DEFAULT_ACTIONS)}")


def _check_check(check: Check, path: KeyPath, steps: list[str]) -> None:
    for key in ("step", "against", "abs", "rel", "min", "max"):
        value = getattr(check, key)
        if isinstance(value, str) and value not in steps:
            raise KeyProblem((*path, key), f"there is no step {shown(value)}; {suggestion(value, steps)}")
        if isinstance(value, float) and not math.isfinite(value):
            raise KeyProblem((*path, key), f"expected a finite number, not {value}")
        if key in ("abs", "rel") and value is not None:
            if value < 0:
                raise KeyProblem((*path, key), "a tolerance cannot be negative; it applies in both directions")
            if check.against is None:
                raise KeyProblem((*path, key), "a tolerance needs 'against': a step or a number to compare with")
    if check.step is not None and check.step == check.against:
        raise KeyProblem((*path, "against"), "compares a step with itself; name another step")
    if check.min is not None and check.max is not None and check.min > check.max:
        raise KeyProblem((*path, "min"), f"{check.min:g} is above max ({check.max:g}), so nothing can pass; swap them")
