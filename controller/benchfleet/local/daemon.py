"""One background process of the local cluster, known by its pid file."""

import contextlib
import fnmatch
import json
import os
import re
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchfleet.local import detach
from benchfleet.plumbing.private_files import write_private
from benchfleet_proto.errors import UnreachableError
from benchfleet_proto.units import MIB

STOP_SECONDS = 10.0
POLL_SECONDS = 0.01
MAX_LOG_BYTES = 32 * MIB
KEPT_LOG_BYTES = MIB
_LAST_WORDS = re.compile(r"^(benchfleet(-agent)?: |.*\[FTL\] )")

KEPT_VARIABLES = (
    *("HOME", "USER", "LOGNAME", "SHELL", "LANG", "LANGUAGE", "LC_*", "TZ", "TMPDIR", "XDG_*"),
    *("PATH", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONUSERBASE", "DBUS_SESSION_BUS_ADDRESS"),
    *("*_PROXY", "*_proxy", "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("BENCHFLEET_ENGINE", "DOCKER_HOST"),
)


def daemon_environment() -> dict[str, str]:
    """The few variables that daemons, and so jobs, inherit. The rest would silently change every later benchmark."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in KEPT_VARIABLES)
    }
    search_path = [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(":") if entry]
    if Path(__file__).resolve().parents[2] in search_path:
        environment["PYTHONPATH"] = ":".join(map(str, search_path))
    return environment


class Daemon:
    def __init__(self, home: Path, name: str) -> None:
        self.name = name
        self.pid_file = home / "run" / f"{name}.pid"
        self.log = home / "logs" / f"{name}.log"
        self._log_start = 0

    def pid(self) -> int | None:
        """The process's id, or None unless the very process that was started is alive."""
        try:
            recorded = self.pid_file.read_text()
            pid = int(recorded.partition(" ")[0])
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        return pid if detach.identity(pid) == recorded else None

    def start(self, command: Sequence[str | Path], *, holding: Sequence[int] = ()) -> None:
        """Start the process. It keeps the descriptors in `holding` open, and no other of the caller's."""
        import subprocess

        with open(os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as log:
            self._log_start = log.tell()
            subprocess.run(
                [sys.executable, "-I", "-S", detach.__file__, self.pid_file, *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=daemon_environment(),
                pass_fds=holding,
                start_new_session=True,
                check=False,
            )

    def stop(self) -> bool:
        """Stop the process with SIGTERM, or else SIGKILL. Returns True if it was running."""
        was_running = self.pid() is not None
        for signals in ([signal.SIGTERM, signal.SIGCONT], [signal.SIGKILL]):
            for number in signals:
                if pid := self.pid():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number)
            deadline = time.monotonic() + STOP_SECONDS
            while self.pid() and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
        if pid := self.pid():
            raise UnreachableError(f"the local {self.name} (pid {pid}) outlives SIGKILL; see {self.log}")
        self.pid_file.unlink(missing_ok=True)
        return was_running

    def skip_output(self) -> None:
        self._log_start = self.log.stat().st_size if self.log.exists() else 0

    def output(self) -> str:
        """The end of what it has logged since `start` or `skip_output`."""
        with contextlib.suppress(FileNotFoundError), self.log.open("rb") as log:
            log.seek(max(self._log_start, self.log.stat().st_size - KEPT_LOG_BYTES))
            return log.read().decode(errors="replace")
        return ""

    def failure(self, what: str) -> UnreachableError:
        lines = [line for line in self.output().splitlines() if line.strip()]
        fatal = [line for line in lines if _LAST_WORDS.match(line)]
        cause = _sentence((fatal or lines)[-1]) if lines else "it logged nothing"
        return UnreachableError(f"the local {self.name} {what}: {cause[:500]}\nits log is {self.log}")

    def trim_log(self) -> None:
        """Empty a log that has grown too large, saving its end. The process appends, so it need not reopen the file."""
        if self.log.exists() and self.log.stat().st_size > MAX_LOG_BYTES:
            write_private(self.log.with_suffix(".log.old"), self.output())
            os.truncate(self.log, 0)


def _sentence(line: str) -> str:
    """A log line without its time stamp, be it plain, nats-server's or JSON."""
    with contextlib.suppress(ValueError, AttributeError):
        fields = json.loads(line).items()
        return ": ".join(str(value) for key, value in fields if key not in ("level", "timestamp"))
    return _LAST_WORDS.sub("", line, count=1)
