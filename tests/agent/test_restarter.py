"""Starting a detached agent again after a crash."""

import signal
import subprocess
import sys

import psutil
import pytest

from benchfleet.local.detach import identity
from tests.support.waiting import until

RESTARTER = [sys.executable, "-m", "benchfleet_agent.restarter"]


def test_a_crash_is_followed_by_a_new_start_and_a_removal_is_not(tmp_path):
    agent = "echo start; [ -e once ] && exit 2; : >once; kill -9 $$"
    output = subprocess.check_output([*RESTARTER, "sh", "-c", agent], cwd=tmp_path, text=True, timeout=60)
    assert output.splitlines() == ["start", '{"event": "crashed", "status": -9, "restart_in": 1.0}', "start"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_agent_ends_with_its_restarter(number):
    with subprocess.Popen([*RESTARTER, "sh", "-c", "echo; exec sleep 600"], stdout=subprocess.PIPE) as restarter:
        restarter.stdout.readline()
        (agent,) = psutil.Process(restarter.pid).children()
        restarter.send_signal(number)
    until(lambda: not identity(agent.pid))
