"""What one user keeps for one cluster's allocations. The compute nodes read and write it, so it must be shared."""

import contextlib
import hashlib
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchfleet.broker.config_text import credentials_text
from benchfleet.plumbing.private_files import private_folder, write_private
from benchfleet_proto.credentials import Credentials

PREFIX = "slurm-"
LOGS_KEPT = 100
"""How many logs of ended allocations are kept."""
LOG_TAIL_BYTES = 8192
_LOGIN = "login.toml"
_ERROR = "benchfleet-agent: "

_SCRIPT = """\
#!/bin/sh
# Written by `benchfleet add --slurm`. It holds no secret: the login is in a file that only its owner can read.
root={root}
python={python}
own="$root/{prefix}$SLURM_JOB_ID"
fail() {{ echo "{error}$1" >&2; exit 2; }}

[ -x "$python" ] || fail "$(hostname) has no $python; install benchfleet in a folder that the compute nodes share"
# The login is named after this job, so it is made only once the job is queued. A listing refreshes NFS's cache.
tries=0
until ls "$root" "$own" > /dev/null 2>&1 && [ -f "$own/{login}" ]; do
    [ $((tries += 1)) -le 480 ] || fail "$(hostname) does not see $own; set BENCHFLEET_HOME to a shared folder"
    sleep 0.25
done

"$python" -P -m benchfleet_agent.main --creds "$own/{login}" --state-dir "$own/state" {flags} &
agent=$!
# Some signals go only to this shell.
trap 'kill -TERM $agent 2> /dev/null' TERM INT HUP USR1 USR2
until wait $agent; status=$?; ! kill -0 $agent 2> /dev/null; do :; done
[ ! -d "$own/state/workspaces" ] || find "$own/state/workspaces" -mindepth 1 -delete 2> /dev/null
exit $status
"""


def job_of(node: str) -> str:
    return node.removeprefix(PREFIX)


class AllocationFolder:
    """Each allocation has a log, and a folder with its login and its agent's state. Both are named after its node."""

    def __init__(self, home: Path, cluster_folder: Path) -> None:
        self.path = home / "slurm" / hashlib.blake2b(os.fsencode(cluster_folder.resolve()), digest_size=4).hexdigest()
        self.secrets = home / "slurm" / "secrets"

    def create(self) -> None:
        for folder in (self.path.parent.parent, self.path.parent, self.path):
            private_folder(folder)

    def script(self, agent_flags: Sequence[str]) -> str:
        flags = shlex.join([f"--secrets-dir={self.secrets}", *agent_flags])
        root, python = shlex.quote(str(self.path)), shlex.quote(sys.executable)
        return _SCRIPT.format(root=root, python=python, prefix=PREFIX, login=_LOGIN, flags=flags, error=_ERROR)

    def output_option(self) -> str:
        return f"--output={str(self.path).replace('%', '%%')}/{PREFIX}%j.log"

    def log(self, node: str) -> Path:
        return self.path / f"{node}.log"

    def nodes(self) -> list[str]:
        """The nodes that have or are about to get a login, oldest first."""
        names = (path.parent.name for path in self.path.glob(f"{PREFIX}*/started"))
        return sorted(names, key=lambda name: (len(name), name))

    def note(self, node: str) -> None:
        """Remember the node before it has a login, so that none is ever left without a record."""
        (private_folder(self.path / node) / "started").touch()

    def write_login(self, node: str, login: Credentials) -> None:
        write_private(self.path / node / _LOGIN, credentials_text(login))

    def clear(self, node: str) -> None:
        """Delete all of an ended allocation but its log, and the output that its agent has kept for jobs."""
        own = self.path / node
        for path in [*own.glob("state/*"), own / _LOGIN, own / "started"]:
            if not path.is_dir():
                path.unlink(missing_ok=True)
            elif path.name != "kept":
                shutil.rmtree(path, ignore_errors=True)
        for folder in (own / "state" / "kept", own / "state", own):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def drop_old_logs(self) -> None:
        live = set(self.nodes())
        ended = [log for log in self.path.glob(f"{PREFIX}*.log") if log.stem not in live]
        for log in sorted(ended, key=lambda log: (len(log.name), log.name))[:-LOGS_KEPT]:
            log.unlink(missing_ok=True)

    def error(self, node: str) -> str | None:
        """The error with which the node's agent or batch script ended."""
        return next((line.removeprefix(_ERROR) for line in self._last_lines(node) if line.startswith(_ERROR)), None)

    def broker_trouble(self, node: str) -> str | None:
        """What keeps the node's agent from the broker, unless it has got through since."""
        about = (entry for entry in self._last_events(node) if entry.get("event") in ("connected", "broker_trouble"))
        return next(about, {}).get("cause")

    def has_left(self, node: str) -> bool:
        """Whether the node's agent has been in the fleet, and has left it in good order."""
        return any(entry.get("event") == "left" for entry in self._last_events(node))

    def last_words(self, node: str) -> str | None:
        return self.error(node) or next((line for line in self._last_lines(node) if re.search(r"\w", line)), None)

    def _last_events(self, node: str) -> Iterator[dict[str, Any]]:
        for line in self._last_lines(node):
            with contextlib.suppress(ValueError):
                yield json.loads(line) if line.startswith("{") else {}

    def _last_lines(self, node: str) -> list[str]:
        """The end of the node's log, the last line first."""
        with contextlib.suppress(OSError), self.log(node).open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES, 0))
            return log.read().decode(errors="replace").splitlines()[::-1]
        return []
