"""Finding nats-server, and what each version of it can do."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from benchfleet_proto.errors import UnreachableError

Version = tuple[int, ...]

OLDEST_VERSION = (2, 9, 10)
SYNC_VERSION = (2, 10, 0)
"""The first with `sync_interval`."""
REPLICATION_VERSION = (2, 10, 23)
"""Before this, killed servers could erase a replicated stream."""
SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/sbin")
"""Distributions put it here, which is not on a plain user's PATH."""
VERSION_SECONDS = 20


class NatsServer(NamedTuple):
    path: Path
    version: Version


def parse_version(text: str) -> Version | None:
    found = re.search(r"(\d+)\.(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else None


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def installed_path(home: Path) -> Path:
    return home / "bin" / "nats-server"


def version_of(path: Path) -> Version | None:
    """None if it does not run on this host."""
    try:
        result = subprocess.run(
            [path, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=VERSION_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return parse_version(result.stdout.decode(errors="replace"))


def find_nats_server(home: Path) -> NatsServer:
    """The first that is new enough: the one from `install-nats`, then PATH, then the system's."""
    problem = "nats-server is not installed"
    for folder in (str(installed_path(home).parent), *os.get_exec_path(), *SYSTEM_FOLDERS):
        if found := shutil.which("nats-server", path=folder):
            path = Path(found).absolute()
            version = version_of(path)
            if version and version >= OLDEST_VERSION:
                return NatsServer(path, version)
            flaw = f"is {dotted(version)}, older than {dotted(OLDEST_VERSION)}" if version else "does not run"
            problem = f"{path} {flaw}"
    raise UnreachableError(f"{problem}; run `benchfleet install-nats`, which needs no root")
