"""What a secured fleet consists of: its servers, its users and its certificates."""

import contextlib
import ipaddress
import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from msgspec import Struct

from benchfleet.deploy.certificates import KeyPair, new_authority, new_server_certificate
from benchfleet.deploy.nats_binary import Version
from benchfleet.deploy.roles import User, new_user, staff
from benchfleet_proto import FORMAT_VERSION
from benchfleet_proto.errors import InputError

DEFAULT_PORT = 4222
ROUTE_PORT_OFFSET = 2000
"""Servers reach each other this far above their client port, which gives the usual 6222."""
MAX_NODES = 10_000


class Address(Struct, frozen=True):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def route(self) -> "Address":
        return Address(self.host, self.port + ROUTE_PORT_OFFSET)

    @property
    def listen(self) -> "Address":
        """Every interface: a host's own name often resolves to loopback there, and its address may be behind NAT."""
        return self if is_loopback(self.host) else Address("0.0.0.0", self.port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_address(text: str) -> Address:
    bare = text.strip().lower().removeprefix("tls://").removeprefix("nats://").removesuffix("/")
    with contextlib.suppress(ValueError):
        bare = f"[{ipaddress.IPv6Address(bare)}]"
    with contextlib.suppress(ValueError):
        url = urlsplit(f"//{bare}")
        host, port = url.hostname or "", DEFAULT_PORT if url.port is None else url.port
        if re.fullmatch(r"[\d.]+|.*:.*", host):
            valid = not ipaddress.ip_address(host).is_unspecified and "%" not in host
        else:
            valid = len(host) <= 253 and bool(re.fullmatch(r"([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}", host))
        if valid and url.netloc == bare and "@" not in bare and port:
            return Address(host, port)
    raise InputError(f"{text!r} is no address that nodes can reach; write it like head.example.org or 10.0.0.5:4222")


class Fleet(Struct, kw_only=True):
    version: int = FORMAT_VERSION
    servers: list[Address]
    store: str
    nats_version: Version
    """The oldest server that must be able to read the configuration."""
    users: list[User]
    authority: KeyPair
    certificate: KeyPair

    @classmethod
    def new(cls, servers: Sequence[Address], store: str, nats_version: Version) -> "Fleet":
        _check_servers(servers)
        authority = new_authority()
        return cls(
            servers=list(servers),
            store=store,
            nats_version=nats_version,
            users=staff(),
            authority=authority,
            certificate=new_server_certificate(authority, [server.host for server in servers]),
        )

    @property
    def url(self) -> str:
        return ",".join(f"tls://{server}" for server in self.servers)

    @property
    def nodes(self) -> list[str]:
        return [user.node for user in self.users if user.node]

    def add_nodes(self, nodes: Sequence[str]) -> None:
        """A node that is there already keeps its password."""
        known = set(self.nodes)
        fresh = [node for node in dict.fromkeys(nodes) if node not in known]
        if len(known) + len(fresh) > MAX_NODES:
            raise InputError(f"a fleet has at most {MAX_NODES} nodes")
        self.users += [new_user("agent", node) for node in fresh]

    def revoke_nodes(self, nodes: Sequence[str]) -> None:
        if unknown := sorted(set(nodes) - set(self.nodes)):
            import difflib

            nearest = difflib.get_close_matches(unknown[0], self.nodes, n=1)
            hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
            raise InputError(f"the fleet has no node {unknown[0]!r}, so nothing was changed{hint}")
        self.users = [user for user in self.users if user.node not in nodes]

    def rotate(self, roles: Sequence[str]) -> None:
        self.users = [new_user(user.role, user.node) if user.role in roles else user for user in self.users]

    def renew_certificate(self) -> None:
        self.certificate = new_server_certificate(self.authority, [server.host for server in self.servers])


def _check_servers(servers: Sequence[Address]) -> None:
    if len(servers) not in (1, 3):
        raise InputError(f"a fleet has one server or three, not {len(servers)}; two could not outlive the loss of one")
    if len(servers) == 3:
        ports = [*servers, *(server.route for server in servers)]
        if len(set(ports)) < len(ports) or max(address.port for address in ports) > 65535:
            raise InputError(f"each server needs an address of its own, and also the port {ROUTE_PORT_OFFSET} above it")
