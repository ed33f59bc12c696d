"""A fleet from `init` with a login for each role, a controller and one node."""

import contextlib
import functools
import os
import subprocess

import pytest

from benchfleet import Client, UnreachableError
from tests.support.cluster import AGENT, BENCHFLEET, Part
from tests.support.fleet import SecuredFleet
from tests.support.waiting import until

ROLES = {"ann": "operator", "Bob.Lee@example.org": "operator", "vera": "viewer", "ada": "admin"}


class Team:
    def __init__(self, fleet, cleanup):
        self.fleet = fleet
        self.client = functools.cache(lambda who: cleanup.enter_context(Client(creds=fleet.creds(who))))
        self.ann, self.bob, self.vera, self.ada = map(self.client, ROLES)

    def command(self, who, *arguments):
        return [*BENCHFLEET, f"--creds={self.fleet.creds(who)}", *map(str, arguments)]

    def cli(self, who, *arguments, **variables):
        command, environment = self.command(who, *arguments), os.environ | variables
        return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=90)

    @contextlib.contextmanager
    def started(self, who, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(self.command(who, *arguments), text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def change(self, *flags):
        self.fleet.init(*flags)
        self.fleet.reload()


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    fleet = SecuredFleet(folder / "fleet", nodes=["gpu1"])
    for name, role in ROLES.items():
        fleet.init("--user", name, "--role", role)
    controller = Part([*BENCHFLEET, "controller", f"--creds={fleet.creds('controller')}"], folder / "controller")
    agent = Part([*AGENT, f"--creds={fleet.creds('gpu1')}", "--simulate=nvswitch-8"], folder / "agent")
    with fleet, contextlib.ExitStack() as cleanup:
        cleanup.callback(subprocess.run, [*AGENT, f"--state-dir={agent.state_dir}", "--stop-jobs"], timeout=90)
        for part in (controller, agent):
            cleanup.callback(part.start().kill)
        team = Team(fleet, cleanup)

        def has_joined():
            with contextlib.suppress(UnreachableError):
                return team.ada.status().nodes_heard

        until(has_joined)
        yield team
    assert '"event": "bug"' not in controller.log, controller.log
