"""The process that reopens a folder's tunnels when they drop: `python -m benchfleet.local.tunnel_supervisor FOLDER`."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import structlog

from benchfleet.local.members import Member, members_file, read_members
from benchfleet.local.ssh import Prompts, SshError
from benchfleet.local.tunnels import Tunnel
from benchfleet.plumbing.tasks import stop_tasks
from benchfleet_proto.errors import BenchfleetError
from benchfleet_proto.logging_setup import configure_logging

LOOK_SECONDS = 1.0
FIRST_RETRY_SECONDS = 0.5
LONGEST_RETRY_SECONDS = 15.0
REFUSED_RETRY_SECONDS = 300.0
"""How long to wait after a host refused the login. Many failed logins can get an address banned."""

log = structlog.get_logger()


async def _keep_open(folder: Path, node: str, member: Member, servers: Sequence[str], prompts: Prompts) -> None:
    tunnel, pause, last_complaint = Tunnel(folder, node), FIRST_RETRY_SECONDS, ""
    while read_members(folder).nodes.get(node) == member:
        try:
            await tunnel.open(member, servers, prompts)
            log.info("tunnel_open", node=node)
            await tunnel.wait_until_closed()
            log.warning("tunnel_closed", node=node)
            pause, last_complaint = FIRST_RETRY_SECONDS, ""
        except (BenchfleetError, OSError) as error:
            if str(error) != last_complaint:
                log.warning("tunnel_trouble", node=node, cause=(last_complaint := str(error)))
            is_refused = isinstance(error, SshError) and error.needs_a_person
            # The pause grows slowly, as the node's jobs are saved only if it is back before it counts as lost.
            pause = min(pause * 4, REFUSED_RETRY_SECONDS) if is_refused else min(pause * 1.1, LONGEST_RETRY_SECONDS)
        await asyncio.sleep(pause)


async def _keep_all_open(folder: Path) -> None:
    """Follow the folder's list of hosts, until the folder is deleted."""
    tasks: dict[str, tuple[object, asyncio.Task[None]]] = {}
    prompts, seen = Prompts(allowed=False), None
    with contextlib.suppress(FileNotFoundError):
        while True:
            for _, task in tasks.values():
                if task.done():
                    task.result()
            # Each change makes a new file, and two may fall within one tick of the clock.
            file = members_file(folder).stat()
            if seen != (seen := (file.st_ino, file.st_mtime_ns)):
                members = read_members(folder)
                os.environ.update(members.ssh_environment)
                wanted = {
                    node: (member, members.servers, members.ssh_environment)
                    for node, member in members.nodes.items()
                    if member.tunnel_ports
                }
                outdated = [node for node, (its, task) in tasks.items() if wanted.get(node) != its or task.done()]
                await stop_tasks(*(tasks.pop(node)[1] for node in outdated))
                for node in wanted.keys() - tasks.keys():
                    work = _keep_open(folder, node, members.nodes[node], members.servers, prompts)
                    tasks[node] = wanted[node], asyncio.create_task(work)
            await asyncio.sleep(LOOK_SECONDS)


if __name__ == "__main__":
    configure_logging()
    asyncio.run(_keep_all_open(Path(sys.argv[1])))
