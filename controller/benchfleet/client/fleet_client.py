"""The part of `AsyncClient` that connects, and that looks after the fleet. The rest of it deals with jobs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

import msgspec

from benchfleet.client.channel import Channel
from benchfleet.client.cluster_address import named_cluster
from benchfleet.client.origin import current_owner
from benchfleet.local.cluster import LocalCluster
from benchfleet_proto import api, subjects
from benchfleet_proto.deletions import Deletion
from benchfleet_proto.errors import InputError
from benchfleet_proto.messages import MALFORMED
from benchfleet_proto.record import JobRecord

if TYPE_CHECKING:
    from benchfleet.client.backups.file import Backup
    from benchfleet.client.hosts.adding import Choices
    from benchfleet.client.hosts.authority import Authority
    from benchfleet.client.hosts.reports import Added, Removed
    from benchfleet.client.subscribing import Consumer

_NO_AUTHORITY = (
    "a new node needs a login, which is made in the fleet's folder; run this on the host that has it, with --fleet DIR"
)


class FleetClient:
    def __init__(
        self,
        server: str | None = None,
        creds: str | Path | None = None,
        *,
        owner: str | None = None,
        notice: Callable[[str], None] = lambda text: None,
    ) -> None:
        named = named_cluster(server, creds)
        self.owner = (named and named.credentials and named.credentials.owner) or owner or current_owner()
        self._server, self._creds = server, creds
        self._is_local = named is None
        self._local_is_up = False
        self._notice = notice
        self._channel = Channel(server, creds, notice)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def nodes(self) -> list[api.NodeView]:
        nodes: list[api.NodeView] = []
        while True:
            page = await self._channel.call(api.ListNodes(after=nodes[-1].name if nodes else ""), api.NodePage)
            nodes += page.nodes
            if not page.more:
                return nodes

    async def drain(self, node: str, gpu: int | None = None, reason: str = "") -> api.NodeView:
        """Give a node, or one of its GPUs, no new jobs. Running jobs go on."""
        reason = f"drained by {self.owner}" + (f": {reason[:300]}" if reason else "")
        return await self._channel.call(api.SetDrained(node=node, gpu=gpu, drained=True, reason=reason), api.NodeView)

    async def resume(self, node: str, gpu: int | None = None) -> api.NodeView:
        """Lift a drain or a quarantine."""
        return await self._channel.call(api.SetDrained(node=node, gpu=gpu, drained=False), api.NodeView)

    async def add(
        self,
        *hosts: str,
        all: bool = False,
        fleet: str | Path | None = None,
        on_host: "Callable[[Added], None]" = lambda report: None,
        **choices: "Unpack[Choices]",
    ) -> "list[Added]":
        """Start an agent on each host, over ssh, or upgrade it. A host that fails is reported, and raises nothing.

        `choices` takes `full`, `tunnel`, `python`, `folder` and `agent_flags`, which are like the command's flags.
        """
        from benchfleet.client.hosts.adding import add_hosts, targets_of

        async with self._managing(fleet, "add a host") as (client, authority):
            if authority is None:
                raise InputError(_NO_AUTHORITY)
            return await add_hosts(client, authority, targets_of(hosts, all, authority), choices, on_host)

    async def add_slurm(
        self,
        options: str | Sequence[str] = (),
        count: int = 1,
        *,
        idle_exit: str | float = "10m",
        agent_flags: Sequence[str] = (),
        fleet: str | Path | None = None,
        on_node: "Callable[[Added], None]" = lambda report: None,
    ) -> "list[Added]":
        """Start `count` agents as Slurm batch jobs, with these options for sbatch.

        Returns once each has joined, has failed or is pending. If sbatch refuses, it raises `InputError`.
        """
        from benchfleet.client.hosts.slurm.allocations import Allocations, Wish

        wish = Wish.checked(options, count, str(idle_exit), agent_flags)
        async with self._managing(fleet, "add a node") as (client, authority):
            if authority is None:
                raise InputError(_NO_AUTHORITY)
            return await Allocations(client, authority, self._notice).add(wish, on_node)

    async def remove(
        self,
        *nodes: str,
        now: bool = False,
        fleet: str | Path | None = None,
        on_node: "Callable[[Removed], None]" = lambda report: None,
    ) -> "list[Removed]":
        """Drain nodes, wait for their jobs unless `now`, stop their agents, revoke their logins and forget them."""
        from benchfleet.client.hosts.removing import Remover

        async with self._managing(fleet, "remove a node") as (client, authority):
            if client._is_local and LocalCluster().plan():
                await client._start_local_cluster()
            return await Remover(client, authority, self._notice).remove(nodes, now, on_node)

    async def forget(self, node: str) -> api.Forgotten:
        """Take a node out of the fleet now, and tell its agent to exit. Its running jobs move at no cost."""
        return await self._channel.call(api.ForgetNode(node=node, owner=self.owner), api.Forgotten)

    async def status(self) -> api.Status:
        return await self._channel.call(api.GetStatus(), api.Status)

    async def events(self) -> AsyncIterator[api.Event]:
        """Yield events from now on, for ever. Those that happen while the broker is away are missed.

        Raises `AccessError` if the login is revoked.
        """
        async for body in self._channel.messages(f"{subjects.EVENTS}.>", lambda: self._notice("following events")):
            try:
                event = msgspec.json.decode(body, type=api.Event)
            except MALFORMED:
                continue
            yield event

    async def subscribe(
        self, consumer: str, name: str | None = None, on_deletion: Callable[[Deletion], None] = lambda deletion: None
    ) -> AsyncIterator[JobRecord]:
        """Yield the results that a durable consumer has not had yet, for ever. A new one starts from the first.

        A result counts as handled once the loop asks for the next, so the one at which a loop ends comes again.
        `on_deletion` is told of each deletion, whatever its jobs' names, also of those made while it was away.
        """
        from benchfleet.client.subscribing import Subscription

        async with contextlib.aclosing(
            Subscription(self._channel, consumer, name, self._notice).results(on_deletion)
        ) as results:
            async for record in results:
                yield record

    async def create_consumer(self, consumer: str, name: str | None = None) -> "Consumer":
        """Make the durable consumer that `subscribe` would, for another program to read. It may exist already."""
        from benchfleet.client.subscribing import Subscription

        return await Subscription(self._channel, consumer, name, self._notice).create()

    async def backup(self, path: str | Path) -> "Backup":
        """Save the running cluster in a new file. Given a folder, it names the file by the time."""
        from benchfleet.client.backups.commands import back_up

        return await back_up(self._channel, path)

    async def restore(self, path: str | Path) -> "Backup":
        """Fill an empty cluster from a backup, which is checked first. With no server named, it is the local one."""
        from benchfleet.client.backups.commands import restore_from

        return await restore_from(self._channel, path, self._is_local, self._notice)

    @contextlib.asynccontextmanager
    async def _managing(
        self, fleet: str | Path | None, action: str
    ) -> "AsyncIterator[tuple[FleetClient, Authority | None]]":
        """An admin's client of the cluster, and what keeps its logins. A fleet's folder outranks a named cluster."""
        from benchfleet.client.hosts.authority import FleetAuthority, find_authority

        authority = find_authority(self._server, self._creds, fleet, self._notice)
        if fleet and isinstance(authority, FleetAuthority):
            servers = ",".join(f"tls://{server}" for server in authority.servers)
            creds = self._creds or authority.creds
            async with FleetClient(servers, creds, owner=self.owner, notice=self._notice) as client:
                with authority.saying_how_to_start():
                    await client._channel.check_is_admin(action)
                    await client.status()
                yield client, authority
        else:
            if not self._is_local:
                await self._channel.check_is_admin(action)
            yield self, authority

    async def _expect_gpus(self, expected: bool) -> None:
        await self._channel.call(api.ExpectGpus(expected=expected), bool)

    async def _start_local_cluster(self) -> None:
        if self._is_local and not (self._local_is_up and self._channel.is_connected):
            cluster = LocalCluster()
            if await asyncio.to_thread(cluster.up):
                self._notice(f"started a local cluster in {cluster.home}; `benchfleet down` stops it")
                await self._channel.close()
            self._local_is_up = True
