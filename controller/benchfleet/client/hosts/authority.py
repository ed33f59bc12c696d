"""Giving nodes their logins and taking them away, on the local cluster or on a fleet from `init`."""

import abc
import asyncio
import contextlib
import hashlib
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from benchfleet.broker.fleet_folder import FleetFolder
from benchfleet.client.cluster_address import named_cluster
from benchfleet.local.cluster import LocalCluster
from benchfleet.local.guests import Guests
from benchfleet.local.plan import Plan
from benchfleet_proto import subjects
from benchfleet_proto.connection import Connection, server_urls
from benchfleet_proto.credentials import Credentials, read_credentials
from benchfleet_proto.errors import AccessError, BenchfleetError, InputError, UnreachableError

RELOAD_SECONDS = 10.0
POLL_SECONDS = 0.05


class NotInForce(BenchfleetError):
    """A change of logins is written, but somebody must still reload the servers."""


class Authority(abc.ABC):
    folder: Path
    """The cluster's private folder on this machine."""

    @property
    def creds(self) -> Path:
        """The credentials file of the cluster's admin."""
        return self.folder / "credentials" / "operator.toml"

    @property
    def cluster(self) -> str:
        """A short name that no other cluster has. It is known once a node has been granted a login."""
        return hashlib.blake2b((read_credentials(self.creds).ca or "").encode(), digest_size=4).hexdigest()

    @property
    def servers(self) -> list[str]:
        """Each server's `HOST:PORT`, as this machine reaches it."""
        return [url.partition("://")[2] for url in server_urls(read_credentials(self.creds).server or "")]

    @abc.abstractmethod
    def logins(self) -> list[str]:
        """The nodes that have a login which `revoke` can take away."""

    @abc.abstractmethod
    def taken_names(self) -> dict[str, str]:
        """The names, in lower case, that no added node can have, and what has each."""

    @abc.abstractmethod
    async def grant(self, nodes: Sequence[str], *, direct: bool = True) -> dict[str, Credentials]:
        """Give each node a login unless it has one, with one reload of the broker, and return once they work.

        Their `server` has the URLs for other hosts. Without `direct`, a local broker need not listen off the loopback.
        """

    @abc.abstractmethod
    async def revoke(self, nodes: Sequence[str]) -> None:
        """Take away these nodes' logins, which disconnects them. Names that have none are passed over."""


class LocalAuthority(Authority):
    def __init__(self, notice: Callable[[str], None] = lambda text: None) -> None:
        self._notice = notice
        self.local = LocalCluster()
        self.folder = self.local.home

    def logins(self) -> list[str]:
        return Guests(self.folder).nodes()

    def taken_names(self) -> dict[str, str]:
        names = (self.local.plan() or Plan.new()).own_names
        return dict.fromkeys(map(str.lower, names), "this machine's own node, which needs no `add`")

    async def grant(self, nodes: Sequence[str], *, direct: bool = True) -> dict[str, Credentials]:
        if await asyncio.to_thread(self.local.admit, nodes, direct=direct) and (plan := self.local.plan()):
            port = f", and listens for other hosts on port {plan.port}" * plan.exposed
            self._notice(f"the local cluster in {self.folder} now requires TLS{port}")
        return {node: Guests(self.folder).credentials(node) for node in nodes}

    async def revoke(self, nodes: Sequence[str]) -> None:
        await asyncio.to_thread(self.local.dismiss, nodes)


