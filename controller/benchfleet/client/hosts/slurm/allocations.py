"""Asking Slurm for nodes, waiting for them, and clearing up after those that have ended."""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from benchfleet.client.hosts.adding import check_agent_flags
from benchfleet.client.hosts.authority import Authority, LocalAuthority, NotInForce
from benchfleet.client.hosts.reports import Added
from benchfleet.client.hosts.roster import FleetCalls, Roster
from benchfleet.client.hosts.slurm import commands
from benchfleet.client.hosts.slurm.commands import Queued
from benchfleet.client.hosts.slurm.folder import PREFIX, AllocationFolder, job_of
from benchfleet.local.cluster import LocalCluster
from benchfleet_proto.api import NodeView
from benchfleet_proto.errors import BenchfleetError, InputError
from benchfleet_proto.hosts import is_loopback
from benchfleet_proto.units import parse_idle_time

MAX_COUNT = 1000
ASK_SECONDS = 1.0
PENDING_SECONDS = 5.0
UNDECIDED_SECONDS = 20.0
"""How long to wait for a job that Slurm has held back for a reason, and for one that it has not looked at yet."""
ENDING_SECONDS = 35.0
"""How long to wait for a cancelled job to end. What is left then is cleared up by a later command."""
JOIN_SECONDS = 120.0
BROKER_SECONDS = 10.0
"""How long a running agent gets to join, and how long it may fail to reach the broker."""

