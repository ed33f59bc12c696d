import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from benchfleet_proto.carried_variables import is_carried
from tests.support.broker import Broker
from tests.support.cluster import Cluster

collect_ignore = [
    "slurm",
    "vm",
    "browser",
    "check/with_pytorch",
]  # `make test-slurm`, `make test-vm`, `test-browser` and `test-check` name them.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts background commands with SIGINT ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Jobs run in a bare environment, as under systemd. It is cleared here, since some clusters start before any fixture.
for variable in list(os.environ):
    if variable == "PYTHONUNBUFFERED" or (is_carried(variable) and variable != "PATH"):
        del os.environ[variable]

# Local clusters look for their server on the PATH, and pass over one that is too old.
if new_server := os.environ.get("TEST_NATS_SERVER_NEW"):
    os.environ["PATH"] += f":{Path(new_server).absolute().parent}"


@pytest.fixture(autouse=True, scope="session")
def no_container_engine():
    """No agent may ask the host's own podman or Docker, not even one that outlives a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BENCHFLEET_ENGINE", "none")
        yield


@pytest.fixture(autouse=True)
def private_environment(tmp_path, monkeypatch):
    """No test may reach the cluster of whoever runs it."""
    for name in [name for name in os.environ if name.startswith("BENCHFLEET_") and name != "BENCHFLEET_ENGINE"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("BENCHFLEET_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")


@pytest.fixture
def broker(tmp_path):
    server = Broker(tmp_path / "broker").start()
    yield server
    server.kill()


@pytest.fixture
def cluster(tmp_path):
    """Only a broker so far: the test adds the controllers and agents that it needs."""
    parts = Cluster(tmp_path)
    yield parts
    parts.close()