class FleetAuthority(Authority):
    def __init__(self, folder: FleetFolder) -> None:
        # Writing its files again would hide the move from `init`, which has the store to find.
        if folder.has_moved(folder.read()):
            raise InputError(f"{folder.path} has moved; run `benchfleet init {folder.path}` first")
        self._files = folder
        self.folder = folder.path

    def logins(self) -> list[str]:
        return self._files.read().nodes

    def taken_names(self) -> dict[str, str]:
        return dict.fromkeys(map(str.lower, self._files.read().people), "a person's login")

    async def grant(self, nodes: Sequence[str], *, direct: bool = True) -> dict[str, Credentials]:
        with self._files.editing() as fleet:
            fleet.add_nodes(nodes)
        logins = {node: read_credentials(self._files.node_credentials(node)) for node in nodes}
        await self._reload(logins, accepted=True)
        return logins

    async def revoke(self, nodes: Sequence[str]) -> None:
        with self._files.editing() as fleet:
            users = [user for user in fleet.users if user.node and user.node in nodes]
            logins = {str(user.node): user.credentials(fleet.url, fleet.authority.certificate) for user in users}
            fleet.revoke_nodes(list(logins))
        await self._reload(logins, accepted=False)

    @contextlib.contextmanager
    def saying_how_to_start(self) -> Iterator[None]:
        """Add the commands that start the fleet to an error that says it does not answer."""
        try:
            yield
        except AccessError:
            raise
        except UnreachableError as error:
            steps = "\n".join(self._files.start_steps(self._files.read()))
            raise UnreachableError(f"{error}\nif the fleet has not been started yet, {steps}") from error

    async def _reload(self, logins: Mapping[str, Credentials], *, accepted: bool) -> None:
        """Have the servers on this machine read their users again, and check that every server has the change."""
        if not logins:
            return
        configs = self._files.configs(self._files.read())
        signalled = _signal_servers(configs)
        deadline = time.monotonic() + (RELOAD_SECONDS if signalled else 0)
        for url in server_urls(next(iter(logins.values())).server or ""):
            for node, login in logins.items():
                while await _is_accepted(url, node, login) == (not accepted):
                    if time.monotonic() > deadline:
                        copy = f"copy {self._files.nats} to each server, and there " if len(configs) > 1 else ""
                        raise NotInForce(
                            f"the change of logins is written, but {url} has not read it; {copy}"
                            "run `systemctl reload benchfleet-nats`, or send nats-server SIGHUP"
                            + ", and then run this command again"
                            * accepted
                        )
                    await asyncio.sleep(POLL_SECONDS)


def find_authority(
    server: str | None,
    creds: str | Path | None,
    fleet: str | Path | None,
    notice: Callable[[str], None] = lambda text: None,
) -> Authority | None:
    """The fleet in this folder, else the one whose folder holds the credentials, else the local cluster.

    None if another cluster is named, whose logins are kept elsewhere.
    """
    if fleet:
        if not (folder := FleetFolder(Path(fleet))).exists():
            raise InputError(f"{folder.path} holds no fleet that you can read; name the folder that `init` made")
        return FleetAuthority(folder)
    named, local = named_cluster(server, creds), LocalAuthority(notice)
    if named is None:
        return local
    if named.creds_file:
        for home in dict.fromkeys([named.creds_file.parent.parent, named.creds_file.resolve().parent.parent]):
            if os.access(home / "fleet.json", os.R_OK):
                return FleetAuthority(FleetFolder(home))
            if home.resolve() == local.folder.resolve():
                return local
    return None


def _signal_servers(configs: Sequence[Path]) -> bool:
    """Send SIGHUP to each nats-server here that was started with one of these files. True if any got it."""
    wanted, signalled = set(map(os.path.realpath, configs)), False
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            program, *words = map(os.fsdecode, (process / "cmdline").read_bytes().split(b"\0"))
            paths = (word.partition("=")[2] if word.startswith("-") else word for word in words)
            is_server = os.path.basename(program).startswith("nats-server")
            if is_server and any(os.path.realpath(process / "cwd" / path) in wanted for path in paths):
                os.kill(int(process.name), signal.SIGHUP)
                signalled = True
    return signalled


async def _is_accepted(url: str, node: str, login: Credentials) -> bool | None:
    """Whether the server lets this login in. None if it is down: it reads its users when it starts."""
    connection = Connection(url, login, name="benchfleet add", inbox_prefix=subjects.node_inbox(node))
    try:
        await connection.open()
    except AccessError:
        return False
    except UnreachableError:
        return None
    await connection.close()
    return True
