"""`remove`: taking nodes out for good, however they came in."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from benchfleet.client.hosts.authority import Authority, LocalAuthority, NotInForce
from benchfleet.client.hosts.destinations import split_names
from benchfleet.client.hosts.reports import Removed
from benchfleet.client.hosts.roster import FleetCalls, Roster
from benchfleet.client.hosts.session import open_session
from benchfleet.client.hosts.slurm.allocations import Allocations
from benchfleet.client.hosts.slurm.folder import PREFIX
from benchfleet.local.members import Member, editing_members, read_members
from benchfleet.local.ssh import Prompts
from benchfleet.local.tunnels import Tunnel, supervise
from benchfleet.plumbing.tasks import stop_tasks
from benchfleet.text.wording import first_few
from benchfleet_proto.api import Forgotten, NodeView
from benchfleet_proto.errors import BenchfleetError, InputError
from benchfleet_proto.text import did_you_mean

HOSTS_AT_ONCE = 32
JOBS_SHOWN = 5
FAREWELL_SECONDS = 1.0
"""How long an agent gets to hear that it must end its jobs and exit, before its login is revoked."""


class Remover:
    def __init__(self, client: FleetCalls, authority: Authority | None, notice: Callable[[str], None]) -> None:
        self._client, self._authority, self._notice = client, authority, notice
        self._roster, self._prompts = Roster(client), Prompts()
        self._turns = asyncio.Semaphore(HOSTS_AT_ONCE)
        self._members = read_members(authority.folder).nodes if authority else {}
        self._logins = set(authority.logins() if authority else ())
        plan = authority.local.plan() if isinstance(authority, LocalAuthority) else None
        self._own = set(plan.hosts if plan else ())
        self._allocations = Allocations(client, authority, notice) if authority else None
        self._in_slurm = set(self._allocations.nodes() if self._allocations else ())
        self._to_revoke: list[str] = []
        self._revoking = asyncio.Lock()
        self._not_revoked: dict[str, str] = {}

    async def remove(self, names: Sequence[str], now: bool, on_node: Callable[[Removed], None]) -> list[Removed]:
        if not (names := split_names(names)):
            raise InputError("name a node, as in `benchfleet remove gpu1`")
        present = await self._roster.look()
        known = {*present, *self._members, *self._logins, *self._own, *self._in_slurm}
        nodes = list(dict.fromkeys(node for name in names for node in self._nodes_like(name, known)))
        # All at first, or the jobs of one would be given to another.
        for node in filter(present.__contains__, nodes):
            with contextlib.suppress(InputError):  # It has just left by itself.
                await self._client.drain(node, reason="it is being removed")

        async def remove_one(node: str) -> Removed:
            if not now:
                await self._await_jobs(node)
            on_node(report := await self._take_out(node))
            return report

        tasks = [asyncio.create_task(remove_one(node)) for node in nodes]
        try:
            reports = await asyncio.gather(*tasks)
            if self._allocations:
                await self._allocations.clear_up_after(nodes)
            return reports
        finally:
            await stop_tasks(*tasks)
            if self._authority:
                await asyncio.to_thread(supervise, self._authority.folder, self._authority.servers)

    def _nodes_like(self, name: str, known: set[str]) -> list[str]:
        matching = sorted(node for node in known if fnmatchcase(node, name))
        return matching or [self._node_named(name, known)]

    def _node_named(self, name: str, known: set[str]) -> str:
        """The node that has this name, in any letter case, or that was added with this destination."""
        if name in known:
            return name
        alike = {node for node in known if node.lower() in (name.lower(), PREFIX + name)}
        alike |= {node for node, member in self._members.items() if member.destination in (name, f"ssh://{name}")}
        if len(alike) == 1:
            return alike.pop()
        hint = did_you_mean(name, sorted(known)) or "`benchfleet nodes` lists them"
        raise InputError(f"there is no node {name!r}, so nothing was removed; {hint}")

    async def _await_jobs(self, node: str) -> None:
        has_said = False
        while (view := (await self._roster.look()).get(node)) and view.jobs and view.state != "lost":
            if not has_said:
                has_said = True
                jobs = first_few(list(map(str, view.jobs)), JOBS_SHOWN)
                self._notice(f"{node} is drained; waiting for job {jobs} to end (--now moves running jobs instead)")

    async def _take_out(self, node: str) -> Removed:
        view = (await self._roster.look()).get(node)
        forgotten = (
            await self._client.forget(node) if view else Forgotten(node=node, was_heard=False, moved=[], cancelled=[])
        )
        notes = []
        if member := self._members.get(node):
            notes += await self._uninstall(node, member)
        elif self._allocations and node in self._in_slurm:
            async with self._turns:
                notes += await self._allocations.cancel(node)
        elif node in self._own:
            notes.append("`benchfleet up --reset` brings this host's own node back")
        elif view:
            notes += _notes_on_agent(view, forgotten.was_heard)
            await asyncio.sleep(FAREWELL_SECONDS * forgotten.was_heard)
        problem = await self._revoke(node)
        if node in await self._roster.look():  # Its agent was started again meanwhile.
            await self._client.forget(node)
        notes += [problem] if problem else []
        return Removed(
            node=node,
            ok=node not in self._not_revoked,
            moved=forgotten.moved,
            cancelled=forgotten.cancelled,
            revoked=not problem,
            notes=notes,
        )

    async def _uninstall(self, node: str, member: Member) -> list[str]:
        assert self._authority
        try:
            async with (
                self._turns,
                open_session(member.destination, self._prompts, python=member.python, folder=member.folder) as session,
            ):
                kept = await session.call("uninstall", str, holder=f"{self._authority.cluster}/{node}")
            notes = [f"its kept output, secrets or settings stay in {kept}"] if kept else []
        except BenchfleetError as error:
            folder = f"{member.folder or '~/.local/state/benchfleet-agents'}/{self._authority.cluster}/{node}"
            notes = [f"its files stay in {folder}, and its agent may still run, as {str(error).partition('; ')[0]}"]
        with editing_members(self._authority.folder) as members:
            members.nodes.pop(node, None)
        await asyncio.to_thread(Tunnel(self._authority.folder, node).close)
        return notes

    async def _revoke(self, node: str) -> str | None:
        """Revoke its login, in one reload with those of the nodes that wait too. Returns what is left to do."""
        if not self._authority:
            return (
                f"any login that it has still works; run `benchfleet remove {node} --fleet DIR` "
                "where the fleet's folder is, or revoke it on your NATS server"
            )
        self._to_revoke.append(node)
        async with self._revoking:
            batch, self._to_revoke = self._to_revoke, []
            try:
                if batch:
                    await self._authority.revoke(batch)
            except NotInForce as error:
                self._not_revoked |= dict.fromkeys(batch, str(error))
        return self._not_revoked.get(node)


def _notes_on_agent(view: NodeView, was_heard: bool) -> list[str]:
    if view.allocation:
        return [] if was_heard else [f"its agent does not answer; `scancel {view.allocation}` ends its allocation"]
    said = "was told to exit" if was_heard else "does not answer"
    return [f"its agent {said}; if a service starts it, disable that there: systemctl disable --now benchfleet-agent"]
