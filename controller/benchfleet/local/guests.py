"""What the local cluster needs for nodes on other hosts: a certificate, and a login for each."""

import contextlib
import fcntl
import socket
import struct
from collections.abc import Sequence
from pathlib import Path

import msgspec

from benchfleet.broker.config_text import credentials_text
from benchfleet.broker.network import parse_address
from benchfleet.broker.roles import User, new_user
from benchfleet.plumbing.private_files import private_folder, write_private
from benchfleet_proto.credentials import Credentials, read_credentials
from benchfleet_proto.errors import InputError
from benchfleet_proto.hosts import is_loopback

MAX_CERTIFIED_NAMES = 64
_SIOCGIFADDR = 0x8915


class Guests:
    """Each guest's login is its credentials file in `nodes/`, as in a fleet's folder."""

    def __init__(self, home: Path) -> None:
        self._logins = home / "nodes"
        self._nats = home / "nats"

    def nodes(self) -> list[str]:
        return sorted(path.stem for path in self._logins.glob("*.toml"))

    def users(self) -> list[User]:
        return [User(role="agent", password=self.credentials(node).password or "", node=node) for node in self.nodes()]

    def credentials(self, node: str) -> Credentials:
        return read_credentials(self._logins / f"{node}.toml")

    def admit(self, nodes: Sequence[str], servers: str) -> None:
        """Write each node's credentials for these URLs. A node that is there already keeps its password."""
        known, ca = {user.node: user for user in self.users()}, self.authority()
        for node in nodes:
            credentials = (known.get(node) or new_user("agent", node)).credentials(servers, ca)
            write_private(private_folder(self._logins) / f"{node}.toml", credentials_text(credentials))

    def revoke(self, nodes: Sequence[str]) -> None:
        for node in set(nodes).intersection(self.nodes()):
            (self._logins / f"{node}.toml").unlink()

    def authority(self) -> str | None:
        """The certificate that clients must trust. None until the cluster has had a guest, and so TLS."""
        path = self._nats / "ca.pem"
        return path.read_text() if path.exists() else None

    def tls_settings(self) -> dict[str, object]:
        return {"cert_file": self._nats / "server.pem", "key_file": self._nats / "server.key", "timeout": 5}

    def certify(self, names: Sequence[str]) -> None:
        """Give the server a new certificate, for these names and for its recent ones, which guests may still call."""
        from benchfleet.broker.certificates import KeyPair, new_authority, new_server_certificate

        path = private_folder(self._nats) / "authority.json"
        try:
            authority, earlier = msgspec.json.decode(path.read_bytes(), type=tuple[KeyPair, list[str]])
        except FileNotFoundError:
            authority, earlier = new_authority(), []
        except msgspec.DecodeError as error:
            raise InputError(
                f"{path} is damaged ({error}); delete it, and `benchfleet add` every host again"
            ) from error
        names = list(dict.fromkeys([*names, *earlier]))[:MAX_CERTIFIED_NAMES]
        certificate = new_server_certificate(authority, names)
        write_private(path, msgspec.json.encode((authority, names)))
        write_private(self._nats / "server.pem", certificate.certificate)
        write_private(self._nats / "server.key", certificate.key)
        write_private(self._nats / "ca.pem", authority.certificate)


def own_names() -> list[str]:
    """What other hosts may call this one: its names first, as a laptop's addresses change, and then its addresses."""
    names = []
    for name in (socket.getfqdn(), socket.gethostname()):
        with contextlib.suppress(InputError):
            names.append(parse_address(name).host)
    return [name for name in dict.fromkeys([*names, *own_addresses()]) if not is_loopback(name)]


def own_addresses() -> list[str]:
    """The IPv4 address of each interface but the loopback, with that of the default route first."""
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
    default = [route[0] for route in routes if route[1] == "00000000"]
    addresses = []
    with socket.socket() as any_socket:
        for interface in dict.fromkeys([*default, *(name for _, name in socket.if_nameindex())]):
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(any_socket, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
                addresses.append(socket.inet_ntoa(answer[20:24]))
    return [address for address in addresses if not is_loopback(address)]
