import pytest

from benchmarks.chaos.proxy import Proxy
from tests.support.cluster import Cluster


@pytest.fixture
def proxy(cluster):
    link = Proxy(cluster.broker.port)
    yield link
    link.close()


@pytest.fixture
def cluster_on(tmp_path):
    """Makes a cluster around a broker that is set up in a way of its own."""
    made = []

    def make(broker):
        made.append(Cluster(tmp_path, broker))
        broker.start()
        return made[-1]

    yield make
    for parts in made:
        parts.close()
