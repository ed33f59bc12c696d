"""`add`: bringing hosts in, several at a time, each to its own end."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypedDict
from urllib.parse import urlsplit

from msgspec.structs import replace

from benchfleet.broker.config_text import credentials_text
from benchfleet.client.hosts.authority import Authority, LocalAuthority
from benchfleet.client.hosts.carrier import Carrier
from benchfleet.client.hosts.destinations import Target, parse_targets
from benchfleet.client.hosts.reports import Added
from benchfleet.client.hosts.roster import FleetCalls, Roster
from benchfleet.client.hosts.session import Session, open_session
from benchfleet.local.broker import with_spare_ports
from benchfleet.local.guests import own_addresses
from benchfleet.local.members import Member, editing_members, read_members
from benchfleet.local.ssh import Prompts, ssh_program
from benchfleet.local.tunnels import PORTS_FOR_A_SERVER, Tunnel, supervise
from benchfleet.plumbing.tasks import stop_tasks
from benchfleet_proto.api import NodeView
from benchfleet_proto.connection import server_urls
from benchfleet_proto.credentials import Credentials
from benchfleet_proto.errors import BenchfleetError, InputError
from benchfleet_proto.hosts import is_loopback
from benchfleet_proto.protocol import PROTOCOL

HOSTS_AT_ONCE = 32
HEARD_SECONDS = 60
_PROMPTED = "its tunnel needed a password, so after a drop only `add` can open it again; a key in ssh-agent avoids that"
_OURS = ("--creds", "--state-dir", "--server", "--node", "--stop-jobs", "--help", "-h", "--version")


class Choices(TypedDict, total=False):
    """How a host is set up. What is left out, or is None, stays as it was when the host was last added."""

    full: bool | None
    tunnel: bool | None
    python: str | None
    folder: str | None
    agent_flags: Sequence[str] | None


def targets_of(hosts: Sequence[str], earlier_too: bool, authority: Authority) -> list[Target]:
    earlier = read_members(authority.folder).nodes
    targets = [Target(node, member.destination) for node, member in earlier.items() if earlier_too]
    spellings = {node.lower(): node for node in earlier}
    for target in parse_targets(hosts):
        # `on` ignores letter case, as DNS does, so GPU1 must not become a second node beside gpu1.
        node = target.node if target.node in earlier else spellings.setdefault(target.node.lower(), target.node)
        targets.append(Target(node, target.destination))
    if not targets:
        raise InputError(f"{'no host has been added yet; ' * earlier_too}name a host, as in `benchfleet add me@gpu1`")
    ssh_program()
    return targets


async def add_hosts(
    client: FleetCalls,
    authority: Authority,
    targets: Sequence[Target],
    choices: Choices,
    on_host: Callable[[Added], None],
) -> list[Added]:
    check_agent_flags(choices.get("agent_flags") or ())
    earlier = read_members(authority.folder).nodes
    wanted = {target.node: _chosen(target, earlier.get(target.node), choices) for target in targets}
    taken, misnamed = authority.taken_names(), []
    for node in [node for node in wanted if node.lower() in taken]:
        misnamed.append(_misnamed(node, wanted.pop(node).destination, taken[node.lower()]))
        on_host(misnamed[-1])
    if not wanted:
        return misnamed
    had_logins = set(authority.logins())
    if not isinstance(authority, LocalAuthority):
        await client.nodes()  # A fleet that is not running is left as it is.
    logins = await authority.grant(list(wanted), direct=not all(member.always_tunnel for member in wanted.values()))
    try:
        with Carrier() as carrier:
            adder = _Adder(client, authority, carrier, earlier)

            async def add(node: str) -> Added:
                on_host(report := await adder.add(node, wanted[node], logins[node]))
                return report

            tasks = [asyncio.create_task(add(node)) for node in wanted]
            try:
                return [*await asyncio.gather(*tasks), *misnamed]
            finally:
                await stop_tasks(*tasks)
    finally:
        await asyncio.to_thread(supervise, authority.folder, authority.servers)
        if unused := wanted.keys() - had_logins - read_members(authority.folder).nodes.keys():
            await authority.revoke(list(unused))


def check_agent_flags(flags: Sequence[str]) -> None:
    if ours := [flag for flag in flags if flag.partition("=")[0] in _OURS]:
        raise InputError(f"the agent's flags cannot hold {ours[0]}; to name a node, write NAME=HOST")


def _misnamed(node: str, host: str, holder: str) -> Added:
    error = f"{node} is the name of {holder}; give the host another, as in other={host}"
    return Added(node=node, host=host, ok=False, error=error)


def _chosen(target: Target, earlier: Member | None, choices: Choices) -> Member:
    member = earlier or Member(destination=target.destination)
    # `add gpu2` is enough for a node that was added as `me@gpu2`.
    if target.destination.lower() != target.node.lower():
        member = replace(member, destination=target.destination)
    flags = choices.get("agent_flags")
    if earlier and choices.get("folder") not in (None, earlier.folder):
        raise InputError(f"{target.node} has its files in another folder; `benchfleet remove {target.node}` first")
    changes = {
        "full": choices.get("full"),
        "always_tunnel": choices.get("tunnel"),
        "python": choices.get("python"),
        "folder": choices.get("folder"),
        "agent_flags": None if flags is None else tuple(flags),
    }
    return replace(member, **{name: value for name, value in changes.items() if value is not None})


class _Adder:
    def __init__(self, client: FleetCalls, authority: Authority, carrier: Carrier, earlier: dict[str, Member]) -> None:
        self._client, self._authority, self._carrier, self._earlier = client, authority, carrier, earlier
        self._roster, self._prompts = Roster(client), Prompts()
        self._turns = asyncio.Semaphore(HOSTS_AT_ONCE)
        self._drained: set[str] = set()

    async def add(self, node: str, member: Member, login: Credentials) -> Added:
        report = Added(node=node, host=member.destination, ok=True, upgraded=node in self._earlier)
        try:
            async with (
                self._turns,
                open_session(member.destination, self._prompts, python=member.python, folder=member.folder) as session,
            ):
                report = await self._set_up(session, report, member, login)
            # After the logout, which ends a detached agent on some hosts.
            return await self._await_node(report)
        except BenchfleetError as error:
            return replace(report, ok=False, error=str(error))

    async def _set_up(self, session: Session, report: Added, member: Member, login: Credentials) -> Added:
        node, earlier = report.node, self._earlier.get(report.node)
        holder = f"{self._authority.cluster}/{node}"
        was_running = await session.call("is_running", bool, holder=holder)
        present = (await self._roster.look()).get(node)
        is_same_host = was_running or (earlier and earlier.destination == member.destination)
        if present and present.state != "lost" and not is_same_host:
            raise BenchfleetError(
                f"another agent is the node {node}; `benchfleet remove {node}` first, "
                f"or give this host another name, as in other={member.destination}"
            )
        try:
            install = await self._carrier.carry(session, holder, full=member.full)
            urls = [] if member.always_tunnel else await self._direct_urls(session, login)
            address = None
            if urls:
                member = replace(member, tunnel_ports=())
            else:
                member, was_prompted = await self._open_tunnel(session, node, member, login)
                report = replace(report, notes=[_PROMPTED] * was_prompted)
                urls = [f"tls://127.0.0.1:{port}" for port in member.tunnel_ports]
                # For a gang's other hosts. The agent would find only its end of the tunnel.
                own = session.survey.own_address
                address = own if own and not is_loopback(own) else session.survey.name
            # Before the start, so that `remove` finds an agent whose `add` was interrupted.
            self._remember(node, member)
            is_unit = await session.call(
                "start",
                bool,
                holder=holder,
                name=install.name,
                credentials=credentials_text(replace(login, server=",".join(urls))),
                # As a flag too, since a BENCHFLEET_SERVER of the user's would outrank the credentials.
                flags=[f"--server={','.join(urls)}", *member.agent_flags],
                address=address,
            )
        except BenchfleetError:
            await self._undo(session, node, holder, is_new=not (earlier or was_running))
            raise
        if not member.tunnel_ports:
            await asyncio.to_thread(Tunnel(self._authority.folder, node).close)
        folder = f"{session.survey.root}/{holder}"
        return replace(report, tunnel=bool(member.tunnel_ports), user_unit=is_unit, folder=folder)

    async def _direct_urls(self, session: Session, login: Credentials) -> list[str]:
        """The URLs with which the host's agent reaches the broker by itself, if it can."""
        urls = server_urls(login.server or "")
        if not isinstance(self._authority, LocalAuthority):
            return urls if await session.call("reachable", list[str], urls=urls, ca=login.ca) else []
        # Of this machine's addresses only the one that ssh came from. On the host's network the others may be anyone's.
        seen_as = session.survey.client_address
        unseen = set(own_addresses()) - {seen_as}
        urls = [url for url in urls if urlsplit(url).hostname not in unseen]
        if is_loopback(seen_as):
            urls = [f"tls://{server}" for server in self._authority.servers]
        if not (found := await session.call("reachable", list[str], urls=urls, ca=login.ca)):
            return []
        server, _, port = found[0].rpartition(":")
        return [f"{server}:{port}" for port in with_spare_ports(int(port))]

    async def _open_tunnel(
        self, session: Session, node: str, member: Member, login: Credentials
    ) -> tuple[Member, bool]:
        """Returns the member with its ports, and whether a person had to answer ssh."""
        servers, tunnel = self._authority.servers, Tunnel(self._authority.folder, node)
        earlier = self._earlier.get(node)
        if earlier and earlier.destination != member.destination:
            await asyncio.to_thread(tunnel.close)
        if not member.tunnel_ports:
            ports = await session.call("free_ports", list[int], count=PORTS_FOR_A_SERVER * len(servers))
            member = replace(member, tunnel_ports=tuple(ports))
        try:
            was_prompted = await tunnel.open(member, servers, self._prompts)
            urls = [f"tls://127.0.0.1:{port}" for port in member.tunnel_ports]
            if not await session.call("reachable", list[str], urls=urls, ca=login.ca):
                raise BenchfleetError("nothing answers through it")
        except BenchfleetError as error:
            direct = "" if member.always_tunnel else f"it cannot reach {server_urls(login.server or '')[0]}, and "
            raise BenchfleetError(
                f"no route back: {direct}a tunnel failed ({error}); "
                "open that port in the firewall, or have its sshd set AllowTcpForwarding yes"
            ) from error
        return member, was_prompted

    async def _undo(self, session: Session, node: str, holder: str, *, is_new: bool) -> None:
        """Leave nothing of a new host that failed. One that was there keeps its settings, and any agent that runs."""
        earlier = self._earlier.get(node)
        if is_new:
            with contextlib.suppress(BenchfleetError):
                await session.call("uninstall", str, holder=holder)
        if is_new or earlier:
            self._remember(node, earlier)
        if is_new or (earlier and not earlier.tunnel_ports):
            await asyncio.to_thread(Tunnel(self._authority.folder, node).close)

    def _remember(self, node: str, member: Member | None) -> None:
        with editing_members(self._authority.folder) as members:
            members.servers = self._authority.servers
            if member:
                members.nodes[node] = member
            else:
                members.nodes.pop(node, None)

    async def _await_node(self, report: Added) -> Added:
        deadline = time.monotonic() + HEARD_SECONDS
        while True:
            nodes = await self._roster.look()
            view = nodes.get(report.node)
            if view and view.state != "lost" and (view.protocol == PROTOCOL or time.monotonic() > deadline):
                break
            if time.monotonic() > deadline:
                raise BenchfleetError(
                    f"its agent started, but the controller does not hear it; see {report.folder}/agent.log there. "
                    "If a logout ends your processes on that host, have its admin run `loginctl enable-linger` for you"
                )
        twins = (
            [] if report.upgraded else [one for one in sharing_gpus(view, nodes.values()) if one not in self._drained]
        )
        if twins:
            self._drained.add(view.name)
            view = await self._client.drain(view.name, reason=f"it has the same GPUs as {twins[0]}")
            fix = "give each its own with --agent-flags '--gpus LIST' and `benchfleet resume` it, or remove one"
            report = replace(report, notes=[*report.notes, f"it is drained, as {twins[0]} has the same GPUs; {fix}"])
        report = replace(report, state=view.state, gpus=len(view.gpus))
        if view.state == "unhealthy":
            return replace(report, ok=False, error=f"it has joined, but takes no jobs: {view.reason}")
        return report


def sharing_gpus(view: NodeView, nodes: Iterable[NodeView]) -> Iterator[str]:
    """Nodes in service that have one of this node's cards, as two names of one machine do."""
    cards = {gpu.uuid for gpu in view.gpus if gpu.uuid and not gpu.simulated}
    for other in nodes if cards else ():
        if other.name != view.name and other.state == "ready" and any(gpu.uuid in cards for gpu in other.gpus):
            yield other.name
