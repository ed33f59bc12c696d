"""Slurm's own commands: `sbatch`, `squeue` and `scancel`."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from benchfleet.local.daemon import daemon_environment
from benchfleet_proto.errors import InputError, UnreachableError
from benchfleet_proto.visible_devices import VISIBILITY_VARIABLES

ANSWER_SECONDS = 120.0
MAX_ERROR_CHARACTERS = 2000

_SEVERAL = "each allocation is one node, so give --count for more"
_REFUSED = {
    ("-a", "--array"): _SEVERAL,
    ("-M", "--clusters", "--cluster"): "run this on a login node of that cluster",
    ("-W", "--wait", "--test-only", "-Q", "--quiet"): "leave it out",
    ("--wrap",): "the batch job is benchfleet's agent; give it commands with `benchfleet run`",
}
_SETTINGS = re.compile(r"(BENCHFLEET|SBATCH|SLURM)_.*")
_NEVER_PASSED = re.compile(
    r"BENCHFLEET_(SERVER|CREDS|CONFIG|NODE|ADDRESS|STATE_DIR)|SBATCH_(ARRAY_INX|CLUSTERS|WAIT)"
    r"|SLURM_(?!CONF|JWT).*|SQUEUE_.*|SCANCEL_.*|" + "|".join(VISIBILITY_VARIABLES)
)
"""The caller's login, what describes the caller's host or allocation, and what would change the commands' meaning."""


@dataclass(frozen=True)
class Queued:
    """A job that has not ended."""

    state: str
    reason: str
    host: str


def parse_options(options: str | Sequence[str]) -> list[str]:
    """The words of sbatch's options. Raises `InputError` for any with which the job would not be one agent."""
    try:
        words = shlex.split(options.replace("\\\n", " ")) if isinstance(options, str) else list(options)
    except ValueError as error:
        raise InputError(f"cannot read the options for sbatch: {str(error).lower()}") from None
    words = words[1:] if words[:1] == ["sbatch"] else words
    for before, word in pairwise(["=", *words, "-"]):
        # sbatch would take it for the script, and run that in place of the agent.
        if not word.startswith("-") and ("=" in before or not before.startswith("-")):
            raise InputError(
                f"{word!r} is no option of sbatch; write them like --slurm '-p gpu --gres=gpu:8 -t 4:00:00'"
            )
        name, value = _option(before, word)
        if name in ("-N", "--nodes") and value not in ("1", "1-1"):
            raise InputError(f"--slurm cannot have {name} {value}: {_SEVERAL}")
        if advice := next((advice for names, advice in _REFUSED.items() if name in names), None):
            raise InputError(f"--slurm cannot have {name}: {advice}")
    return words


def asks_for_gpus(options: Sequence[str]) -> bool:
    named = (_option(word, following) for word, following in pairwise([*options, ""]))
    return any(name.startswith(("-G", "--gpus")) or (name == "--gres" and "gpu" in value) for name, value in named)


def submit(options: Sequence[str], script: str) -> str:
    """Queue a batch job, and return its id."""
    exports = any(word.startswith("--export") for word in options)
    answer = _run(["sbatch", "--parsable", *options], script, whole_shell=exports)
    # A site's filters may print lines of their own.
    if not (jobs := re.findall(r"^(\d+)(?:;\S+)?$", answer, re.MULTILINE)):
        raise InputError(f"sbatch gave no job id: {answer.strip()[:MAX_ERROR_CHARACTERS] or 'it printed nothing'}")
    return str(jobs[-1])


def own_jobs() -> dict[str, Queued]:
    """This user's jobs that have not ended, by id."""
    answer = _run(["squeue", "--all", "--noheader", f"--user={os.getuid()}", "--format=%i|%T|%N|%r"])
    rows = (line.strip().split("|", 3) for line in answer.splitlines() if line.count("|") >= 3)
    return {job: Queued(state, reason, host) for job, state, host, reason in rows}


def cancel(jobs: Sequence[str]) -> None:
    """Cancel these jobs, pending or running. Those that have ended are passed over."""
    if jobs:
        _run(["scancel", "--quiet", *jobs])


def _option(word: str, following: str) -> tuple[str, str]:
    """An option's name, and what would be its value."""
    name, equals, value = word.partition("=")
    if word.startswith("--") or not word.startswith("-"):
        return name, value if equals else following
    return word[:2], word[2:] or following


def _environment(whole_shell: bool) -> dict[str, str]:
    """What Slurm's commands get, and so by default the agent and its jobs: as little as the local cluster's daemons."""
    shell = {name: value for name, value in os.environ.items() if whole_shell or _SETTINGS.fullmatch(name)}
    return {name: value for name, value in (daemon_environment() | shell).items() if not _NEVER_PASSED.fullmatch(name)}


def _run(command: list[str], script: str = "", *, whole_shell: bool = False) -> str:
    program = command[0]
    try:
        done = subprocess.run(
            command,
            input=os.fsencode(script),
            capture_output=True,
            env=_environment(whole_shell),
            timeout=ANSWER_SECONDS,
        )
    except FileNotFoundError:
        raise InputError(f"there is no {program} on this host; run this on a login node of the Slurm cluster") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot run {program}: {error}") from None
    except subprocess.TimeoutExpired:
        raise UnreachableError(
            f"{program} did not answer in {ANSWER_SECONDS:.0f}s; is Slurm's controller up?"
        ) from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[-MAX_ERROR_CHARACTERS:] or f"exit status {done.returncode}"
        is_away = "unable to contact slurm controller" in said.lower()
        raise (UnreachableError if is_away else InputError)(f"{program} failed:\n{said}")
    return done.stdout.decode(errors="replace")
