"""What a secured fleet consists of: its servers, its users and its certificates."""

import unicodedata
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from benchfleet.broker.binary import Version
from benchfleet.broker.certificates import KeyPair, new_authority, new_server_certificate
from benchfleet.broker.network import ROUTE_PORT_OFFSET, Address
from benchfleet.broker.roles import STAFF_ROLES, User, new_person, new_user, staff
from benchfleet_proto import FORMAT_VERSION
from benchfleet_proto.errors import InputError
from benchfleet_proto.logins import UserRole
from benchfleet_proto.text import did_you_mean

MAX_NODES = 10_000
MAX_PEOPLE = 10_000


class Fleet(Struct, kw_only=True):
    version: int = FORMAT_VERSION
    servers: list[Address]
    former_hosts: list[str] = []
    """The servers' earlier names. They stay in the certificate, so that credentials which hold one still work."""
    folder: str | None = None
    """Where the files were last written. The servers' settings name them by that path."""
    store: str
    store_is_chosen: bool = False
    """True if --store-dir named the store. No other store in the folder is then taken for it."""
    has_stored: bool = False
    """True once `init` has seen jobs in the store. From then on, an empty store means that they were lost."""
    store_size: int
    nats_version: Version
    """The version that the servers were last known to have."""
    users: list[User]
    authority: KeyPair
    certificate: KeyPair

    @classmethod
    def new(cls, servers: Sequence[Address], store: str, store_size: int, nats_version: Version) -> "Fleet":
        _check_servers(servers)
        authority = new_authority()
        return cls(
            servers=list(servers),
            store=store,
            store_size=store_size,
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

    @property
    def people(self) -> dict[str, User]:
        return {user.person: user for user in self.users if user.person}

    def add_nodes(self, nodes: Sequence[str]) -> None:
        """Make a user for each new node. A node that is there already keeps its password."""
        known = set(self.nodes)
        fresh = [node for node in dict.fromkeys(nodes) if node not in known]
        if len(known) + len(fresh) > MAX_NODES:
            raise InputError(f"a fleet has at most {MAX_NODES} nodes")
        people = set(map(_folded, self.people))
        if taken := [node for node in fresh if _folded(node) in people]:
            raise InputError(f"the fleet has a user named {taken[0]!r}, so no node can have that name")
        self.users += [new_user("agent", node) for node in fresh]

    def change_people(self, given: Sequence[str], role: UserRole | None, revoked: Sequence[str]) -> None:
        """Give each name a login, as an operator unless `role` says otherwise, and take those of `revoked` away.

        A person who is there already keeps their role unless one is given, and their password unless it is revoked.
        """
        known = {_folded(name): user for name, user in self.people.items()}
        nodes, gone = set(map(_folded, self.nodes)), set(map(_folded, revoked))
        people = {key: user for key, user in known.items() if key not in gone}
        for name in given:
            user, key = new_person(name, role or "operator"), _folded(name)
            if key in nodes:
                raise InputError(f"the fleet has a node named {name!r}, so no user can have that name")
            if (earlier := people.get(key) or known.get(key)) and earlier.person != user.person:
                raise InputError(f"{name!r} and the user {earlier.person!r} differ only in case; write it the same way")
            if earlier:
                password = earlier.password if key in people else user.password
                user = replace(earlier, role=role or earlier.role, password=password)
            people[key] = user
        if len(people) > MAX_PEOPLE:
            raise InputError(f"a fleet has at most {MAX_PEOPLE} users")
        self.users = [*(user for user in self.users if not user.person), *people.values()]

    def nodes_among(self, names: Sequence[str]) -> list[str]:
        """The names that are nodes'. Raises `InputError` for one that is neither a node's nor a person's."""
        nodes, people = set(self.nodes), set(map(_folded, self.people))
        if unknown := [name for name in names if name not in nodes and _folded(name) not in people]:
            hint = did_you_mean(unknown[0], [*nodes, *self.people])
            if unknown[0] in STAFF_ROLES:
                hint = f"--rotate {unknown[0]} gives that shared login a new password"
            problem = f"the fleet has no node {unknown[0]!r}, and no such user, so nothing was changed"
            raise InputError(f"{problem}; {hint}" if hint else problem)
        return [name for name in names if name in nodes]

    def revoke_nodes(self, nodes: Sequence[str]) -> None:
        if unknown := sorted(set(nodes) - set(self.nodes)):
            hint = f"; {meant}" if (meant := did_you_mean(unknown[0], self.nodes)) else ""
            raise InputError(f"the fleet has no node {unknown[0]!r}, so nothing was changed{hint}")
        self.users = [user for user in self.users if user.node not in nodes]

    def rotate(self, roles: Sequence[str]) -> None:
        """Give these shared logins new passwords."""
        self.users = [new_user(user.role) if user.name in roles else user for user in self.users]

    def move_to(self, servers: Sequence[Address]) -> None:
        """Give the servers new addresses and a new certificate. The authority, the passwords and their order stay."""
        if len(servers) != len(self.servers):
            raise InputError(f"the fleet has {len(self.servers)} server(s), and their number cannot change")
        _check_servers(servers)
        if any(server in self.servers and self.servers[at] != server for at, server in enumerate(servers)):
            order = ",".join(map(str, self.servers))
            raise InputError(f"each server's store goes by its place in --host; keep the order of {order}")
        known = dict.fromkeys([*self.former_hosts, *(server.host for server in self.servers)])
        self.former_hosts = [host for host in known if all(host != server.host for server in servers)]
        self.servers = list(servers)
        self.renew_certificate()

    def renew_certificate(self) -> None:
        hosts = [*(server.host for server in self.servers), *self.former_hosts]
        self.certificate = new_server_certificate(self.authority, hosts)


def _folded(name: str) -> str:
    """Equal for names that only their case tells apart, as it does not on every file system."""
    return unicodedata.normalize("NFC", name).casefold()


def _check_servers(servers: Sequence[Address]) -> None:
    if len(servers) not in (1, 3):
        raise InputError(f"a fleet has one server or three, not {len(servers)}; two could not outlive the loss of one")
    if len(servers) == 3:
        ports = [*servers, *(server.route for server in servers)]
        if len(set(ports)) < len(ports) or max(address.port for address in ports) > 65535:
            raise InputError(f"each server needs an address of its own, and also the port {ROUTE_PORT_OFFSET} above it")
