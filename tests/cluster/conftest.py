import pytest

from tests.support.cluster import Cluster


@pytest.fixture(scope="session")
def fleet(tmp_path_factory):
    """Shared by tests that leave it as they found it."""
    cluster = Cluster(tmp_path_factory.mktemp("fleet"))
    try:
        cluster.add_controller()
        cluster.add_agent("fast", "nvswitch-8")
        cluster.add_agent("slow.example.org", "pcie-4", "--label=rack=b")
        cluster.await_nodes("fast", "slow.example.org")
        yield cluster
    finally:
        cluster.close()
