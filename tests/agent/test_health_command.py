"""The health command's own process, on the event loop that the agent uses."""

import psutil
import uvloop

from benchfleet_agent import health
from tests.support.waiting import eventually


def checker(tmp_path, command):
    return health.Health(command, None, {"PATH": "/usr/bin:/bin"}, tmp_path / "sick", lambda: None)


def test_a_command_that_overruns_is_killed_and_reaped(tmp_path, monkeypatch):
    monkeypatch.setattr(health, "HEALTH_SECONDS", 2)

    async def check():
        (found,) = await checker(tmp_path, "echo $$ >&2; exec sleep 600").check()
        assert found.text.startswith("the health command ran past 2s: ")
        await eventually(lambda: not psutil.pid_exists(int(found.text.split()[-1])))

    uvloop.run(check())


def test_a_daemon_that_the_command_leaves_behind_is_neither_awaited_nor_killed(tmp_path):
    async def check():
        return await checker(tmp_path, "sleep 600 & echo $!; exit 3").check()

    (found,) = uvloop.run(check())
    daemon = psutil.Process(int(found.text.split()[-1]))
    status = daemon.status()
    daemon.kill()
    assert found.text.startswith("the health command exited with 3: ") and status != psutil.STATUS_ZOMBIE
