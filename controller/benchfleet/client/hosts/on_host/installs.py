"""The installs that were carried to this host. Each is a virtual environment, shared by the nodes that use it."""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path
from typing import BinaryIO

from benchfleet.plumbing.private_files import private_folder, write_private
from benchfleet_proto.errors import BenchfleetError

CHECK_SECONDS = 300
SPARE_BYTES = 32 * 2**20
"""The room that must be left beside an install, for bytecode and the agent's state."""


def python_of(root: Path, name: str) -> Path:
    return root / "installs" / name / "bin" / "python"


def claim(root: Path, holder: Path, name: str, size: int) -> bool:
    """Note in the folder `holder` that it uses this install. Returns False if the install must still be sent."""
    write_private(private_folder(holder) / "installs", " ".join({name, *_claims(holder)}))
    if python_of(root, name).exists():
        return True
    free = shutil.disk_usage(root).free
    if free < size + SPARE_BYTES:
        raise BenchfleetError(
            f"the disk that holds {root} is full: it has {free >> 20} MiB free, and the install needs "
            f"{(size + SPARE_BYTES) >> 20} MiB; free some room, or name a folder on another disk with --dir"
        )
    return False


def unpack(root: Path, name: str, archive: BinaryIO, modules: list[str]) -> str:
    """Make an install of the archive's packages. If `modules` cannot be imported there, drop it and say why."""
    draft = Path(tempfile.mkdtemp(prefix=".new-", dir=private_folder(root / "installs")))
    try:
        # What `venv` would do, which Debian and Ubuntu leave out of their Python.
        interpreter = Path(sys.executable).resolve()
        (draft / "bin").mkdir()
        (draft / "bin" / "python").symlink_to(interpreter)
        (draft / "pyvenv.cfg").write_text(f"home = {interpreter.parent}\ninclude-system-site-packages = false\n")
        packages = sysconfig.get_path("purelib", "posix_prefix", {"base": str(draft)})
        with tarfile.open(fileobj=archive, mode="r:gz") as files:
            files.extraction_filter = getattr(tarfile, "data_filter", None)  # Before 3.11.4 there are no filters.
            files.extractall(packages)
        check: list[str | Path] = [draft / "bin" / "python", "-I", "-c", f"import {', '.join(modules)}"]
        result = subprocess.run(check, stdin=subprocess.DEVNULL, capture_output=True, timeout=CHECK_SECONDS)
        if result.returncode:
            return result.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit {result.returncode}"
        try:
            draft.rename(root / "installs" / name)
        except OSError:
            # A host that shares this folder may have been quicker.
            if not python_of(root, name).exists():
                raise
        return ""
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def release(root: Path, holder: Path, keep: str | None) -> None:
    """Give up the holder's installs but `keep` and those that an older keeper runs. Delete any that none holds now."""
    running = _command_lines()
    claims = _claims(holder)
    kept = {name for name in claims if keep and (name == keep or os.fsencode(python_of(root, name)) in running)}
    if kept:
        write_private(holder / "installs", " ".join(kept))
    else:
        (holder / "installs").unlink(missing_ok=True)
    held = {name for path in root.glob("*/*/installs") for name in _claims(path.parent)}
    for name in claims - held:
        shutil.rmtree(root / "installs" / name, ignore_errors=True)


def _claims(holder: Path) -> set[str]:
    try:
        return set(filter(str.isalnum, (holder / "installs").read_text().split()))
    except (FileNotFoundError, IsADirectoryError):
        return set()


def _command_lines() -> bytes:
    lines = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            lines.append(path.read_bytes())
    return b"\n".join(lines)
