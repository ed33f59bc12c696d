"""Starting and stopping. Jobs go on, unless the agent leaves or is refused, or the host shuts down."""

import asyncio
import os
import pwd
import signal
import time

import structlog
from msgspec.structs import replace

from benchfleet_agent import stored
from benchfleet_agent.attempt import Record
from benchfleet_agent.config import Config
from benchfleet_agent.daemon import Daemon, RefusedError
from benchfleet_agent.gpus import open_monitor
from benchfleet_agent.keeper import shutdown
from benchfleet_agent.keeper.processes import ownership
from benchfleet_agent.keepers import find_keepers
from benchfleet_agent.orphans import end_orphan
from benchfleet_agent.planning import identity, inherited_environment
from benchfleet_agent.state import StateFolder
from benchfleet_agent.stay import Left, Stay
from benchfleet_agent.stop_marks import remove_marks
from benchfleet_proto.errors import BenchfleetError

SHUTDOWN_SECONDS = 2.0
LEAVING_SECONDS = 25.0
RUNTIME_FOLDER_SECONDS = 10.0

log = structlog.get_logger()


async def serve(config: Config, state: StateFolder) -> None:
    """Run the agent until it leaves, or gets SIGTERM or SIGINT."""
    stop, stay = asyncio.Event(), Stay(config)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    running = asyncio.create_task(_run(config, state, stay))
    running.add_done_callback(lambda _: stop.set())
    await stop.wait()
    if not running.done() and stay.leaves_on_signal:
        stay.note_signal()
        await asyncio.wait([running], timeout=LEAVING_SECONDS)
    if not running.done():
        running.cancel()
        # Bounded, as nats-py can swallow a cancellation. All that matters is on disk or in the keeper.
        await asyncio.wait([running], timeout=SHUTDOWN_SECONDS)
        if await asyncio.to_thread(shutdown.is_shutting_down):
            # Now, while their `always` steps still have the network, the mounts and the container engine.
            log.info("stopping", note="the host is shutting down, so running jobs are ended")
            await stop_jobs(state, shutdown.DETAIL)
        else:
            log.info("stopping", note="running jobs go on")
        return
    try:
        running.result()
    except* (BenchfleetError, Left) as errors:
        cause = errors.exceptions[0]
    else:
        return
    if isinstance(cause, RefusedError | Left):
        await stop_jobs(state, str(cause))
    if not isinstance(cause, Left):
        raise cause
    log.info("left", cause=str(cause))


async def _run(config: Config, state: StateFolder, stay: Stay) -> None:
    state.prepare_for_jobs(other_user=config.job_user is not None)
    if config.job_user:
        await _await_runtime_folder(config.job_user)
    # Known before the first look at the GPUs, or the jobs of the last agent would count as foreign.
    records = (stored.read_record(state, token) for token in stored.stored_tokens(state))
    marks = {record.mark for record in records if record}
    monitor = await open_monitor(config.simulate, config.gpus, ownership(marks))
    try:
        async with asyncio.TaskGroup() as tasks:
            await Daemon(config, state, monitor, stay, marks, tasks).run()
    finally:
        await monitor.close()


async def _await_runtime_folder(user: pwd.struct_passwd) -> None:
    """Wait at boot until systemd has made a lingering user's XDG_RUNTIME_DIR, which rootless containers need."""
    deadline = time.monotonic() + RUNTIME_FOLDER_SECONDS
    if os.path.exists(f"/var/lib/systemd/linger/{user.pw_name}"):
        while not os.path.isdir(f"/run/user/{user.pw_uid}") and time.monotonic() < deadline:
            await asyncio.sleep(0.1)


async def stop_jobs(state: StateFolder, detail: str) -> None:
    """End every attempt as lost, and wait until the keepers are gone. The next agent reports them."""
    keepers = await find_keepers(state)
    for keeper in keepers:
        keeper.send(type="quit", detail=detail)
    for keeper in keepers:
        async for _ in keeper.messages():
            pass
        keeper.close()
    for token in stored.stored_tokens(state):
        if record := stored.read_record(state, token):
            if not stored.read_outcome(state, token):
                _end_as_its_user(state, record)
            remove_marks(record)


def _end_as_its_user(state: StateFolder, record: Record) -> None:
    """End an attempt as the owner of its scratch folder, since that runs its wrapper, a submitter's command."""
    try:
        uid = os.lstat(state.scratch(record.assignment.token)).st_uid
        user = None if uid == os.geteuid() else pwd.getpwuid(uid)
    except (OSError, KeyError):
        record, user = replace(record, wrapper=[], engine=None), None
    end_orphan(state, record, identity(user), inherited_environment(user))
