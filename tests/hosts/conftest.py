import os

import pytest

from benchfleet.local.cluster import LocalCluster
from tests.support.sshd import SSHD, Sshd


@pytest.fixture
def sshd(request, tmp_path, monkeypatch):
    """Hosts of any name. An indirect parameter gives lines for the server's settings."""
    if not SSHD:
        pytest.skip("sshd is not installed")
    server = Sshd(tmp_path / "sshd", *getattr(request, "param", ()))
    monkeypatch.setenv("PATH", f"{server.bin}:{os.environ['PATH']}")
    with server:
        yield server
        LocalCluster().down()
