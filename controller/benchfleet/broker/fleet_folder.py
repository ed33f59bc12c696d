"""The folder that `init` keeps. Every file in it is written from `fleet.json`, so any can be moved away."""

import contextlib
import json
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import msgspec

from benchfleet.broker.config_text import as_json, authorization_settings, credentials_text, jetstream_settings
from benchfleet.broker.fleet import Fleet
from benchfleet.broker.roles import User
from benchfleet.broker.store import holds_streams, make_private
from benchfleet.plumbing.disk import nearest_existing
from benchfleet.plumbing.private_files import locked, private_folder, write_private
from benchfleet_proto.errors import InputError

_HEADER = "# Written by `benchfleet init`, which writes it again at each change. Your own settings go in site.conf."


class FleetFolder:
    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.abspath(path.expanduser()))
        self.nats = self.path / "nats"
        self._state = self.path / "fleet.json"
        _check_path(self.path)

    def exists(self) -> bool:
        return os.path.exists(self._state)

    def credentials(self, role: str) -> Path:
        return self.path / "credentials" / f"{role}.toml"

    def node_credentials(self, node: str) -> Path:
        return self.path / "nodes" / f"{node}.toml"

    def user_credentials(self, person: str) -> Path:
        return self.path / "users" / f"{person}.toml"

    def logins(self) -> str | None:
        """The servers' list of logins and their permissions, as it was last written."""
        with contextlib.suppress(OSError):
            return (self.nats / "users.conf").read_text(errors="replace")
        return None

    def configs(self, fleet: Fleet) -> list[Path]:
        """The path of each server's configuration file, in the servers' order."""
        names = ["nats"] if len(fleet.servers) == 1 else [f"server{n}" for n in range(1, len(fleet.servers) + 1)]
        return [self.nats / f"{name}.conf" for name in names]

    def start_steps(self, fleet: Fleet, binary: str | Path = "nats-server") -> list[str]:
        """Lines that tell a person how to start the servers and a controller."""
        several = len(fleet.servers) > 1
        lines = [f"copy {self.nats} to the same path on each server"] if several else []
        for server, config in zip(fleet.servers, self.configs(fleet), strict=True):
            lines += [f"on {server.host}:", "  " + shlex.join([str(binary), "-c", str(config)])]
        flags = ["--creds", str(self.credentials("controller")), "--state-dir", "controller"]
        flags += ["--replicas", "3"] if several else ["--broker-disk", str(nearest_existing(Path(fleet.store)))]
        return [*lines, f"  benchfleet controller {shlex.join(flags)}"]

    def default_store(self) -> Path:
        """`store/` in this folder or, for a folder under /etc, the state folder of the systemd unit."""
        return Path("/var/lib/benchfleet-nats") if self.path.is_relative_to("/etc") else self.path / "store"

    def create(self, fleet: Fleet) -> None:
        _check_path(Path(fleet.store))
        with self._explaining_file_errors():
            if self.path.exists() and any(path.name != ".lock" for path in self.path.iterdir()):
                raise InputError(f"{self.path} holds other files; name a new or empty folder")
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with locked(private_folder(self.path) / ".lock"):
                if self.exists():
                    raise InputError(f"{self.path} has just been set up by another command")
                self._write(fleet)

    def read(self) -> Fleet:
        with self._explaining_file_errors():
            try:
                fleet = msgspec.json.decode(self._state.read_bytes(), type=Fleet)
            except msgspec.DecodeError as error:
                raise InputError(f"{self._state} is damaged ({error}); restore it from a copy") from error
        fleet.folder = fleet.folder or self._folder_in_settings(fleet)
        return fleet

    def has_moved(self, fleet: Fleet) -> bool:
        return fleet.folder is not None and os.path.realpath(fleet.folder) != os.path.realpath(self.path)

    def is_open_to_others(self) -> bool:
        """True if other users can read the passwords, as happens when a copy loses the modes of its files."""
        return bool(self.path.stat().st_mode & 0o011 and self._state.stat().st_mode & 0o044)

    @contextlib.contextmanager
    def editing(self) -> Iterator[Fleet]:
        """Lock the folder, yield the fleet, and write its files again. Nothing is written if the body raises."""
        with self._explaining_file_errors(), locked(self.path / ".lock"):
            fleet = self.read()
            before = set(map(self._file_of, fleet.users))
            yield fleet
            self._write(fleet)
            for path in before.difference(map(self._file_of, fleet.users)):
                path.unlink(missing_ok=True)

    def _file_of(self, user: User) -> Path:
        if user.person:
            return self.user_credentials(user.person)
        return self.node_credentials(user.node) if user.node else self.credentials(user.role)

    def _folder_in_settings(self, fleet: Fleet) -> str | None:
        """Where the folder was when release 0.2 wrote it, which only the path of the servers' certificate shows."""
        with contextlib.suppress(OSError, ValueError):
            if found := re.search(r'cert_file: (".*")', self.configs(fleet)[0].read_text()):
                return str(Path(json.loads(found[1])).parent.parent)
        return None

    def _write(self, fleet: Fleet) -> None:
        _check_path(Path(fleet.store))
        fleet.folder = str(self.path)
        fleet.has_stored |= len(fleet.servers) == 1 and holds_streams(Path(fleet.store))
        files = {
            self._state: msgspec.json.format(msgspec.json.encode(fleet).decode()) + "\n",
            self.nats / "ca.pem": fleet.authority.certificate,
            self.nats / "server.pem": fleet.certificate.certificate,
            self.nats / "server.key": fleet.certificate.key,
            self.nats / "users.conf": f"{_HEADER}\n" + as_json({"authorization": authorization_settings(fleet.users)}),
        }
        for index, config in enumerate(self.configs(fleet)):
            files[config] = self._server_config(fleet, index)
        if not (self.nats / "site.conf").exists():
            files[self.nats / "site.conf"] = "# Your own nats-server settings. `benchfleet init` leaves them alone.\n"
        for user in fleet.users:
            files[self._file_of(user)] = credentials_text(user.credentials(fleet.url, fleet.authority.certificate))
        for name in (".", "nats", "credentials", "nodes", "users"):
            private_folder(self.path / name)
        for path, text in files.items():
            if not path.exists() or path.read_bytes() != text.encode() or path.stat().st_mode & 0o077:
                write_private(path, text)
        make_private(Path(fleet.store))

    def _server_config(self, fleet: Fleet, index: int) -> str:
        address, name = fleet.servers[index], f"server{index + 1}"
        # nats-server reads these relative to its working folder, not to the file, so they are absolute.
        tls = {"cert_file": self.nats / "server.pem", "key_file": self.nats / "server.key", "timeout": 5}
        settings = {
            "server_name": name,
            "listen": str(address.listen),
            "tls": tls,
            "jetstream": jetstream_settings(Path(fleet.store) / name, fleet.store_size),
        }
        if len(fleet.servers) > 1:
            settings["cluster"] = {
                "name": "benchfleet",
                "listen": str(address.route.listen),
                "advertise": str(address.route),
                "routes": [f"nats-route://{other.route}" for other in fleet.servers if other != address],
                # Clients have every server's name. Advertised addresses would not match the certificate.
                "no_advertise": True,
                # Servers know each other by their certificate: the authority signs no other.
                "tls": tls | {"ca_file": self.nats / "ca.pem", "verify": True},
            }
        return f'{_HEADER}\n{as_json(settings)}include "users.conf"\ninclude "site.conf"\n'

    @contextlib.contextmanager
    def _explaining_file_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot use {error.filename or self.path}: {error.strerror}") from error


def _check_path(path: Path) -> None:
    if not str(path).isprintable():
        raise InputError(f"nats-server cannot be given the path {str(path)!r}; choose one of printable characters")
