"""Who submits, and from where."""

import os
import pwd

from benchfleet_proto.spec import Origin

SEARCH_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "PYENV_VERSION")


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
    return Origin(owner=owner, folder=folder if folder and _is_text(folder) else None, search_env=search_env)


def _is_text(value: str) -> bool:
    return value.encode(errors="replace").decode() == value