_NEVER_STARTS = re.compile(r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|PerJob")
"""Reasons for which a job is pending until somebody changes it, or the site's limits."""


@dataclass(frozen=True)
class Wish:
    options: list[str]
    count: int
    agent_flags: list[str]

    @classmethod
    def checked(cls, options: str | Sequence[str], count: int, idle_exit: str, agent_flags: Sequence[str]) -> "Wish":
        if not 1 <= count <= MAX_COUNT:
            raise InputError(f"--count is {count}; give a number from 1 to {MAX_COUNT}")
        parse_idle_time(idle_exit)
        check_agent_flags(agent_flags)
        return cls(commands.parse_options(options), count, [f"--idle-exit={idle_exit}", *agent_flags])


class Allocations:
    """The allocations that this user has asked for, for one cluster."""

    def __init__(self, client: FleetCalls, authority: Authority, notice: Callable[[str], None]) -> None:
        self._client, self._authority, self._notice = client, authority, notice
        self._folder = AllocationFolder(LocalCluster().home, authority.folder)

    def nodes(self) -> list[str]:
        return self._folder.nodes()

    async def add(self, wish: Wish, on_node: Callable[[Added], None]) -> list[Added]:
        """Queue the jobs, and return once each has joined, has failed, or is held back by Slurm."""
        if not isinstance(self._authority, LocalAuthority):
            await self._client.nodes()  # No allocation is spent on a fleet that is not running.
        self._folder.create()
        await self._clear_ended()
        nodes = await self._start(wish)
        reports = await _Watch(self._client, self._folder, self._authority.servers).until_settled(nodes, on_node)
        if failed := [report.node for report in reports if not report.ok]:
            await asyncio.to_thread(commands.cancel, list(map(job_of, failed)))
            await self.clear_up_after(failed)
        if any(not gpu.simulated for view in await self._client.nodes() if view.name in nodes for gpu in view.gpus):
            await self._client._expect_gpus(True)
        return reports

    async def cancel(self, node: str) -> list[str]:
        """Cancel the node's job, pending or running. Returns what is left for the user to do."""
        try:
            await asyncio.to_thread(commands.cancel, [job_of(node)])
        except BenchfleetError as error:
            return [f"run `scancel {job_of(node)}` to end its allocation, as {' '.join(str(error).split())}"]
        return []

    async def clear_up_after(self, cancelled: Collection[str]) -> None:
        """Wait for these nodes' jobs to end, and clear up after all that have."""
        had_any = bool(self.nodes())
        try:
            await self._clear_ended(cancelled)
        except BenchfleetError as error:
            self._notice(f"could not clear up after Slurm's allocations: {error}")
        if had_any and not self.nodes():
            await self._client._expect_gpus(False)

    async def _clear_ended(self, cancelled: Collection[str] = ()) -> None:
        """Revoke the logins of the allocations that have ended, and tell of those that failed unseen."""
        known, deadline = self.nodes(), time.monotonic() + ENDING_SECONDS
        if not known:
            return
        while True:
            queued = await asyncio.to_thread(commands.own_jobs)
            ended = {node for node in known if job_of(node) not in queued}
            if (set(known) - ended).isdisjoint(cancelled) or time.monotonic() > deadline:
                break
            await asyncio.sleep(ASK_SECONDS)
        for node in sorted(ended.difference(cancelled)):
            if error := self._folder.error(node):
                self._notice(f"the earlier allocation {node} failed: {error}")
        await self._clear(ended)

    async def _start(self, wish: Wish) -> list[str]:
        """Queue all the jobs, each with a login, or none."""
        folder, nodes = self._folder, []
        # The user's options come last, so that they hold.
        words = ["--job-name=benchfleet", "--nodes=1", "--open-mode=append", folder.output_option(), *wish.options]
        try:
            for _ in range(wish.count):
                # Not in a thread: an interrupt must not come between a job's start and the note of it.
                nodes.append(PREFIX + commands.submit(words, folder.script(wish.agent_flags)))
                folder.note(nodes[-1])
                await asyncio.sleep(0)
            logins = await self._authority.grant(nodes)
            if commands.asks_for_gpus(wish.options):
                await self._client._expect_gpus(True)
            for node, login in logins.items():
                folder.write_login(node, login)
        except BaseException as error:
            with contextlib.suppress(BenchfleetError):
                commands.cancel(list(map(job_of, nodes)))
                await self._clear(nodes)
            if isinstance(error, NotInForce):
                raise InputError(
                    "each allocation gets a new login, and the broker cannot be reloaded from here; run this on its "
                    "host as its user, or start agents from a batch script of your own with logins from `init --node`"
                ) from error
            raise
        return nodes

    async def _clear(self, nodes: Collection[str]) -> None:
        if with_login := set(nodes).intersection(self._authority.logins()):
            await self._authority.revoke(sorted(with_login))
        for node in nodes:
            self._folder.clear(node)
        self._folder.drop_old_logs()


def give_back(folder: AllocationFolder, *, wait: bool) -> list[str]:
    """Cancel the allocations that have not ended, and return their nodes. With `wait`, let their agents report first.

    Their logins stay until the next `add` or `remove`, like those of nodes that have left by themselves.
    """
    jobs = {job_of(node): node for node in folder.nodes()}
    live = sorted(jobs.keys() & commands.own_jobs()) if jobs else []
    commands.cancel(live)
    deadline = time.monotonic() + ENDING_SECONDS
    while wait and live and time.monotonic() < deadline and not commands.own_jobs().keys().isdisjoint(live):
        time.sleep(ASK_SECONDS)
    return [jobs[job] for job in live]


class _Watch:
    def __init__(self, client: FleetCalls, folder: AllocationFolder, servers: Sequence[str]) -> None:
        self._roster, self._folder, self._servers = Roster(client), folder, servers
        self._first_seen: dict[tuple[str, str], float] = {}

    async def until_settled(self, nodes: Sequence[str], on_node: Callable[[Added], None]) -> list[Added]:
        reports: dict[str, Added] = {}
        asked, queued = -ASK_SECONDS, {}
        while len(reports) < len(nodes):
            if time.monotonic() - asked >= ASK_SECONDS:
                asked, queued = time.monotonic(), await asyncio.to_thread(commands.own_jobs)
            present = await self._roster.look()
            for node in nodes:
                if node not in reports and (report := self._report(node, present.get(node), queued.get(job_of(node)))):
                    on_node(reports.setdefault(node, report))
        return [reports[node] for node in nodes]

    def _report(self, node: str, view: NodeView | None, job: Queued | None) -> Added | None:
        """What has become of the node, or None while that is open."""

        def added(error: str | None = None, pending: str | None = None) -> Added:
            return Added(
                node=node,
                host=(job and job.host) or (view.address if view else ""),
                ok=error is None,
                error=error,
                state=view.state if view else None,
                gpus=len(view.gpus) if view else 0,
                allocation=job_of(node),
                pending=pending,
                seconds_left=view.seconds_left if view else None,
            )

        if view:
            return added(f"it has joined, but takes no jobs: {view.reason}" if view.state == "unhealthy" else None)
        if job is None:
            return added() if self._folder.has_left(node) else added(self._why_ended(node))
        if _NEVER_STARTS.search(job.reason):
            return added(f"Slurm would never start it ({job.reason}); ask for less, or for another partition")
        if job.state != "RUNNING":
            patience = UNDECIDED_SECONDS if job.reason == "None" else PENDING_SECONDS
            reason = job.state.lower() if job.reason == "None" else job.reason
            return added(pending=reason) if self._seconds_since(node, job.state) > patience else None
        if (trouble := self._folder.broker_trouble(node)) and self._seconds_since(node, "trouble") > BROKER_SECONDS:
            return added(self._why_cut_off(job.host, trouble))
        if self._seconds_since(node, "RUNNING") > JOIN_SECONDS:
            return added(f"its agent has not joined after {JOIN_SECONDS:.0f}s; see {self._folder.log(node)}")
        return None

    def _why_ended(self, node: str) -> str:
        if words := self._folder.last_words(node):
            return f"{words} (its log is {self._folder.log(node)})"
        return (
            f"its job ended and wrote nothing to {self._folder.log(node)}; if the compute nodes do not share that "
            "folder, set BENCHFLEET_HOME to one that they do"
        )

    def _why_cut_off(self, host: str, trouble: str) -> str:
        fix = "open that port to the compute nodes, or run the fleet on a host that they reach"
        names = [server.rpartition(":")[0].strip("[]") for server in self._servers]
        if all(map(is_loopback, names)) and any(name in trouble for name in names):
            fix = (
                "the broker has only a loopback address; give the fleet this host's name with `benchfleet init --host`"
            )
        return f"{host} has no route to the broker: {trouble.partition('; ')[0]}; {fix}"

    def _seconds_since(self, node: str, event: str) -> float:
        now = time.monotonic()
        return now - self._first_seen.setdefault((node, event), now)
