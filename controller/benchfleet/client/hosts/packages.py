"""The files of an install: benchfleet's own, and those of the libraries that it needs."""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchfleet.client.hosts.session import Survey
from benchfleet_proto.errors import BenchfleetError

AGENT_LIBRARIES = ("lz4", "msgspec", "nats-py", "nvidia-ml-py", "structlog")
"""What `agent/pyproject.toml` names, less the support for nkeys, since an added node logs in with a password."""
FETCH_SECONDS = 1800

Files = dict[str, Path]
"""Files here, by their paths under site-packages."""


def own_files(full: bool) -> Files:
    """The packages' files, from wherever they are imported, so an editable install serves as well as a wheel's."""
    files: Files = {}
    for name in ("benchfleet_proto", "benchfleet_agent", *["benchfleet"] * full):
        spec = importlib.util.find_spec(name)
        assert spec and spec.origin
        folder = Path(spec.origin).parent
        files |= _files_under(folder, folder.parent)
    return files


def direct_needs(full: bool) -> list[Requirement]:
    needs = map(Requirement, importlib.metadata.requires("benchfleet") or [])
    wanted = [need for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return wanted if full else [Requirement(name) for name in AGENT_LIBRARIES]


def installed_libraries(needs: Iterable[Requirement]) -> dict[str, importlib.metadata.Distribution]:
    """The libraries that are installed here for these needs, and for theirs in turn."""
    found: dict[str, importlib.metadata.Distribution] = {}
    pending, seen = list(needs), set()
    while pending:
        need = pending.pop()
        library = found.setdefault(canonicalize_name(need.name), importlib.metadata.distribution(need.name))
        for extra in {"", *need.extras}:
            if (library.name, extra) not in seen:
                seen.add((library.name, extra))
                theirs = map(Requirement, library.requires or [])
                pending += [one for one in theirs if not one.marker or one.marker.evaluate({"extra": extra})]
    return found


def installed_files(libraries: Iterable[importlib.metadata.Distribution]) -> Files:
    listed = (file for library in libraries for file in library.files or [])
    wanted = {
        str(file): Path(str(file.locate())) for file in listed if ".." not in file.parts and _is_source(file.name)
    }
    return {name: path for name, path in wanted.items() if path.is_file()}


def fetched_files(needs: Iterable[Requirement], host: Survey, folder: Path) -> Files:
    """Have pip, on this machine, fetch the libraries for another Python or processor. Raises with its complaint."""
    # Libraries that the protocol rests on keep their versions. The others may have dropped that Python.
    wanted = [
        f"{need.name}=={importlib.metadata.version(need.name)}" if need.name in AGENT_LIBRARIES else str(need)
        for need in needs
    ]
    if host.glibc:
        minor = int(host.glibc.split(".")[1])
        platforms = [*(f"manylinux_2_{older}" for older in range(minor, 16, -1)), "manylinux2014"]
    else:
        platforms = ["musllinux_1_2", "musllinux_1_1"]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-input", "--retries=1"]
    command += ["--only-binary=:all:", f"--target={folder}", f"--python-version={host.version}"]
    command += [f"--platform={platform}_{host.machine}" for platform in platforms]
    try:
        subprocess.run(
            [*command, *wanted], stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=FETCH_SECONDS
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        complaint = (error.stderr or b"").decode(errors="replace").strip().rpartition("\n")[2]
        raise BenchfleetError(complaint.removeprefix("ERROR: ")[:200] or "no answer") from error
    return {name: path for name, path in _files_under(folder, folder).items() if not name.startswith("bin/")}


def _files_under(folder: Path, base: Path) -> Files:
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names if _is_source(name))
    return {str(path.relative_to(base)): path for path in paths if "__pycache__" not in path.parts}


def _is_source(name: str) -> bool:
    return not (name.endswith(".pyc") or name.startswith("."))
