"""Who submits, and from where."""

import os
import pwd
import subprocess
import time
from functools import lru_cache
from pathlib import Path

from benchfleet_proto.spec import Origin

SEARCH_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "PYENV_VERSION")
GIT_SECONDS = 2.0


def current_owner() -> str:
    """A name for fair turns and for selectors. It is not a proof of identity."""
    if named := os.environ.get("BENCHFLEET_OWNER", "").strip() or os.environ.get("USER", "").strip():
        return named[:128]
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def current_origin(owner: str, local: bool) -> Origin:
    try:
        folder: str | None = os.getcwd()
    except OSError:
        folder = None
    names = SEARCH_VARIABLES if local else ()
    search_env = {name: os.environ[name] for name in names if name in os.environ and _is_text(os.environ[name])}
    folder = folder if folder and _is_text(folder) else None
    commit = _git_commit(folder, int(time.time())) if folder else None
    return Origin(owner=owner, folder=folder, git_commit=commit, search_env=search_env, reads_packed_logs=True)


@lru_cache(maxsize=1)
def _git_commit(folder: str, second: int) -> str | None:
    """`second` lets a burst of submissions share one call of git."""
    if not any(os.path.exists(parent / ".git") for parent in (Path(folder), *Path(folder).parents)):
        return None
    try:
        command = ["git", "-C", folder, "rev-parse", "--verify", "--quiet", "HEAD"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=GIT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.decode(errors="replace").strip()[:64] or None


def _is_text(value: str) -> bool:
    return value.encode(errors="replace").decode() == value
