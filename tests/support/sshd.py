"""A real sshd on loopback, with keys, settings and a home folder of its own, and an `ssh` that knows only those."""

import contextlib
import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from benchfleet.local.broker import choose_port
from benchmarks.rig import until

SSHD = shutil.which("sshd", path=f"{os.environ.get('PATH', '')}:/usr/sbin")


class Sshd:
    """Every name is this machine, so the hosts share one home folder. Put `bin` first on PATH to reach them."""

    def __init__(self, folder: Path, *settings: str) -> None:
        self.folder, self.home, self.bin = folder, folder / "home", folder / "bin"
        self.host_bin = folder / "host-bin"
        """The hosts' whole PATH."""
        self.config, self.known_hosts = folder / "ssh_config", folder / "known_hosts"
        self.port = choose_port(0, "127.0.0.1")
        for path in (self.home, self.bin, self.host_bin):
            path.mkdir(parents=True)
        for key in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        (self.host_bin / "python3").symlink_to(Path(sys.executable).resolve())
        for program in ("sh", "uname", "sleep", "cat", "env", "true"):
            (self.host_bin / program).symlink_to(shutil.which(program) or program)
        self.known_hosts.write_text(f"[127.0.0.1]:{self.port} {(folder / 'host_key.pub').read_text()}")
        self.config.write_text(
            f"Host *\nHostName 127.0.0.1\nPort {self.port}\nUser {getpass.getuser()}\nIdentitiesOnly yes\n"
            f"IdentityFile {folder}/user_key\nIdentityAgent none\nUserKnownHostsFile {self.known_hosts}\n"
            "GlobalKnownHostsFile /dev/null\nKexAlgorithms curve25519-sha256\n"
        )
        self.script(self.bin / "ssh", f'exec {shutil.which("ssh")} -F {shlex.quote(str(self.config))} "$@"')
        lines = [
            *settings,
            f"ListenAddress 127.0.0.1:{self.port}",
            f"HostKey {folder}/host_key",
            f"AuthorizedKeysFile {folder}/user_key.pub",
            f"SetEnv HOME={self.home} PATH={self.host_bin} BENCHFLEET_ENGINE=none",
            *("PidFile none", "StrictModes no", "PermitUserRC no", "PasswordAuthentication no"),
            "KbdInteractiveAuthentication no",
        ]
        (folder / "sshd_config").write_text("\n".join(lines) + "\n")

    def __enter__(self) -> "Sshd":
        assert SSHD
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        command = [SSHD, "-D", "-f", str(self.folder / "sshd_config"), "-E", str(self.folder / "sshd.log")]
        self._process = subprocess.Popen(command)
        until(self._listens, seconds=30)
        return self

    def __exit__(self, *_: object) -> None:
        for process in [*self.logins(), *self.processes()]:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        self._process.terminate()
        self._process.wait()

    def script(self, path: Path, text: str) -> None:
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)

    def configure(self, text: str) -> None:
        """Put settings before the others, which they then outrank."""
        self.config.write_text(f"{text}\n{self.config.read_text()}")

    def logins(self) -> list[psutil.Process]:
        """The server's process for each open connection."""
        return psutil.Process(self._process.pid).children()

    def processes(self, word: str = "") -> list[psutil.Process]:
        """What runs from the installs in the hosts' home folder, and has this word among its arguments."""
        lines = ((process, " ".join(process.info["cmdline"] or ())) for process in psutil.process_iter(["cmdline"]))
        return [process for process, line in lines if line.startswith(f"{self.home}/") and word in line]

    def _listens(self) -> bool:
        assert self._process.poll() is None, (self.folder / "sshd.log").read_text()
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False
