import pytest

from tests.support.cluster import Cluster


@pytest.fixture(scope="session")
def fleet(tmp_path_factory):
    """Shared, so its tests name their jobs apart and restart nothing."""
    parts = Cluster(tmp_path_factory.mktemp("fleet"))
    try:
        parts.add_controller()
        parts.add_agent("n1")
        parts.add_agent("n2")
        parts.await_nodes("n1", "n2")
        yield parts
    finally:
        parts.close()


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
