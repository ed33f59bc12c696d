"""Starting and stopping a node's agent: as a systemd user unit that outlives the login, or else detached."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchfleet.local.detach import identity
from benchfleet.plumbing.private_files import write_private
from benchfleet_proto.errors import BenchfleetError

STOP_SECONDS = 10.0
SYSTEMCTL_SECONDS = 60.0
POLL_SECONDS = 0.02
MAX_LOG_BYTES = 32 * 2**20

_LOGIN_VARIABLES = ("SSH_", "XDG_SESSION_", "DISPLAY", "KRB5CCNAME", "PWD", "OLDPWD", "SHLVL")
"""The beginnings of variables that describe the ssh login, and are wrong once it has ended."""


class Service:
    def __init__(self, folder: Path) -> None:
        self.log = folder / "agent.log"
        self._pid_file = folder / "agent.pid"
        self._unit = f"benchfleet-agent-{folder.parent.name}-{folder.name}.service"
        settings = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        self._unit_file = settings / "systemd" / "user" / self._unit

    def is_running(self) -> bool:
        return bool(self._pid()) or (self._unit_file.exists() and _systemctl("is-active", self._unit))

    def start(self, command: Sequence[str]) -> bool:
        """Start the agent, in place of one that runs. Jobs go on. Returns True if it is a unit, which a boot starts.

        The command begins with the Python of an install.
        """
        self._stop_detached()
        if self.log.exists() and self.log.stat().st_size > MAX_LOG_BYTES:
            self.log.replace(self.log.with_suffix(".log.old"))
        self.log.touch(0o600)
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_LOGIN_VARIABLES)}
        if _has_lasting_manager():
            self._unit_file.parent.mkdir(parents=True, exist_ok=True)
            write_private(self._unit_file, unit_text(command, environment, self.log))
            if _systemctl("daemon-reload") and _systemctl("enable", self._unit) and _systemctl("restart", self._unit):
                return True
        self._remove_unit()
        with self.log.open("ab") as log:
            process = subprocess.Popen(
                [command[0], "-I", "-m", "benchfleet_agent.restarter", *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=environment,
                start_new_session=True,
            )
        write_private(self._pid_file, identity(process.pid) or "")
        return False

    def stop(self) -> None:
        self._stop_detached()
        self._remove_unit()

    def _remove_unit(self) -> None:
        if self._unit_file.exists():
            _systemctl("disable", "--now", self._unit)
            self._unit_file.unlink()
            _systemctl("daemon-reload")

    def _stop_detached(self) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            if pid := self._pid():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            deadline = time.monotonic() + STOP_SECONDS
            while self._pid() and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
        if pid := self._pid():
            raise BenchfleetError(f"its agent (pid {pid}) outlives SIGKILL; the host probably needs a reboot")
        self._pid_file.unlink(missing_ok=True)

    def _pid(self) -> int | None:
        try:
            recorded = self._pid_file.read_text()
            pid = int(recorded.partition(" ")[0])
        except (FileNotFoundError, ValueError):
            return None
        return pid if identity(pid) == recorded else None


def unit_text(command: Sequence[str], environment: Mapping[str, str], log: Path) -> str:
    """A user unit that does for the agent what `systemd/benchfleet-agent.service` does, as far as a user may."""
    # Jobs get the login's variables, as they do under a detached agent. Shell functions are no valid variables.
    variables = [f"{name}={value}" for name, value in environment.items() if name.isidentifier()]
    lines = [
        "[Unit]",
        "Description=benchfleet agent, started by `benchfleet add`",
        "# Every host that shares this home folder sees the unit.",
        f"ConditionHost={os.uname().nodename}",
        "StartLimitIntervalSec=0",
        "[Service]",
        "ExecStart=" + " ".join(map(_quoted, [command[0], *(word.replace("$", "$$") for word in command[1:])])),
        *(f"Environment={_quoted(variable)}" for variable in variables if variable.isprintable()),
        f"StandardOutput=append:{str(log).replace('%', '%%')}",
        "WorkingDirectory=/",
        "Restart=on-failure",
        "RestartSec=2s",
        "RestartPreventExitStatus=2 3",
        "KillMode=process",
        "Delegate=yes",
        "OOMPolicy=continue",
        "LimitMEMLOCK=infinity",
        "TasksMax=infinity",
        "[Install]",
        "WantedBy=default.target",
    ]
    return "\n".join(lines) + "\n"


def _quoted(word: str) -> str:
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%").replace("\n", "\\n") + '"'


def _has_lasting_manager() -> bool:
    """Whether systemd runs this user's units after the logout. That takes lingering, which most users may turn on."""
    user = str(os.getuid())
    return _systemctl("show-environment") and (
        _output("loginctl", "show-user", user, "--property=Linger") == "Linger=yes"
        or _output("loginctl", "--no-ask-password", "enable-linger", user) is not None
    )


def _systemctl(*words: str) -> bool:
    return _output("systemctl", "--user", *words) is not None


def _output(*command: str) -> str | None:
    """What a command prints, or None if it fails."""
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=SYSTEMCTL_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.decode(errors="replace").strip()
